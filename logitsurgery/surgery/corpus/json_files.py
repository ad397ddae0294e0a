"""JSON files: one value a line, or values that spread over any number of lines."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import ijson

from logitsurgery.errors import first_line
from logitsurgery.surgery.corpus.records import (
    MAX_DEPTH,
    MAX_RECORD,
    NOT_UNICODE,
    TOO_DEEP,
    TOO_LARGE,
    Records,
    Unreadable,
)
from logitsurgery.surgery.corpus.text import UNDECODABLE, has_undecodable

_DEPTH_CHANGE = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_LOST_BYTE = "\ufdd0"  # ijson takes only valid Unicode, so this noncharacter stands in for an undecodable byte.
_NAN_FIELD = re.compile(r'(?<!\\)": ?NaN\b')  # Python writes an empty cell of a table so, though JSON has no NaN.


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
    if text.count("{") + text.count("[") > MAX_DEPTH and _is_too_deep(value):
        return Unreadable(TOO_DEEP)
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)


def read_json_lines(lines: Iterator[str]) -> Records:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_RECORD:
            yield number, Unreadable(TOO_LARGE)
            continue
        # Files that were joined with `cat` have byte-order marks in the middle.
        text = line.lstrip("\ufeff").strip().removesuffix(",")
        if text:
            yield number, parse_json(text)


def read_json_values(chunks: Iterator[str]) -> Records:
    """The items of an array, or values one after another. No chunk may run past a line end."""
    builder = None  # It holds the record so far, and is None while the rest of an unreadable record passes.
    in_array, depth, size, first_line_number = False, 0, 0, 1
    for line, event, value in _events(chunks):
        if event == "error":
            yield line, Unreadable(value)
            return
        if depth == 0 and event == ("end_array" if in_array else "start_array"):
            in_array = not in_array
            continue
        if depth == 0:
            builder, size, first_line_number = ijson.ObjectBuilder(), 0, line
        depth += _DEPTH_CHANGE.get(event, 0)
        size += len(value) + 2 if isinstance(value, str) else 2
        if builder is None:
            continue
        problem = _problem(value, depth, size)
        if problem:
            builder = None
            yield first_line_number, Unreadable(problem)
            continue
        builder.event(event, float(value) if isinstance(value, Decimal) else value)
        if depth == 0:
            yield first_line_number, builder.value


def opening_fields(start: str) -> Iterator[tuple[str, bool]]:
    """The top-level fields in the start of a JSON object, each with whether it holds a list or an object of objects."""
    depth, name = 0, None
    for _, event, value in _events(iter([start])):
        if depth == 1 and event == "map_key":
            name = value
            yield name, False
        elif depth == 2 and event == "start_map" and name is not None:
            yield name, True
        depth += _DEPTH_CHANGE.get(event, 0)


def _problem(value: Any, depth: int, size: int) -> str | None:
    if depth > MAX_DEPTH:
        return TOO_DEEP
    if size > MAX_RECORD:
        return TOO_LARGE
    if isinstance(value, str) and _LOST_BYTE in value:
        return NOT_UNICODE
    return None


def _events(chunks: Iterator[str]) -> Iterator[tuple[int, str, Any]]:
    """ijson's events, each after its line number. An event called "error" is the last."""
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    line, since_event, is_blank = 1, 0, True
    try:
        for chunk in chunks:
            is_blank = is_blank and chunk.isspace()
            parser.send(_NAN_FIELD.sub('": null', UNDECODABLE.sub(_LOST_BYTE, chunk)).encode())
            since_event = 0 if events else since_event + len(chunk)
            yield from ((line, event, value) for event, value in events)
            events.clear()
            if since_event > MAX_RECORD:  # The parser would hold a string of any length.
                yield line, "error", TOO_LARGE
                return
            line += chunk.endswith("\n")
        if not is_blank:
            parser.close()
        yield from ((line, event, value) for event, value in events)
    except (ijson.JSONError, UnicodeDecodeError) as error:
        yield from ((line, event, value) for event, value in events)
        yield line, "error", f"this is not valid JSON ({first_line(error)[:80]}), so the file ends here"
