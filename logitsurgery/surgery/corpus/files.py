"""File formats -> records. Each reader streams, and yields a line number with a record or with what is wrong there."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.source import first_line
from logitsurgery.surgery.corpus.messages import is_conversation
from logitsurgery.surgery.corpus.records import (
    MAX_DEPTH,
    MAX_RECORD,
    NOT_UNICODE,
    PIECE,
    TOO_DEEP,
    TOO_LARGE,
    Bad,
    IsField,
    Records,
)
from logitsurgery.surgery.corpus.tables import read_table
from logitsurgery.surgery.corpus.text import UNDECODABLE, looks_binary, open_text

# Where to cut plain text, best first. A cut after a lone newline changes no token.
_CUTS = [re.compile(rf"(?s).{{{PIECE // 4},{PIECE}}}{end}") for end in (r"\S\n(?=\S)", r"\n(?=\S)", r"\S(?=\s)")]
_WRAPPERS = ("data", "records", "rows", "items", "examples", "results", "train")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def read_records(path: Path, encoding: str | None, is_field: IsField, in_folder: bool = False) -> Records:
    """`is_field` tells records from other JSON, and a table's header from a title above it."""
    suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() not in (".gz", ".zst", ".zstd")]
    suffix = suffixes[-1] if suffixes else ""
    if suffix == ".parquet":
        yield from _parquet(path)
        return
    with open_text(path, encoding) as stream:
        start = stream.read(1 << 16)
        start += stream.readline(MAX_RECORD + 1)
        if looks_binary(start):
            raise SurgeryError(f"{path} is a binary file. A corpus is text, JSON, JSONL, CSV, TSV or Parquet.")
        if suffix in (".csv", ".tsv"):
            yield from read_table(_lines(start, stream), suffix, is_field)
        elif (values := _json_reader(start, stream, suffix, is_field, in_folder)) is None:
            yield from _plain(start, stream)
        else:
            yield from ((line, record) for line, value in values for record in _unwrapped(value, is_field))


def _json_reader(start: str, stream: TextIO, suffix: str, is_field: IsField, in_folder: bool) -> Records | None:
    """The reader that suits how the file starts, or None for plain text. People mix up .json and .jsonl."""
    line = start.lstrip().partition("\n")[0].strip()
    first, whole = (_parse(text) if line.startswith(("{", "[")) else None for text in (line, start))

    def holds_records(value: Any) -> bool:
        return any(map(is_field, value)) or _unwrapped(value, is_field) != [value]

    if suffix in (".jsonl", ".ndjson"):
        spread = line in ("[", "{") or (line.startswith("[{") and not is_conversation(first))
        return _json_values(start, stream) if spread else _json_lines(_lines(start, stream))
    if suffix == ".json" and in_folder and isinstance(whole, dict) and not holds_records(whole):
        return None  # a project's own settings, such as package.json
    if isinstance(first, dict) and (suffix in ("", ".json") or holds_records(first)):
        return _json_lines(_lines(start, stream))
    if suffix == ".json" or (not suffix and re.match(r'\s*(\[\s*)?\{\s*"', start)):
        return _as_conversation(_json_values(start, stream))
    return None


def _as_conversation(values: Records) -> Records:
    """An array of chat turns is one record, not a record a turn."""
    first = next(values, None)
    if first and is_conversation([first[1]]) and first[1].get("type") != "message":
        rest = list(values)
        bad = [entry for entry in rest if isinstance(entry[1], Bad)]
        yield bad[0] if bad else (first[0], [first[1], *(turn for _, turn in rest)])
    elif first:
        yield from chain([first], values)


def _lines(start: str, stream: TextIO) -> Iterator[str]:
    """A line past the limit comes cut short, but still past it, and its rest is never held in memory."""
    first = [f"{line}\n" for line in start.split("\n")]
    first[-1] = first[-1][:-1]
    for line in chain(filter(None, first), iter(lambda: stream.readline(MAX_RECORD + 1), "")):
        yield line
        while len(line) > MAX_RECORD and not line.endswith("\n"):
            line = stream.readline(MAX_RECORD + 1)


def _parse(text: str) -> Any:
    if len(text) > MAX_RECORD:
        return Bad(TOO_LARGE)
    try:
        return _checked(json.loads(text, strict=False), text)
    except RecursionError:
        return Bad(TOO_DEEP)
    except ValueError as error:
        return Bad(f"this is not valid JSON ({getattr(error, 'msg', error)})")


def _checked(value: Any, text: str) -> Any:
    if UNDECODABLE in text:
        return Bad(NOT_UNICODE)
    if text.count("{") + text.count("[") <= MAX_DEPTH:
        return value
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if isinstance(item, dict | list)] if isinstance(value, dict | list) else []
    return Bad(TOO_DEEP) if level else value


def _unwrapped(value: Any, is_field: IsField) -> list[Any]:
    """`{"data": [records]}` -> the records, unless the outer object is a record itself."""
    if isinstance(value, dict) and not any(map(is_field, value)):
        lists = [inner for key, inner in value.items() if key.lower() in _WRAPPERS and isinstance(inner, list)]
        if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict):
            return lists if is_conversation(lists[0]) else lists[0]
    return [value]


def _json_lines(lines: Iterator[str]) -> Records:
    for number, line in enumerate(lines, 1):
        # Files joined with `cat` have byte-order marks in the middle.
        if text := line if len(line) > MAX_RECORD else line.lstrip("\ufeff").strip().removesuffix(","):
            yield number, _parse(text)


def _json_values(text: str, stream: TextIO) -> Records:
    """The items of one array, or values one after another, over any number of lines. An error ends the file."""
    decoder, line, at = json.JSONDecoder(strict=False), 1, 0
    in_array = text.lstrip().startswith("[")
    if in_array:
        at = text.index("[") + 1
    counted = 0  # newlines before this offset are in `line`
    while True:
        at = _BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if text[at : at + 1] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
            problem = None if end < len(text) or isinstance(value, dict | list | str) else "Unterminated number"
        except RecursionError:
            yield line, Bad(TOO_DEEP)
            return
        except ValueError as error:
            problem, end = getattr(error, "msg", str(error)), getattr(error, "pos", at)
        if problem is None:
            yield line, Bad(TOO_LARGE) if end - at > MAX_RECORD else _checked(value, text[at:end])
            at = end
            continue
        unfinished = problem.startswith("Unterminated") or end > len(text) - 16
        if unfinished and len(text) - at > MAX_RECORD:
            yield line, Bad(TOO_LARGE)
            return
        if unfinished and (more := stream.read(max(1 << 16, len(text) - at))):
            text, at, counted = text[at:] + more, 0, 0
            continue
        if at < len(text) or in_array:
            yield line + text.count("\n", at, end), Bad(f"this is not valid JSON ({problem}), so the file ends here")
        return


def _plain(text: str, stream: TextIO) -> Records:
    line, at = 1, 0
    while at < len(text):
        if len(text) - at < 2 * PIECE:
            text, at = text[at:] + stream.read(1 << 20), 0
        end = len(text)
        if end - at > PIECE + 2:
            end = next((match.end() for cut in _CUTS if (match := cut.match(text, at))), at + PIECE)
        piece, at = text[at:end], end
        if UNDECODABLE in piece:
            yield line + piece.count("\n", 0, piece.index(UNDECODABLE)), Bad(NOT_UNICODE)
        else:
            yield line, piece
        line += piece.count("\n")


def _parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise SurgeryError(f"Can't read {path} as Parquet: {first_line(error)}") from error
