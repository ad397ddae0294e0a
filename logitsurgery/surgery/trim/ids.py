"""Maps old token ids to new ids. The order is kept, so a token's new id is the number of kept ids below its old id."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from logitsurgery.errors import SurgeryError


@dataclass(frozen=True)
class IdMap:
    """The ids that a trimmed model keeps. Ids from `vocab` on, such as an image's placeholder, are all kept."""

    kept: Sequence[int]  # The old ids that stay, ascending and below `vocab`.
    vocab: int

    @cached_property
    def _kept_set(self) -> frozenset[int]:
        return frozenset(self.kept)

    def __contains__(self, old: int) -> bool:
        return old in self._kept_set or not 0 <= old < self.vocab

    def count_below(self, old: int) -> int:
        """The number of kept ids below `old`, which is the new value of a size or an offset."""
        return bisect_left(self.kept, old) + max(0, old - self.vocab)

    def new(self, old: int) -> int:
        """The new id of a kept token. A negative id stands for no token, and stays as it is."""
        if old not in self:
            raise SurgeryError(f"The token {old} is needed, but the keepset drops it.")
        return old if old < 0 else self.count_below(old)

    def old(self, new: int) -> int:
        return self.kept[new] if new < len(self.kept) else new - len(self.kept) + self.vocab

    def rows(self, count: int) -> list[int]:
        """The kept rows of a table that has one row for each of the first `count` ids."""
        return [*self.kept[: bisect_left(self.kept, count)], *range(self.vocab, count)]
