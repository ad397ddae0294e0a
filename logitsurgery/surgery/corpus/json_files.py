"""JSON files: one value a line, or values that spread over any number of lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from logitsurgery.runtime_patch.format.limits import MAX_DEPTH, is_too_deep
from logitsurgery.surgery.corpus.records import (
    MAX_RECORD,
    NOT_UNICODE,
    TOO_DEEP,
    TOO_LARGE,
    Records,
    Unreadable,
    took_the_rest,
)
from logitsurgery.surgery.corpus.text import has_undecodable

# Streaming parsers such as ijson refuse the NaN that Python's `json` writes, and give no line numbers.
_DECODER = json.JSONDecoder(strict=False)
_SEPARATOR = re.compile(r"[\s,\ufeff]+")  # Files that were joined with `cat` have byte-order marks in the middle.


def parse_json(text: str) -> Any:
    """The JSON value in `text`, or an `Unreadable`."""
    if len(text) > MAX_RECORD:
        return Unreadable(TOO_LARGE)
    try:
        return _checked(_DECODER.decode(text), text)
    except (RecursionError, ValueError) as error:
        return _unreadable(error)


def read_json_lines(lines: Iterator[str]) -> Records:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_RECORD:
            yield number, Unreadable(TOO_LARGE)
        elif text := line.lstrip("\ufeff").strip().removesuffix(","):
            yield number, parse_json(text)


def read_json_values(text: str, stream: TextIO) -> Records:
    """The items of top-level arrays, or values one after another. `text` is what has already been read of `stream`.

    Invalid JSON ends the file, because nothing tells where the next value starts.
    """
    at, line, in_array, has_more = 0, 1, False, True
    while has_more or at < len(text):
        if has_more and len(text) - at <= MAX_RECORD:  # Hold enough text for the largest record that is allowed.
            more = stream.read(MAX_RECORD)
            text, at, has_more = text[at:] + more, 0, bool(more)
            continue
        if separator := _SEPARATOR.match(text, at):
            end = separator.end()
        elif text[at] == ("]" if in_array else "["):
            in_array, end = not in_array, at + 1
        else:
            try:
                value, end = _DECODER.raw_decode(text, at)
            except (RecursionError, ValueError) as error:
                yield line, Unreadable(TOO_LARGE) if has_more and _ran_past(error, at) else _unreadable(error)
                yield line, took_the_rest(line)
                return
            yield line, _checked(value, text[at:end])
        line, at = line + text.count("\n", at, end), end
    if in_array:
        yield line, Unreadable("this is not valid JSON: the file ends inside its array, so it may be cut short")


def _checked(value: Any, text: str) -> Any:
    """`value`, which was parsed from `text`, or an `Unreadable` if a limit is broken or a byte was not decoded."""
    if len(text) > MAX_RECORD:
        return Unreadable(TOO_LARGE)
    if has_undecodable(text):
        return Unreadable(NOT_UNICODE)
    if text.count("{") + text.count("[") > MAX_DEPTH and is_too_deep(value):
        return Unreadable(TOO_DEEP)
    return value


def _ran_past(error: Exception, start: int) -> bool:
    """Whether the value at `start` had passed the size limit when parsing failed."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated string") or error.pos - start >= MAX_RECORD


def _unreadable(error: Exception) -> Unreadable:
    if isinstance(error, RecursionError):
        return Unreadable(TOO_DEEP)
    return Unreadable(f"this is not valid JSON ({getattr(error, 'msg', error)})")
