"""Takes a rescued head out of SGLang's decode graph, so that it can run once the step's masks are known.

The graph then returns the hidden states where its logits would be. Those are at once wrapped in an object that is no
tensor, so code that reads the logits before the sampler fails, and can't mistake the states for logits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.engines.common.foreign_code import FOREIGN_CALLER, is_called_by
from logitsurgery.runtime_patch.engines.common.hooks import Original, setting
from logitsurgery.runtime_patch.engines.common.rescue import PLAN
from logitsurgery.runtime_patch.engines.common.steps import StepPlanner, or_dense
from logitsurgery.runtime_patch.engines.sglang.contract import SGLANG
from logitsurgery.runtime_patch.heads.plan import Plan
from logitsurgery.runtime_patch.heads.reasons import Dense

_RUNNERS = ("sglang.srt.model_executor",)


@dataclass(frozen=True)
class HeadCall:
    """A postponed call of `LogitsProcessor._get_logits`. Each replay of a graph counts as the same call."""

    original: Original  # The method beneath our hook.
    processor: Any
    lm_head: Any


class Planner(StepPlanner):
    """A `StepPlanner` that also postpones the head.

    Every rank must postpone the same steps, or the ranks would gather their logits at different times.
    """

    foreign_code_above_head: Callable[[], Dense | None]  # Foreign code there would be handed the hidden states.
    postponed_call: HeadCall | None = None


@dataclass(frozen=True)
class PostponedLogits:
    """Stands in for a step's logits until `finish` has computed them."""

    call: HeadCall
    states: Tensor


def get_logits(
    planner: Planner,
    original: Original,
    processor: Any,
    hidden_states: Tensor,
    lm_head: Any,
    logits_metadata: Any,
    embedding_bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Postpone the head if possible. A batch too large for the screen stays in the graph, with SGLang's buffer."""
    plan = PLAN.get()
    if len(hidden_states) <= planner.largest_batch:
        if not is_called_by(_RUNNERS, SGLANG.packages):
            plan = FOREIGN_CALLER
        elif embedding_bias is None and _can_postpone(planner, processor, hidden_states, lm_head, logits_metadata):
            planner.postponed_call = HeadCall(original, processor, lm_head)
            return hidden_states.clone()
    with setting(PLAN, plan):
        return original(processor, hidden_states, lm_head, logits_metadata, embedding_bias, *args, **kwargs)


def _can_postpone(planner: Planner, processor: Any, states: Tensor, lm_head: Any, metadata: Any) -> bool:
    if not metadata.forward_mode.is_decode() or metadata.logits_in_lm_head_dtype or hasattr(lm_head, "apply_lora"):
        return False
    # `hide_states` tells states from logits by their width.
    return states.shape[-1] != processor.vocab_size and or_dense(planner.foreign_code_above_head) is None


def hide_states(planner: Planner, output: Any) -> None:
    """Wrap the hidden states in a forward pass's output in `PostponedLogits`. Real logits are left alone."""
    call, states = planner.postponed_call, getattr(output, "next_token_logits", None)
    if call is not None and states is not None and states.shape[-1] == call.lm_head.weight.shape[1]:
        output.next_token_logits = PostponedLogits(call, states)


def is_unfinished(output: Any) -> bool:
    return isinstance(getattr(output, "next_token_logits", None), PostponedLogits)


def finish(output: Any, plan: Plan | Dense) -> None:
    """Run the postponed head, and put its logits in `output`. The logits are empty if the head draws the tokens."""
    from sglang.srt.layers.logits_processor import LogitsMetadata
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    call, states = output.next_token_logits.call, output.next_token_logits.states
    metadata = LogitsMetadata(ForwardMode.DECODE)
    with torch.no_grad(), setting(PLAN, plan):
        output.next_token_logits = call.original(call.processor, states, call.lm_head, metadata)
