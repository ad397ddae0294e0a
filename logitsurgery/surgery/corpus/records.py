"""What every reader of a file yields, and the limits on one record."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

MAX_RECORD = 16 << 20  # characters
MAX_DEPTH = 64
PIECE = 4000  # characters of plain text that make one document
TOO_LARGE = f"a record is larger than the limit of {MAX_RECORD:,} characters"
TOO_DEEP = f"a record is nested deeper than the limit of {MAX_DEPTH} levels"
NOT_UNICODE = "this is not UTF-8 or UTF-16 text; name its encoding with --encoding (cp1252, say)"


@dataclass(frozen=True)
class Bad:
    reason: str


Records = Iterator[tuple[int, Any]]
IsField = Callable[[str], bool]  # whether a name is that of a field that would be read
