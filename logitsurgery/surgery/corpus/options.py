"""How a corpus is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The first five are the flags of the same names."""

    skip_bad_records: bool = False
    encoding: str | None = None
    fields: Sequence[str] = ()
    all_roles: bool = False
    allow_framing: bool = False
    shard: tuple[int, int] = (0, 1)  # With (i, n), only records i, i + n, i + 2n and so on are read.
    by_line: bool = False  # Each line of plain text is a sample of its own.
    wanted: Callable[[int], bool] | None = None  # Given a sample's key, this tells whether to read it.

    @classmethod
    def of(cls, options: Any) -> "ReadOptions":
        """From the options of any command that reads a corpus."""
        return cls(
            skip_bad_records=options.skip_bad_records,
            encoding=options.encoding,
            fields=options.fields,
            all_roles=options.all_roles,
            allow_framing=options.allow_framing,
        )

    @property
    def field_names(self) -> list[str]:
        """`fields` as a list, even if a caller gave one name as a string."""
        return [self.fields] if isinstance(self.fields, str) else list(self.fields)
