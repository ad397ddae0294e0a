"""`allow_estimates`, by which a caller with a decode loop of its own accepts estimates outside a top k.

This file reads the call stack, for one purpose. A generator that yields inside the block leaves its context variables
set for its consumer, who has not accepted estimates. Only the stack tells the generator's calls from the consumer's.
"""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType

from logitsurgery.errors import refuse_any
from logitsurgery.runtime_patch.engines.common.hooks import setting
from logitsurgery.runtime_patch.heads.plan import Plan
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.kernels.sampling import LARGEST_TOP_K, Sampling

_NO_TOP_K = Dense(Reason.REQUEST, "allow_estimates was given no top_k", warns=True)


@dataclass(eq=False)
class EstimatesBlock:
    """One `with allow_estimates(...)` block."""

    top_k: int | None
    generator: FrameType | None  # The generator or coroutine that opened the block, if any.
    thread: int = field(default_factory=threading.get_ident)
    is_open: bool = True  # An asyncio task that starts inside the block keeps its context after the block.

    def covers_caller(self) -> bool:
        """Whether the running code is inside the block.

        The context variable alone also reaches a generator's consumer, and the thread of `asyncio.to_thread`.
        """
        is_running = self.generator is None or _is_on_stack(self.generator)
        return self.is_open and self.thread == threading.get_ident() and is_running

    def plan(self) -> Plan | Dense:
        return Plan((Sampling(top_k=self.top_k),)) if self.top_k else _NO_TOP_K


_BLOCK: ContextVar[EstimatesBlock | None] = ContextVar("logitsurgery_estimates", default=None)


def current_block() -> EstimatesBlock | None:
    block = _BLOCK.get()
    return block if block and block.covers_caller() else None


def _opening_generator() -> FrameType | None:
    """The frame of the `with` statement if it is a generator or coroutine. Context managers in between are skipped."""
    frame = sys._getframe(1)
    while frame.f_back and (_is_contextlib(frame) or (_can_suspend(frame) and _is_contextlib(frame.f_back))):
        frame = frame.f_back
    return frame if _can_suspend(frame) else None


def _is_on_stack(wanted: FrameType) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is wanted


def _is_contextlib(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "contextlib"


def _can_suspend(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))


@contextmanager
def allow_estimates(top_k: int | None = None) -> Iterator[None]:
    """In this block and this thread, a rescued model uses the screen for each call that has one position a sequence.

    The best `top_k` logits are exact. The others are estimates, so they must not be sampled, summed, masked or biased.
    With no `top_k`, every call takes the dense product.
    Each block checks the whole head once, so put it round the loop and not inside.
    """
    refuse_any(
        (
            top_k is not None and (type(top_k) is not int or not 1 <= top_k <= LARGEST_TOP_K),
            f"top_k is {top_k!r:.60}. Use a whole number from 1 to {LARGEST_TOP_K}.",
        ),
    )
    block = EstimatesBlock(top_k, _opening_generator())
    try:
        with setting(_BLOCK, block):
            yield
    finally:
        block.is_open, block.generator = False, None
