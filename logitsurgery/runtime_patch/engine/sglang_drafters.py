"""A drafter in SGLang. Its logits only decide what is proposed, so it may use a shorter or a cheaper head."""

from typing import Any

from torch import Tensor

from logitsurgery.runtime_patch.heads.demand import LARGEST_TOP_K, TOLERANCE, Demand, Need


class Drafter:
    """It lives on the drafter's logits processors, because the head's weight may be the target's."""

    def __init__(self, demand: Demand) -> None:
        self.demand = demand

    def short_logits(self, head: Any, states: Tensor, bias: Tensor | None) -> Tensor | None:
        return None


def attach(model: Any) -> None:
    from sglang.srt.layers.logits_processor import LogitsProcessor
    from sglang.srt.runtime_context import get_spec

    # A tree of drafts is chosen by the probabilities of its branches. A chain needs only the best token.
    branches = min(get_spec().speculative_eagle_topk or 1, LARGEST_TOP_K)
    samples = getattr(get_spec(), "speculative_use_rejection_sampling", False)
    drafter = Drafter(Demand((Need(branches, 1.0, TOLERANCE) if branches > 1 or samples else Need(1),)))
    for module in model.modules():
        if isinstance(module, LogitsProcessor):
            module.logitsurgery_drafter = drafter
