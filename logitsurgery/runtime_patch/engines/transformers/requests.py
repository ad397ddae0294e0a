"""Works out what transformers' `generate` will do with the next step's logits."""

import copy
import functools
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
import transformers
from torch import Tensor

from logitsurgery.runtime_patch.engines.transformers.foreign_code import foreign_package
from logitsurgery.runtime_patch.heads.plan import Edits, Plan, mark_tokens
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.kernels.sampling import Sampling
from logitsurgery.runtime_patch.kernels.torch_generator import default_generator, multinomial_noise

# Processors that treat each logit on its own and keep no state, so they can run on a probe. A subclass may do anything.
# These ban tokens, or set a logit whatever it was.
_MASKS = (
    "NoBadWordsLogitsProcessor",
    "NoRepeatNGramLogitsProcessor",
    "EncoderNoRepeatNGramLogitsProcessor",
    "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor",
    "ForcedBOSTokenLogitsProcessor",
    "ForcedEOSTokenLogitsProcessor",
    "SuppressTokensLogitsProcessor",
    "SuppressTokensAtBeginLogitsProcessor",
)
_TIMESTAMPS = "WhisperTimeStampLogitsProcessor"
# These processors read some tokens' logits. `_mark` names those tokens.
_READERS = (
    "SequenceBiasLogitsProcessor",
    "RepetitionPenaltyLogitsProcessor",
    "EncoderRepetitionPenaltyLogitsProcessor",
)
_CUT_OFFS = {"TopKLogitsWarper": "top_k", "TopPLogitsWarper": "top_p", "MinPLogitsWarper": "min_p"}
# Masks, biases and penalties come first. These processors may follow, once each and in this order.
_LAST = (_TIMESTAMPS, "TemperatureLogitsWarper", *_CUT_OFFS)


class Request:
    """The sampling settings of one `generate` call.

    A stopping criterion or a streamer can change the processors, so each step reads them again.
    """

    def __init__(self, processors: Any, config: Any) -> None:
        self.processors, self.config = processors, config
        self._listed: list[list[int] | None] = []  # What each leading mask banned at the last step.
        self._is_banned: Tensor | None = None  # [M, V], by those masks

    def obstacle(self) -> Dense | None:
        """Why every step of this call must take the dense product, or None."""
        if self.config.is_assistant:
            return Dense(Reason.SETTING, "assisted generation reads all of a drafter's logits")
        if self.config.output_scores or self.config.output_logits:
            return Dense(Reason.REQUEST, "output_scores or output_logits is set")
        return None

    def plan(self, tokens: Tensor, vocab: int) -> Plan | Dense:
        """The plan for the next step. `tokens` are the sequences so far."""
        sampling = self._sampling()
        if isinstance(sampling, Dense):
            return sampling
        batch, edits = tokens.shape[0], self.processors[: len(sampling.edits)]
        plan = Plan(
            (sampling.simplified(vocab),), noise=functools.partial(multinomial_noise, batch, vocab, tokens.device)
        )
        if self.config.do_sample:
            plan.generators = [default_generator(tokens.device)]
        if edits:
            plan.edits = self._edits(edits, tokens, vocab)
        return plan

    def _sampling(self) -> Sampling | Dense:
        settings: dict[str, Any] = {"edits": ()}
        may_follow = _LAST
        for processor in self.processors:
            kind: Any = type(processor)
            name = kind.__name__
            if _is_foreign(kind, kind.__call__):
                return Dense(Reason.FOREIGN_CODE, f"the logits processor {name}")
            is_plain = name not in _CUT_OFFS or (
                processor.filter_value == -torch.inf and getattr(processor, "min_tokens_to_keep", 1) == 1
            )
            if name in may_follow and is_plain:
                may_follow = _LAST[_LAST.index(name) + 1 :]
            elif name not in (*_MASKS, *_READERS) or may_follow is not _LAST:
                return Dense(Reason.SETTING, f"the logits processor {name}")
            if name in (*_MASKS, *_READERS, _TIMESTAMPS):
                settings["edits"] += (name,)
            else:
                setting = _CUT_OFFS.get(name, "temperature")
                settings[setting] = getattr(processor, setting)
        return Sampling(**settings) if self.config.do_sample else Sampling(0.0, edits=settings["edits"])

    def _edits(self, processors: list[Any], tokens: Tensor, vocab: int) -> Edits:
        states = tuple(range(tokens.shape[0]))
        readers = [one for one in processors if type(one).__name__ not in _MASKS]
        mark, mask_by_best = functools.partial(_mark, readers, tokens) if readers else None, None
        if type(last := processors[-1]).__name__ == _TIMESTAMPS:
            masks = copy.copy(last)
            masks._detect_timestamp_from_logprob = False
            processors = [*processors[:-1], masks]
            if last._detect_timestamp_from_logprob:
                mask_by_best = functools.partial(_prefer_timestamps, last.timestamp_begin)
        return Edits(states, vocab, functools.partial(self._apply_edits, processors, tokens), mark, mask_by_best)

    def _apply_edits(self, processors: list[Any], tokens: Tensor, probe: Tensor) -> Tensor:
        """Run the processors on the probe. The leading masks are run again only when their lists of tokens change."""
        lists = (_banned_by(processor, tokens.shape[1]) for processor in processors)
        listed = list(takewhile(lambda banned: banned is not None, lists))
        if any(listed):
            if self._is_banned is None or listed != self._listed:
                self._listed = listed
                self._is_banned = _apply(processors[: len(listed)], tokens, torch.zeros_like(probe)).isneginf()
            probe.masked_fill_(self._is_banned, -torch.inf)
        return _apply(processors[len(listed) :], tokens, probe)


