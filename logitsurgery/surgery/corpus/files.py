"""Chooses the reader for a file. Every reader streams, and yields each record or an `Unreadable` in its place."""

import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from logitsurgery.surgery.corpus import columnar
from logitsurgery.surgery.corpus.bookkeeping import without_bookkeeping
from logitsurgery.surgery.corpus.json_files import parse_json, read_json_lines, read_json_values
from logitsurgery.surgery.corpus.messages import is_conversation
from logitsurgery.surgery.corpus.plain import read_plain
from logitsurgery.surgery.corpus.records import (
    MAX_RECORD,
    TOO_LARGE,
    IsField,
    Notice,
    Records,
    Unreadable,
    size_of,
    took_the_rest,
)
from logitsurgery.surgery.corpus.streams import EVENT_STREAM, event_data, with_streams_joined
from logitsurgery.surgery.corpus.tables import read_table
from logitsurgery.surgery.corpus.text import COMPRESSED, open_text

_WRAPPERS = ("data", "records", "rows", "items", "examples", "results", "train")
_KEY = re.compile(r'"(\w+)"\s*:')


def read_records(path: Path, encoding: str | None, is_field: IsField, in_folder: bool = False) -> Records:
    """`is_field` tells records from other JSON, and a table's header from a title above the table."""
    suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() not in COMPRESSED]
    suffix = suffixes[-1] if suffixes else ""
    if path.suffix.lower() in columnar.SUFFIXES:
        yield from columnar.read_columnar(path)
        return
    with open_text(path, encoding) as stream:
        start = stream.read(1 << 16)
        start += stream.readline(MAX_RECORD + 1)
        if suffix in (".csv", ".tsv"):
            yield from read_table(_lines(start, stream), suffix, is_field, partial(_lines_again, path, encoding))
            return
        if in_folder and suffix == ".json":
            start += stream.read(MAX_RECORD)
            start += stream.readline(MAX_RECORD + 1)
            if _is_settings(start, is_field):
                yield 1, Notice("JSON files hold no known field, and were counted as plain text")
                yield from read_plain(start, stream)
                return
        if EVENT_STREAM.match(start) and isinstance(parse_json(next(event_data(start.split("\n")), (0, ""))[1]), dict):
            events = ((line, parse_json(data)) for line, data in event_data(_lines(start, stream)))
            yield from with_streams_joined(events, is_streamed=True)
            return
        values = _json_values(start, stream, suffix, is_field)
        if values is None:
            yield from read_plain(start, stream)
            return
        records = ((line, record) for line, value in values for record in _unwrapped(value, is_field))
        yield from without_bookkeeping(with_streams_joined(records))


def _lines_again(path: Path, encoding: str | None) -> Iterator[str]:
    """The file's lines, from its start. A pipe can't be read twice, and gives no lines."""
    if path.is_file():
        with open_text(path, encoding) as stream:
            yield from _lines("", stream)


def _is_settings(start: str, is_field: IsField) -> bool:
    """Whether a JSON file holds a project's settings, as package.json does, and so is text like the project's code."""
    opening = start.lstrip()
    if opening.startswith("["):
        return False
    first_line, _, rest = opening.partition("\n")
    if rest.strip() and isinstance(parse_json(first_line), dict):
        return False  # The file has a record on each line.
    if isinstance(value := parse_json(opening), dict):
        return not _holds_records(value, is_field)
    # Settings may have comments, or be larger than any record. A data file that can't be parsed must not pass as text.
    return not any(is_field(key) or key.lower() in _WRAPPERS for key in set(_KEY.findall(opening)))


def _holds_records(value: dict[str, Any], is_field: IsField) -> bool:
    return any(map(is_field, value)) or _unwrapped(value, is_field) != [value]


def _json_values(start: str, stream: TextIO, suffix: str, is_field: IsField) -> Records | None:
    """The reader that suits how the file starts, or None for plain text. People mix up .json and .jsonl."""
    line = start.lstrip().partition("\n")[0].strip()
    first = parse_json(line) if line.startswith(("{", "[")) else None
    if suffix in (".jsonl", ".ndjson"):
        is_spread = line in ("[", "{") or (line.startswith("[{") and not is_conversation(first))
        return read_json_values(start, stream) if is_spread else read_json_lines(_lines(start, stream))
    if isinstance(first, dict) and (suffix in ("", ".json") or _holds_records(first, is_field)):
        return read_json_lines(_lines(start, stream))
    if suffix == ".json" or (not suffix and re.match(r'\s*(\[\s*)?\{\s*"', start)):
        return _turns_joined(read_json_values(start, stream))
    return None


def _turns_joined(values: Records) -> Records:
    """An array of chat turns is one record, not a record for each turn."""
    first = next(values, None)
    if first is None:
        return
    first_line, first_value = first
    if not is_conversation([first_value]) or first_value.get("type") == "message":
        yield from chain([first], values)
        return
    turns, size = [first_value], 0
    for line, turn in values:
        size += size_of(turn) + 20  # A turn's keys and punctuation take at least 20 characters.
        if size > MAX_RECORD:
            yield first_line, Unreadable(TOO_LARGE)
            yield first_line, took_the_rest(first_line)
            return
        if isinstance(turn, Unreadable):
            yield line, turn
            yield line, took_the_rest(first_line)
            return
        turns.append(turn)
    yield first_line, turns


def _unwrapped(value: Any, is_field: IsField) -> list[Any]:
    """The records in `{"data": [records]}`, unless the outer object is a record itself."""
    if not isinstance(value, dict):
        return [value]
    rows = _rows_of_data_frame(value)
    if rows:
        return rows
    if any(map(is_field, value)):
        return [value]
    lists = [inner for key, inner in value.items() if key.lower() in _WRAPPERS and isinstance(inner, list)]
    if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict):
        return lists if is_conversation(lists[0]) else lists[0]
    return [value]


def _rows_of_data_frame(table: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of a table from pandas' `to_json`, with `orient` "columns" (the default), "index" or "split"."""
    columns, data = table.get("columns"), table.get("data")
    if isinstance(columns, list) and isinstance(data, list) and all(isinstance(row, list) for row in data):
        return [dict(zip(map(str, columns), row, strict=False)) for row in data]
    if not table or not all(isinstance(inner, dict) and inner for inner in table.values()):
        return None
    if all(map(str.isdecimal, table)):
        return list(table.values())
    index = next(iter(table.values())).keys()
    if all(map(str.isdecimal, index)) and all(column.keys() == index for column in table.values()):
        return [{name: column[row] for name, column in table.items()} for row in index]
    return None


def _lines(start: str, stream: TextIO) -> Iterator[str]:
    """The file's lines. `start` is what has already been read of `stream`.

    A line longer than `MAX_RECORD` is cut to one character more than that, and its rest is never held in memory.
    """
    is_rest = False
    for part in (io.StringIO(start), stream):
        while chunk := part.readline(MAX_RECORD + 1):
            if not is_rest:
                yield chunk
            is_rest = not chunk.endswith("\n")
