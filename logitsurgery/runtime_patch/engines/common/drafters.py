"""The state of a speculative drafter in vLLM or SGLang. Its logits only propose tokens, so its head may be pruned.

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
from logitsurgery.runtime_patch.heads.dense import describe_cause
from logitsurgery.runtime_patch.heads.draft import VARIABLE, DraftRows, DraftSource
from logitsurgery.runtime_patch.heads.plan import Plan
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.kernels.sampling import GREEDY, Sampling

LOG = logging.getLogger("logitsurgery")
_READS_CHANCES = Dense(Reason.REQUEST, "its drafts depend on the whole distribution")


class Drafter:
    def __init__(
        self, name: str, is_greedy: bool, keep_ids: tuple[int, ...] | None, describe: Callable[[Any], DraftSource]
    ) -> None:
        """`describe` turns an engine's head layer into a `DraftSource`, or raises NoGain."""
        self.name, self.keep_ids, self.describe = name, keep_ids, describe
        self.sampling = GREEDY if is_greedy else None  # None if a draft depends on every logit.
        self.short_heads: dict[Any, DraftRows | None] = {}  # The key is the engine's head layer.

    @property
    def could_use_screen(self) -> bool:
        return self.keep_ids is None and self.sampling is not None

    def plan(self) -> Plan | Dense:
        """The plan for a draft step. Drafts must equal stock's, since a seeded request's tokens depend on them."""
        return Plan((self.sampling,)) if self.sampling else _READS_CHANCES

    @contextmanager
    def taking_top(self, top_k: int, reads_chances: bool) -> Iterator[None]:
        """Inside this block the drafter reads its best `top_k` logits, or their probabilities."""
        usual, self.sampling = self.sampling, None if reads_chances else Sampling(top_k=top_k)
        try:
            yield
        finally:
            self.sampling = usual

    def short_logits(self, head: Any, states: Tensor, bias: Tensor | None) -> Tensor | None:
        """The logits from the drafter's pruned head. None with no draft keepset, or if `head` can't be pruned."""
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