@functools.lru_cache(maxsize=64)
def _is_foreign(kind: type, call: Any) -> bool:
    return kind is not getattr(transformers, kind.__name__, None) or foreign_package(call) is not None


def _apply(processors: list[Any], tokens: Tensor, logits: Tensor) -> Tensor:
    for processor in processors:
        logits = processor(tokens, logits)
    return logits


def _banned_by(processor: Any, length: int) -> list[int] | None:
    """The tokens that `processor` bans in every sequence of this length. None if it does more than ban a list."""
    match type(processor).__name__:
        case "SuppressTokensLogitsProcessor":
            tokens, is_on = processor.suppress_tokens, True
        case "SuppressTokensAtBeginLogitsProcessor":
            tokens, is_on = processor.begin_suppress_tokens, length == processor.begin_index
        case "MinLengthLogitsProcessor":
            tokens, is_on = processor.eos_token_id, length < processor.min_length
        case "MinNewTokensLengthLogitsProcessor":
            tokens, is_on = processor.eos_token_id, length - processor.prompt_length_to_skip < processor.min_new_tokens
        case _:
            return None
    return tokens.view(-1).tolist() if is_on else []


def _mark(readers: list[Any], tokens: Tensor, probe: Tensor) -> None:
    """Write NaN into the probe for each token whose logit one of `readers` reads or changes. See `Edits.mark`."""
    last = probe.shape[1] - 1
    for processor in readers:
        name = type(processor).__name__
        if name == _TIMESTAMPS:
            probe[:, processor.timestamp_begin :] = torch.nan
        elif name == "SequenceBiasLogitsProcessor":
            biased = [sequence[-1] for sequence in processor.sequence_bias]
            mark_tokens(probe, [(row, biased) for row in range(len(probe))])
        else:
            seen = tokens if name == "RepetitionPenaltyLogitsProcessor" else processor.encoder_input_ids
            probe.scatter_(1, seen.repeat_interleave(len(probe) // len(seen), 0).clamp_(max=last), torch.nan)


def _prefer_timestamps(first: int, probe: Tensor, best_logits: Callable[[Tensor], Tensor]) -> None:
    """Whisper's rule: mask all text if the timestamps together outweigh the best text token.

    The timestamps have their exact logits in the probe.
    """
    text_only = probe.clone()
    text_only[:, first:] = -torch.inf
    outweigh = probe[:, first:].logsumexp(1) > best_logits(text_only)
    probe[:, :first].masked_fill_(outweigh[:, None], -torch.inf)
