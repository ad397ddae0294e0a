"""What every reader of a file yields, and the limits on one record."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from logitsurgery.runtime_patch.format.limits import (
    MAX_DEPTH,
)

MAX_RECORD = 16 << 20  # A record may have this many characters.
PIECE = 4000  # Plain text is cut into documents of this many characters.
TOO_LARGE = f"a record is larger than the limit of {MAX_RECORD:,} characters"
TOO_DEEP = f"a record is nested deeper than the limit of {MAX_DEPTH} levels"
NOT_UNICODE = "this is not UTF-8 or UTF-16 text; name its encoding with --encoding (cp1252 or utf-16-le, say)"


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a record that a reader could not read, so that the reader can go on to the next."""

    reason: str


@dataclass(frozen=True)
class Notice:
    """Something about how a file is read that the user should hear of. It is yielded in place of a record."""

    message: str


def took_the_rest(line: int) -> Notice:
    return Notice(f"bad record runs from line {line:,} to the end of its file, so nothing after it was read")


Records = Iterator[tuple[int, Any]]  # Each record comes after its line or row number.
IsField = Callable[[str], bool]  # Tells whether a field of this name would be read.


def size_of(value: Any) -> int:
    """The characters of a value's strings, and one for each whole number, which may be a token."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list):
        return sum(map(size_of, value))
    return int(type(value) is int)


def within_limit(record: Any) -> Any:
    """The record, or an `Unreadable` if it is too large."""
    return Unreadable(TOO_LARGE) if size_of(record) > MAX_RECORD else record
