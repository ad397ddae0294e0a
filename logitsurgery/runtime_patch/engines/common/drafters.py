"""What both engines keep about a drafter. Its logits only decide what is proposed, so it may use a cheaper head.

A drafter often multiplies by its target's head, which it is handed only after it has loaded. So the short copy of the
head is made at the first call, which is the engine's warm-up.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from logitsurgery.runtime_patch.engines.common import updates
from logitsurgery.runtime_patch.engines.common.metrics import report_short_head
from logitsurgery.runtime_patch.heads.demand import LARGEST_TOP_K, TOLERANCE, Demand, Need
from logitsurgery.runtime_patch.heads.dense import describe_cause
from logitsurgery.runtime_patch.heads.draft import VARIABLE, DraftRows, DraftSource
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason

LOG = logging.getLogger("logitsurgery")


class Drafter:
    def __init__(
        self, name: str, need: Need, keep_ids: tuple[int, ...] | None, describe: Callable[[Any], DraftSource]
    ) -> None:
        """`need` is what a draft needs of a screen. `describe` reads an engine's head, or raises NoGain."""
        self.name, self.need, self.keep_ids, self.describe = name, need, keep_ids, describe
        self.short_heads: dict[Any, DraftRows | None] = {}  # By the engine's head.

    def demand(self) -> Demand | Dense:
        """The rejection sampler is given the very logits that a draft came from, so estimates can't bias an answer."""
        return Demand((self.need,)) if self.need.top_k <= LARGEST_TOP_K else Dense(Reason.REQUEST)

    @contextmanager
    def taking_top(self, top_k: int) -> Iterator[None]:
        """Inside this block the drafter reads its best `top_k` tokens and their probabilities."""
        usual, self.need = self.need, Need(top_k, 1.0, TOLERANCE)
        try:
            yield
        finally:
            self.need = usual

    def short_logits(self, head: Any, states: Tensor, bias: Tensor | None) -> Tensor | None:
        """None if there is no draft keepset, or if this head can't be shortened."""
        if self.keep_ids is None:
            return None
        if head not in self.short_heads:
            self.short_heads[head] = self._shorten(head, self.keep_ids)
        short = self.short_heads[head]
        return None if short is None else short(states, bias)

    def _shorten(self, head: Any, keep_ids: tuple[int, ...]) -> DraftRows | None:
        try:
            short = DraftRows(self.name, keep_ids, self.describe(head))
        except Exception as error:
            keeps_own_head(self.name, error)
            return None
        updates.follow(short)
        report_short_head(None, is_drafter=True)
        return short


def keeps_own_head(name: str, cause: object) -> None:
    LOG.warning("logitsurgery: the drafter %s keeps its own head, because %s.", name, describe_cause(cause))


def warn_of_unused_keepset() -> None:
    LOG.warning("logitsurgery: %s has no effect, because no model drafts for this one.", VARIABLE)
