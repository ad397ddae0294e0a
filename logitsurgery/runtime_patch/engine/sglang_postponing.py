"""Takes a rescued head out of SGLang's decode graph, so that it can run once the step's masks are known.

The graph then returns the hidden states where its logits would be. Those are at once wrapped in an object that is no
tensor, so code that reads the logits before the sampler fails, and can't mistake the states for them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.engine.hooks import setting
from logitsurgery.runtime_patch.engine.sglang_rescue import ASKED, was_rescued_at_load
from logitsurgery.runtime_patch.heads.demand import Demand


@dataclass
class Postponement:
    """Lives on a runner's model and on its logits processors. It remembers how the postponed call was made."""

    processor: Any = None
    lm_head: Any = None


@dataclass(frozen=True)
class PostponedLogits:
    """Stands in for a step's logits until `finish` has computed them."""

    postponement: Postponement
    states: Tensor


def allow_if_every_rank_can(model: Any) -> None:
    """Every rank must call this, before any graph is captured.

    Each rank times its own screen, so one may have declined. Ranks that gathered their logits at different times would
    wait for each other for ever.
    """
    from sglang.srt.layers.logits_processor import LogitsProcessor
    from sglang.srt.runtime_context import get_parallel

    can, group = torch.tensor([int(hasattr(model, "logitsurgery_rescue"))], device="cpu"), get_parallel().tp_group
    if group.world_size > 1:
        torch.distributed.all_reduce(can, torch.distributed.ReduceOp.MIN, group.cpu_group)
    if not can:
        return
    model.logitsurgery_postponement = Postponement()
    for module in model.modules():
        if isinstance(module, LogitsProcessor):
            module.logitsurgery_postponement = model.logitsurgery_postponement


def postpone(processor: Any, hidden_states: Tensor, lm_head: Any, metadata: Any, bias: Tensor | None) -> Tensor | None:
    """What `_get_logits` returns in place of the logits, or None if this call is not postponed."""
    postponement = getattr(processor, "logitsurgery_postponement", None)
    if postponement is None or not metadata.forward_mode.is_decode() or metadata.logits_in_lm_head_dtype:
        return None
    if bias is not None or not was_rescued_at_load(lm_head) or hidden_states.shape[-1] == processor.vocab_size:
        return None
    postponement.processor, postponement.lm_head = processor, lm_head
    return hidden_states.clone()


def hide_states(model: Any, output: Any) -> None:
    """Call this on the output of each forward pass. It does nothing if that holds real logits."""
    postponement = getattr(model, "logitsurgery_postponement", None)
    states = getattr(output, "next_token_logits", None)
    if postponement is None or postponement.processor is None or states is None:
        return
    if states.shape[-1] == postponement.lm_head.weight.shape[1]:
        output.next_token_logits = PostponedLogits(postponement, states)


def is_unfinished(output: Any) -> bool:
    return isinstance(getattr(output, "next_token_logits", None), PostponedLogits)


def finish(output: Any, demand: Demand | None) -> None:
    """Run the postponed head, and put the logits where they belong."""
    from sglang.srt.layers.logits_processor import LogitsMetadata
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    postponement, states = output.next_token_logits.postponement, output.next_token_logits.states
    processor, metadata = postponement.processor, LogitsMetadata(ForwardMode.DECODE)
    get_logits = type(processor)._get_logits.__wrapped__
    with torch.no_grad(), setting(ASKED, demand):
        output.next_token_logits = get_logits(processor, states, postponement.lm_head, metadata)
