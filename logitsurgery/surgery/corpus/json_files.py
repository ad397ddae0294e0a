"""JSON files: one value a line, or values that spread over any number of lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from logitsurgery.runtime_patch.format.limits import (
    MAX_DEPTH,
    is_too_deep,
)
from logitsurgery.surgery.corpus.records import (
    MAX_RECORD,
    NOT_UNICODE,
    TOO_DEEP,
    TOO_LARGE,
    Notice,
    Records,
    Unreadable,
    took_the_rest,
)
from logitsurgery.surgery.corpus.text import has_undecodable

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # Files that were joined with `cat` have byte-order marks in the middle.
_STRING_BODY = r'(?:[^"\\]++|\\.)*+'
_IN_STRING = re.compile(_STRING_BODY, re.DOTALL)
_UP_TO_BRACKET = re.compile(rf'(?:[^"\[\]{{}}]++|"{_STRING_BODY}")*+', re.DOTALL)
_SCALAR = re.compile(r'[^\s,"\[\]{}]+|[\]}]')
_NAME_OR_BRACKET = re.compile(rf'"({_STRING_BODY})"(\s*:)?|[\[\]{{}}]', re.DOTALL)
_NEXT_RECORD = re.compile(r"\}\s*,?\s*\{")


def parse_json(text: str) -> Any:
    """One value, or an `Unreadable`."""
    if len(text) > MAX_RECORD:
        return Unreadable(TOO_LARGE)
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        return Unreadable(TOO_DEEP)
    except ValueError as error:
        return Unreadable(f"this is not valid JSON ({getattr(error, 'msg', error)})")
    if has_undecodable(text):
        return Unreadable(NOT_UNICODE)
    if text.count("{") + text.count("[") > MAX_DEPTH and is_too_deep(value):
        return Unreadable(TOO_DEEP)
    return value


def read_json_lines(lines: Iterator[str]) -> Records:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_RECORD:
            yield number, Unreadable(TOO_LARGE)
            continue
        # Files that were joined with `cat` have byte-order marks in the middle.
        text = line.lstrip("\ufeff").strip().removesuffix(",")
        if text:
            yield number, parse_json(text)


@dataclass
class _Value:
    """The text of one value so far. Only its strings and brackets are followed, to find where it ends."""

    line: int
    parts: list[str] = field(default_factory=list)
    size: int = 0
    depth: int = 0
    in_string: bool = False
    is_escaped: bool = False  # The last chunk ended on a backslash inside a string.

    def take(self, chunk: str, start: int) -> int | None:
        """Returns where in `chunk` the value ends, if it does."""
        end = self._end(chunk, start)
        part = chunk[start:end]
        if self.size <= MAX_RECORD:
            self.parts.append(part)
        self.size += len(part)
        return end

    def _end(self, chunk: str, at: int) -> int | None:
        if not self.size and (scalar := _SCALAR.match(chunk, at)):
            return scalar.end()
        at, self.is_escaped = at + self.is_escaped, False
        while True:
            if self.in_string or self.depth:
                at = _end_of(_IN_STRING if self.in_string else _UP_TO_BRACKET, chunk, at)
            if at == len(chunk) or chunk[at] == "\\":
                self.is_escaped = at < len(chunk)
                return None
            self.in_string ^= chunk[at] == '"'
            self.depth += (chunk[at] in "[{") - (chunk[at] in "]}")
            at += 1
            if not self.depth and not self.in_string:
                return at


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def read_json_values(chunks: Iterator[str]) -> Records:
    """The items of arrays, or values one after another. Each goes through `parse_json`, as a line of JSONL does.

    No chunk may run past a line end.
    """
    value, in_array, line = None, False, 1
    for chunk in chunks:
        at: int | None = 0
        while at is not None and (at := at if value else _end_of(_BETWEEN_VALUES, chunk, at)) < len(chunk):
            if value is None and chunk[at] == ("]" if in_array else "["):
                in_array, at = not in_array, at + 1
                continue
            value = value or _Value(line)
            if (at := value.take(chunk, at)) is not None:
                yield from _parsed(value)
                value = None
        line += chunk.endswith("\n")
    if value:
        yield value.line, Unreadable("this is not valid JSON: a string or a bracket is never closed")
        yield value.line, took_the_rest(value.line)
    elif in_array:
        yield line, Unreadable("this is not valid JSON: the file ends inside its array, so it may be cut short")


def _parsed(value: _Value) -> Records:
    text = "".join(value.parts)
    record = parse_json(text)
    yield value.line, record
    if isinstance(record, Unreadable) and _NEXT_RECORD.search(text):
        yield value.line, Notice("bad records may have taken the next ones with them, for want of a quote or a bracket")


def opening_fields(start: str) -> Iterator[tuple[str, bool]]:
    """The top-level fields in the start of a JSON object, each with whether it holds a list or an object of objects."""
    depth, name = 0, None
    for token in _NAME_OR_BRACKET.finditer(start):
        if depth == 1 and token[2]:
            name = token[1]
            yield name, False
        elif depth == 2 and token[0] == "{" and name is not None:
            yield name, True
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
