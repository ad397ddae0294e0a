"""Works out what transformers' `generate` will do with the next step's logits."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

import torch
import transformers
from torch import Tensor

from logitsurgery.runtime_patch.engines.transformers.callers import foreign_package
from logitsurgery.runtime_patch.heads.demand import Demand, Need, Roles, Sampling, need_of, probe_roles, why_dense
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason

Edit = Callable[[Tensor, Tensor], Tensor]  # From the tokens so far and the logits, to the logits.

# Processors that treat each logit on its own and keep no state, so they can be probed. A subclass may do anything.
_EDITS = (
    "SequenceBiasLogitsProcessor",
    "NoBadWordsLogitsProcessor",
    "RepetitionPenaltyLogitsProcessor",
    "EncoderRepetitionPenaltyLogitsProcessor",
    "NoRepeatNGramLogitsProcessor",
    "EncoderNoRepeatNGramLogitsProcessor",
    "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor",
    "ForcedBOSTokenLogitsProcessor",
    "ForcedEOSTokenLogitsProcessor",
    "SuppressTokensLogitsProcessor",
    "SuppressTokensAtBeginLogitsProcessor",
)
_FIXED_SETTINGS = ("temperature", "top_k", "filter_value", "suppress_tokens", "begin_index")
_CUT_OFFS = ("TopPLogitsWarper", "MinPLogitsWarper")


@dataclass
class DecodingPlan:
    need: Need
    vocab: int
    constant_edits: list[Edit]  # The leading edits that do the same at every decode step, and so are probed once.
    edits: list[Edit]
    _constant_roles: Roles | None = field(default=None, init=False)

    def demand(self, tokens: Tensor) -> Demand:
        """`tokens` are the sequences so far."""
        if not self.constant_edits and not self.edits:
            return Demand((self.need,))
        if self._constant_roles is None:
            edit = partial(_apply, self.constant_edits, tokens)
            self._constant_roles = probe_roles(edit, range(len(tokens)), self.vocab, tokens.device)
        roles = self._constant_roles
        if self.edits:
            roles = Roles(roles.states, _apply(self.edits, tokens, roles.probe.clone()).contiguous())
        return Demand((self.need,), roles)


def _apply(edits: list[Edit], tokens: Tensor, logits: Tensor) -> Tensor:
    for edit in edits:
        logits = edit(tokens, logits)
    return logits


def decoding_plan(loop: dict[str, Any], exact_top: int, vocab: int) -> DecodingPlan | Dense:
    """`loop` holds the variables of `GenerationMixin._sample` at its first decode step."""
    processors, config = loop["logits_processor"], loop["generation_config"]
    if config.is_assistant:
        return Dense(Reason.SETTING, "assisted generation reads all of a drafter's logits")
    if config.output_scores or config.output_logits:
        return Dense(Reason.REQUEST, "output_scores or output_logits is set")
    for reader in (type(processors).__call__, loop["self"]._update_model_kwargs_for_generation):
        if package := foreign_package(reader):
            return Dense(Reason.FOREIGN_CODE, f"it is in {package}")
    edits: list[Any] = []
    temperature, top_k = 1.0, None
    is_warped = is_cut = False  # No edit may follow once the first is set, and no temperature or top-k the second.
    for processor in processors:
        name = type(processor).__name__
        if type(processor) is not getattr(transformers, name, None) or foreign_package(type(processor).__call__):
            return Dense(Reason.FOREIGN_CODE, f"the logits processor {name}")
        if name in _EDITS and not is_warped:
            edits.append(processor)
        elif name == "WhisperTimeStampLogitsProcessor" and not is_warped:
            edits.append(partial(_probe_timestamps, processor))
            is_warped = True
        elif name == "TemperatureLogitsWarper" and not is_cut:
            temperature, is_warped = temperature * processor.temperature, True
        elif name == "TopKLogitsWarper" and not is_cut and processor.filter_value == -torch.inf:
            top_k, is_warped, is_cut = processor.top_k, True, True
        elif name in _CUT_OFFS and processor.filter_value == -torch.inf:
            is_warped = is_cut = True
        else:
            return Dense(Reason.SETTING, f"the logits processor {name}")
    sampling = Sampling(temperature if config.do_sample else 0.0, top_k if top_k and top_k < vocab else None)
    need = need_of(sampling, exact_top)
    if need is None:
        return Dense(Reason.REQUEST, why_dense(sampling) or "")
    constant = list(takewhile(partial(_is_constant, length=loop["input_ids"].shape[1]), edits))
    return DecodingPlan(need, vocab, constant, edits[len(constant) :])


def settings_of_processors(processors: Any) -> list[object]:
    """What a plan takes as fixed. A stopping criterion or a streamer can change any of it between two steps."""
    found: list[object] = []
    for processor in processors:
        values = [getattr(processor, name, None) for name in _FIXED_SETTINGS]
        found += [id(processor), *(one.cpu().numpy().tobytes() if isinstance(one, Tensor) else one for one in values)]
    return found


def _is_constant(edit: Any, length: int) -> bool:
    """Whether an edit does the same to every step from this length on."""
    if type(edit) is transformers.SuppressTokensAtBeginLogitsProcessor:
        return edit.begin_index < length
    return type(edit) is transformers.SuppressTokensLogitsProcessor


def _probe_timestamps(processor: Any, tokens: Tensor, probe: Tensor) -> Tensor:
    """Whisper masks some tokens, and then all text if the timestamps together outweigh the best text token.

    That choice is right if every timestamp is exact. So only the masks are probed, and timestamps count as changed.
    """
    masks = copy.copy(processor)
    masks._detect_timestamp_from_logprob = False
    probe = masks(tokens, probe)
    probe[:, processor.timestamp_begin :] *= 2
    return probe
