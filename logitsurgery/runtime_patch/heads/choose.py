"""The one function that picks a model's kind of head, and the holder that keeps a rescued one true to its weights."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.heads.demand import Demand
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain
from logitsurgery.runtime_patch.heads.rescued import RescuedHead
from logitsurgery.runtime_patch.heads.settings import RescueSettings, find_settings

LOG = logging.getLogger("logitsurgery")


@dataclass(frozen=True)
class HeadPlan:
    """At most one of these is set. With neither, the model is left alone."""

    pruned: Marker | None = None
    rescue: RescueSettings | None = None


def plan_head(name: str, config: Any, marker: Marker | None) -> HeadPlan:
    settings = find_settings(config, marker)
    if marker is None or marker.rescue is not None:
        return HeadPlan(rescue=settings)
    if settings is not None:
        decline(name, "its head is already pruned or quantized")
    return HeadPlan(pruned=marker)


def decline(name: str, reason: object) -> str:
    LOG.warning("logitsurgery: %s is not rescued, and serves on its own head, because %s.", name, reason)
    return str(reason)


class Rescue:
    """A model's rescued head, for as long as there is one. If rescue can't help, it says why, and steps aside.

    `look` returns the engine's head as it is now, or raises NoGain.
    """

    def __init__(self, name: str, look: Callable[[], DenseHead], settings: RescueSettings) -> None:
        self.name, self.look, self.settings = name, look, settings
        self.head: RescuedHead | None = None
        self.reason: str | None = None  # Why there is no head.
        self.may_have_changed = False  # Set this after anything that could have written to the weights.
        self.has_changed = False  # Set this if the screen must be rebuilt even though the weights look the same.
        self.rebuild()

    def __call__(self, states: Tensor, demand: Demand | None) -> Tensor | None:
        """See `RescuedHead.__call__`."""
        if self.head is None or self.may_have_changed or self.has_changed:
            return None
        return self.head(states, demand)

    def rebuild(self) -> None:
        """Start afresh, which includes the timing. It is for a head that has moved, or changed its dtype or shape."""
        self.head, self.may_have_changed, self.has_changed = None, False, False
        try:
            self.head = RescuedHead(self.name, self.look(), self.settings)
        except NoGain as reason:
            self.reason = decline(self.name, reason)
            return
        LOG.info("logitsurgery: %s has %s", self.name, self.head.describe())
        if self.head.remark:
            LOG.warning("logitsurgery: %s uses a 4-bit screen on torch's own product: %s.", self.name, self.head.remark)

    def glance(self) -> None:
        """Look at a few rows, in case the weights were replaced in a way that no hook has seen."""
        if self.head is not None and not self.head.fingerprint.sample_matches(self.head.dense):
            self.may_have_changed = True

    def catch_up(self) -> None:
        """Call this between steps. It rebuilds the screen in place if the weights have changed."""
        if self.head is None or not (self.may_have_changed or self.has_changed):
            return
        try:
            dense, old = self.look(), self.head.dense
            moved = dense.weight.data_ptr() != self.head.rows.data_ptr() or dense.bias is not old.bias
            if self.has_changed or moved or not self.head.fingerprint.matches(dense):
                self.head.refresh(dense)
                LOG.info("logitsurgery: rebuilt the screen of %s for its new weights.", self.name)
        except NoGain as reason:
            self._retired = self.head  # A CUDA graph may still read its memory.
            self.head = None
            self.reason = decline(self.name, reason)
        self.may_have_changed = self.has_changed = False
