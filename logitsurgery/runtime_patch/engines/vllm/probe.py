"""Calls a model's `compute_logits` with known values in place of the head's product, to see what follows the head."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.engines.common.hooks import Original, setting


@dataclass(frozen=True)
class HeadCall:
    """One call of `LogitsProcessor._apply_head`."""

    original: Original  # The method beneath our hook.
    processor: Any
    head: Any
    bias: Tensor | None


@dataclass
class Probe:
    product: Callable[[Any, Tensor], Tensor]  # From the head layer and the states to this rank's logits.
    calls: list[HeadCall] = field(default_factory=list)

    @torch.no_grad()
    def run(self, model: Any, states: Tensor) -> Tensor | None:
        """The model's logits. A class may need more than hidden states, and can then raise anything."""
        with setting(PROBING, self), _dropping_new_attributes(model):
            return model.compute_logits(states)


PROBING: ContextVar[Probe | None] = ContextVar("logitsurgery_probe", default=None)


@contextmanager
def _dropping_new_attributes(model: Any) -> Iterator[None]:
    """Delete the attributes that modules gain in the block.

    A tensor that a class caches during loading lands in vLLM's weights pool, which sleep mode frees.
    """
    before = [(module, set(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for module, names in before:
            for name in set(vars(module)) - names:
                del vars(module)[name]
