"""Cuts long text into pieces, at places where the cut changes no token."""

import re
from functools import cache
from typing import TextIO

from logitsurgery.surgery.corpus.records import NOT_UNICODE, PIECE, Records, Unreadable
from logitsurgery.surgery.corpus.text import UNDECODABLE, has_undecodable

# Where a piece may end, best first: after a lone newline, after any newline, and before a space.
_ENDS = (r"\S\n(?=\S)", r"\n(?=\S)", r"\S(?=\s)")


@cache
def _cuts(length: int) -> list[re.Pattern[str]]:
    return [re.compile(rf"(?s).{{{length // 4},{length}}}{end}") for end in _ENDS]


def end_of_piece(text: str, start: int, length: int) -> int:
    """Where to end a piece of about `length` characters that begins at `start`."""
    if len(text) - start <= length + 2:
        return len(text)
    for cut in _cuts(length):
        match = cut.match(text, start)
        if match:
            return match.end()
    return start + length


def read_plain(text: str, stream: TextIO) -> Records:
    """`text` is what has already been read of `stream`."""
    line, start = 1, 0
    while start < len(text):
        if len(text) - start < 2 * PIECE:
            text, start = text[start:] + stream.read(1 << 20), 0
        end = end_of_piece(text, start, PIECE)
        piece, start = text[start:end], end
        if has_undecodable(piece):
            readable = UNDECODABLE.split(piece, maxsplit=1)[0]
            yield line + readable.count("\n"), Unreadable(NOT_UNICODE)
        else:
            yield line, piece
        line += piece.count("\n")
