"""A drafter in vLLM. Its logits only decide what is proposed, so it may use a shorter or a cheaper head."""

from typing import Any

from torch import Tensor

from logitsurgery.runtime_patch.heads.demand import LARGEST_TOP_K, TOLERANCE, Demand, Need

_GREEDY = Demand((Need(1),))


class Drafter:
    """It lives on the drafter's logits processors, because the head itself may be the target's."""

    def __init__(self, is_greedy: bool) -> None:
        self.is_greedy = is_greedy

    def demand(self, top_k: int | None, contract: Demand) -> Demand | None:
        """Certify only what the drafts need. The rejection sampler is given the very logits that they came from."""
        if top_k is not None:
            return Demand((Need(top_k, 1.0, TOLERANCE),)) if top_k <= LARGEST_TOP_K else None
        return _GREEDY if self.is_greedy else contract

    def short_logits(self, head: Any, states: Tensor, bias: Tensor | None) -> Tensor | None:
        return None


def attach(model: Any, vllm_config: Any) -> None:
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    drafter = Drafter(getattr(vllm_config.speculative_config, "draft_sample_method", None) == "greedy")
    for module in model.modules():
        if isinstance(module, LogitsProcessor):
            module.logitsurgery_drafter = drafter
