"""How a corpus is read."""

from collections.abc import Callable
from dataclasses import dataclass

from logitsurgery.surgery.options.shared import ReadingText


@dataclass(frozen=True, kw_only=True)
class ReadOptions(ReadingText):
    shard: tuple[int, int] = (0, 1)  # With (i, n), only records i, i + n, i + 2n and so on are read.
    by_line: bool = False  # Each line of plain text is a sample of its own.
    wanted: Callable[[int], bool] | None = None  # Given a sample's key, this tells whether to read it.

    @property
    def field_names(self) -> list[str]:
        """`fields` as a list, even if a caller gave one name as a string."""
        return [self.fields] if isinstance(self.fields, str) else list(self.fields)
