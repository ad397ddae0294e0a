"""Builds a model's rescued head, keeps it true to the weights, and falls back to the dense head on any failure."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.heads.checksums import checksums, row_checksums
from logitsurgery.runtime_patch.heads.choose import decline
from logitsurgery.runtime_patch.heads.counts import StepCounts
from logitsurgery.runtime_patch.heads.demand import Demand
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain, describe_cause
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.heads.rescued import RescuedHead
from logitsurgery.runtime_patch.heads.settings import RescueSettings

LOG = logging.getLogger("logitsurgery")
_TRIED_ROWS = 64
_STALE, _BATCH = Dense(Reason.STALE), Dense(Reason.BATCH)


class Rescue:
    """Holds a model's rescued head, or the reason why it has none. Only a bad setting raises.

    `current_head` returns the engine's head as it is now, or raises NoGain. `note` is added to the log line.
    """

    def __init__(
        self,
        name: str,
        current_head: Callable[[], DenseHead],
        settings: RescueSettings,
        hides_host_time: bool = False,
        note: str = "",
        counts: StepCounts | None = None,
    ) -> None:
        self.name, self.current_head, self.settings = name, current_head, settings
        self.hides_host_time, self.note = hides_host_time, note
        self.head: RescuedHead | None = None
        self.reason: str | None = None  # Why `head` is None.
        self.counts = counts or StepCounts(name)
        self.may_have_changed = False  # Set this after anything that could have written to the head or its screen.
        self.rebuild()

    def __call__(self, states: Tensor, demand: Demand | Dense) -> Tensor | None:
        """[M, H] -> [M, rows] as the engine's head gives them. None means that the caller takes the dense product."""
        if self.head is None:
            return None
        self.head.rescored = None
        outcome = demand if isinstance(demand, Dense) else self._screen(self.head, states, demand)
        if isinstance(outcome, Dense):
            self.counts.count_dense(outcome)
            return None
        self.counts.count_screened(self.head.rescored)
        return outcome

    def _screen(self, head: RescuedHead, states: Tensor, demand: Demand) -> Tensor | Dense:
        if self.may_have_changed:
            return _STALE
        try:
            logits = head(states, demand)
        except Exception as error:  # Memory may be short for one step only, so the screen is kept.
            return Dense(Reason.ERROR, type(error).__name__)
        return _BATCH if logits is None else logits

    def rebuild(self) -> None:
        """Start afresh, which includes the timing. Call it for a head that has changed its device, dtype or shape."""
        self.head, self.may_have_changed = None, False
        try:
            head = RescuedHead(self.name, self.current_head(), self.settings, self.hides_host_time)
            self._remember(head, row_checksums(head.rows))
        except SurgeryError:
            raise
        except Exception as error:
            self.reason = decline(self.name, error)
            return
        self.head, self.reason = head, None
        LOG.info("logitsurgery: %s has %s%s", self.name, head.describe(), self.note + head.describe_pinning())
        if head.remark:
            LOG.warning("logitsurgery: %s uses a 4-bit screen on torch's own product: %s.", self.name, head.remark)

    def catch_up(self) -> None:
        """Call this between steps. If anything may have changed, it compares every row, and rebuilds what differs."""
        if self.head is None or not self.may_have_changed:
            return
        try:
            self._refresh(self.head)
        except Exception as error:
            self._retired = self.head  # A drafter's CUDA graph may still read the screen's memory.
            self.release(describe_cause(error))
        self.may_have_changed = False

    @contextmanager
    def borrowing(self) -> Iterator[DenseHead | None]:
        """Take the engine's head as it is now, catch up with it, and hold none of it after this block."""
        head = self.head
        if head is None:
            yield None
            return
        try:
            head.borrow(self.current_head())
        except Exception as error:
            self.release(describe_cause(error))
        try:
            self.catch_up()
            yield head.dense if self.head else None
        finally:
            head.give_back()

    def release(self, reason: str) -> None:
        """Serve on the dense head from now on."""
        self.head, self.reason = None, decline(self.name, reason)
        if self.counts.listener:
            self.counts.listener.released()

    def _remember(self, head: RescuedHead, row_sums: Tensor) -> None:
        self._row_sums, self._screen_sums = row_sums, checksums(head.tensors())
        if not head.dense.multiplies_by_weight:
            self._probe_logits = _probe_logits(head.dense)

    def _check_product(self, dense: DenseHead, changed: Tensor) -> None:
        """vLLM on a CPU multiplies by a repacked copy, which an edit of the weight does not reach."""
        dense.checked_dtype(changed[:: max(1, len(changed) // _TRIED_ROWS)].to(dense.weight.device))
        if dense.weight.is_cpu and _probe_logits(dense)[changed].equal(self._probe_logits[changed]):
            raise NoGain("its head's weight was edited, and the engine's own product has not followed")

    def _refresh(self, head: RescuedHead) -> None:
        dense = self.current_head()
        row_sums = row_checksums(dense.rows)
        is_intact = torch.equal(checksums(head.tensors()), self._screen_sums)
        has_moved = _addresses(dense.rows, dense.real_bias) != _addresses(head.rows, head.bias)
        if is_intact and not has_moved and torch.equal(row_sums, self._row_sums):
            head.dense = dense  # The engine may have put new Parameter objects round the same memory.
            return
        may_lag = not dense.multiplies_by_weight and row_sums.shape == self._row_sums.shape
        if may_lag and len(changed := (row_sums != self._row_sums).any(1).nonzero()):
            self._check_product(dense, changed[:, 0])
        head.refresh(dense, screen_is_intact=is_intact)
        self._remember(head, row_sums)
        self.counts.count_rebuild()
        LOG.info("logitsurgery: rebuilt the screen of %s for its new weights.", self.name)


def _probe_logits(dense: DenseHead) -> Tensor:
    with torch.no_grad():
        return dense.product(dense.probe_state())[0].cpu()


def _addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]
