"""Keeps a pruned head's rows from other code: the head's own class, and the check of a module that replaces it."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.transformers.callers import module_of
from logitsurgery.runtime_patch.engines.transformers.pruned_rows import WAY_OUT, guard, refusal


def guard_head(head: Any) -> None:
    if type(head) is nn.Linear:
        head.__class__ = PrunedLinear
    for parameter in head.parameters(recurse=False):
        _guard_if_short(parameter, head.scatter.kept)


def _guard_if_short(tensor: object, kept: int) -> None:
    if isinstance(tensor, Tensor) and tensor.shape[:1] == (kept,):
        guard(tensor, kept)


class PrunedLinear(nn.Linear):
    """Its weight and bias are `PrunedRows`, also after a tool has put new ones in their place."""

    scatter: Any

    def forward(self, input: Tensor) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            logits = super().forward(input)
        return self.scatter.widen(logits)

    def __getattr__(self, name: str) -> Any:
        value: Any = super().__getattr__(name)
        if name in ("weight", "bias") and not torch.compiler.is_dynamo_compiling():
            reader = module_of(sys._getframe(1))
            is_stand_in = isinstance(value, (FakeTensor, torch.fx.Proxy))  # A tracer's stand-in can't be guarded.
            if is_stand_in and not reader.startswith(("torch.", "transformers.models.")):
                raise refusal(reader, "a traced graph")
            _guard_if_short(value, self.scatter.kept)
        return value

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        guard_head(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        guard_head(self)


@torch.no_grad()
def check_replacement(head: Any, states: Tensor, vocab: int) -> None:
    """A module that has taken a pruned head's place must still give one logit for each token."""
    try:
        width = head(states).shape[-1]
        outcome = f"returns {width} logits for {vocab} tokens"
    except Exception as error:  # An adapter for K rows fails to add its output to V logits, for example.
        width, outcome = None, f"fails ({error})"
    if width != vocab:
        raise SurgeryError(
            f"This model's pruned head was replaced by a {type(head).__name__}, which {outcome}. {WAY_OUT}"
        )
