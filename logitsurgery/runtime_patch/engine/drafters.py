"""What both engines keep about a drafter. Its logits only decide what is proposed, so it may use a cheaper head.

It lives on the drafter's logits processors, because the head itself is often the target's, and is handed over only
after the drafter has loaded. So the short copy of the head is made at the first call, which is the engine's warm-up.
"""

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor

from logitsurgery.runtime_patch.engine import updates
from logitsurgery.runtime_patch.heads.demand import LARGEST_TOP_K, TOLERANCE, Demand, Need
from logitsurgery.runtime_patch.heads.dense import NoGain
from logitsurgery.runtime_patch.heads.draft import DraftRows, DraftSource

LOG = logging.getLogger("logitsurgery")


class Drafter:
    def __init__(
        self, name: str, need: Need, keep_ids: tuple[int, ...] | None, describe: Callable[[Any], DraftSource]
    ) -> None:
        """`need` is what its drafts need of a screen. `describe` reads an engine's head, or raises NoGain."""
        self.name, self.need, self.keep_ids, self.describe = name, need, keep_ids, describe
        self.short_heads: dict[Any, DraftRows | None] = {}  # By the engine's head.

    def demand(self, top_k: int | None = None) -> Demand | None:
        """The rejection sampler is given the very logits that a draft came from, so estimates can't bias it."""
        if top_k is None:
            return Demand((self.need,))
        return Demand((Need(top_k, 1.0, TOLERANCE),)) if top_k <= LARGEST_TOP_K else None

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
        except NoGain as reason:
            LOG.warning("logitsurgery: the drafter %s keeps its own head, because %s.", self.name, reason)
            return None
        updates.follow(short, None)
        return short
