"""Counts a rescued head's steps, and logs each reason for a dense step the first time that it occurs."""

import logging
from collections import Counter
from typing import Protocol

import torch
from torch import Tensor

from logitsurgery.runtime_patch.heads.reasons import Dense, Reason

LOG = logging.getLogger("logitsurgery")
_ORDINARY = (Reason.BATCH, Reason.REQUEST, Reason.CALLER, Reason.STALE)  # Reasons that need no warning.
_ENOUGH_STEPS = 100  # Each time a cause has this many more steps, it is compared with all the others.
_STEPS_A_SUM = 64


class Listener(Protocol):
    def screened_step(self) -> None: ...
    def dense_step(self, reason: Reason) -> None: ...
    def audited(self) -> None: ...
    def rebuilt(self) -> None: ...
    def released(self) -> None: ...


class RowCount:
    """Sums the rows that steps have rescored. On a GPU the total lags by some steps, to avoid a host sync."""

    def __init__(self) -> None:
        self.total = 0
        self._waiting: list[Tensor] = []
        self._copy: tuple[Tensor, torch.cuda.Event] | None = None  # A sum on its way to the host.

    def add(self, rescored: Tensor) -> None:
        if type(rescored) is not Tensor or torch.compiler.is_compiling():
            return
        if rescored.is_cpu:
            self.total += sum(rescored.tolist())
        elif not torch.cuda.is_current_stream_capturing():
            self._add_later(rescored)

    def _add_later(self, rescored: Tensor) -> None:
        self._waiting.append(rescored)
        if self._copy and self._copy[1].query():
            self.total, self._copy = self.total + int(self._copy[0]), None
        if self._copy is None and len(self._waiting) >= _STEPS_A_SUM:
            on_host, arrived = torch.empty((), dtype=torch.int64, device="cpu", pin_memory=True), torch.cuda.Event()
            on_host.copy_(torch.cat(self._waiting).sum(), non_blocking=True)
            arrived.record(torch.cuda.current_stream(rescored.device))
            self._copy, self._waiting = (on_host, arrived), []


class StepCounts:
    def __init__(self, name: str) -> None:
        self.name, self.screened, self.rebuilds, self.rescored = name, 0, 0, RowCount()
        self.dense: Counter[Reason] = Counter()
        self.by_detail: Counter[Dense] = Counter()
        self.listener: Listener | None = None
        self._has_named_main_cause = False

    def count_screened(self, rescored: Tensor | None) -> None:
        self.screened += 1
        if rescored is not None:
            self.rescored.add(rescored)
        if self.listener:
            self.listener.screened_step()

    def count_dense(self, dense: Dense) -> None:
        self.dense[dense.reason] += 1
        count = self.by_detail[dense] = self.by_detail[dense] + 1
        if count == 1:
            level = logging.INFO if dense.reason in _ORDINARY and not dense.warns else logging.WARNING
            LOG.log(level, "logitsurgery: a step of %s takes the dense product, because %s.", self.name, dense)
        elif count % _ENOUGH_STEPS == 0 and dense.reason in (Reason.REQUEST, Reason.ADAPTER):
            self._name_main_cause(dense, count)
        if self.listener:
            self.listener.dense_step(dense.reason)

    def count_rebuild(self) -> None:
        self.rebuilds += 1
        if self.listener:
            self.listener.rebuilt()

    def _name_main_cause(self, dense: Dense, count: int) -> None:
        steps = self.screened + self.dense.total()
        if 2 * count > steps and not self._has_named_main_cause:
            self._has_named_main_cause = True
            LOG.warning(
                "logitsurgery: one kind of request keeps most steps of %s dense (%d of %d), because %s. It takes the "
                "other requests of its steps with it, so serve it on a replica of its own if you can.",
                *(self.name, count, steps, dense),
            )
