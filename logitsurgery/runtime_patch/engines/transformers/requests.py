"""Works out what transformers' `generate` will do with the next step's logits."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from logitsurgery.runtime_patch.heads.demand import Demand, Need, Sampling, need_of, probe_roles

# These treat each logit on its own and keep no state, so they can be probed. A subclass may do anything.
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
_CUT_OFFS = ("TopPLogitsWarper", "MinPLogitsWarper")


@dataclass(frozen=True)
class DecodingPlan:
    need: Need
    edits: list[Any]
    vocab: int


def decoding_plan(processors: Any, generation_config: Any, exact_top: int, vocab: int) -> DecodingPlan | None:
    """None if a processor is unknown, or if whole rows of logits are returned. Those take the dense product."""
    if generation_config.output_scores or generation_config.output_logits:
        return None
    edits, temperature, top_k = [], 1.0, None
    is_warped = is_cut = False
    for processor in processors:
        name = type(processor).__name__
        if type(processor) is not getattr(transformers, name, None):
            return None
        if name in _EDITS and not is_warped:
            edits.append(processor)
        elif name == "TemperatureLogitsWarper" and not is_cut:
            temperature, is_warped = temperature * processor.temperature, True
        elif name == "TopKLogitsWarper" and not is_cut and processor.filter_value == -torch.inf:
            top_k, is_warped, is_cut = processor.top_k, True, True
        elif name in _CUT_OFFS and processor.filter_value == -torch.inf:
            is_warped = is_cut = True
        else:
            return None
    if not generation_config.do_sample:
        temperature = 0.0
    need = need_of(Sampling(temperature, top_k if top_k and top_k < vocab else None, edits=bool(edits)), exact_top)
    return None if need is None else DecodingPlan(need, edits, vocab)


class DemandUpdater(transformers.StoppingCriteria):
    """A stopping criterion that never stops. It sees each sequence's tokens just before the next step."""

    def __init__(self, plan: DecodingPlan | None) -> None:
        self.plan = plan
        self._tokens: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        self._tokens = input_ids
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

    @property
    def demand(self) -> Demand | None:
        plan, tokens = self.plan, self._tokens
        if plan is None or tokens is None:
            return None
        if not plan.edits:
            return Demand((plan.need,))

        def edit(probe: Tensor) -> Tensor:
            return transformers.LogitsProcessorList(plan.edits)(tokens, probe)

        return Demand((plan.need,), probe_roles(edit, range(len(tokens)), plan.vocab, tokens.device))
