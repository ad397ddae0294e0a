"""CSV and TSV as people save them: any usual delimiter, and perhaps a title above the header."""

import csv
import re
from collections.abc import Iterator
from itertools import chain

from logitsurgery.surgery.corpus.records import (
    MAX_RECORD,
    NOT_UNICODE,
    PIECE,
    TOO_LARGE,
    IsField,
    Notice,
    Records,
    Unreadable,
)
from logitsurgery.surgery.corpus.text import has_undecodable

_SEARCHED_LINES = 30  # The header is one of these first lines.
_TEXT_AFTER_QUOTES = re.compile(r'(^|\t)"([^"]|"")*"[^"\t\n]')


def read_table(lines: Iterator[str], suffix: str, is_field: IsField) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    top = _first_lines(lines)
    if not top:
        return
    header, delimiter = _find_header(top, "\t,;|" if suffix == ".tsv" else ",;\t|", is_field)
    names = _cells(top[header], delimiter)
    known = [name.lower() for name in names if is_field(name)]
    if len(set(known)) < len(known):
        yield header + 1, Unreadable(f"the header names a column twice ({', '.join(names)})")
        return
    # A TSV's quotes are often just text. Only whole quoted cells, as spreadsheets write them, count as quoting.
    quotes_are_text = delimiter == "\t" and any(_TEXT_AFTER_QUOTES.search(line[: 1 << 20]) for line in top)
    rows = csv.reader(
        chain(top[header + 1 :], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{delimiter} " in top[header],
        strict=True,
    )
    while True:
        line = header + rows.line_num + 2
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            reason = TOO_LARGE if "limit" in str(error) else f"a quoted cell is not closed properly ({error})"
            yield line, Unreadable(reason)
            if (last := header + rows.line_num + 1) > line:
                yield line, Notice(f"bad record runs from line {line:,} to line {last:,}, and none of those was read")
            continue
        stripped = [cell.strip() for cell in cells]
        if any(stripped) and stripped != names:  # Joined files repeat their header.
            yield line, _record(cells, names, delimiter)


def _first_lines(lines: Iterator[str]) -> list[str]:
    top: list[str] = []
    for line in lines:
        top.append(line)
        if len(top) == _SEARCHED_LINES or sum(map(len, top)) > MAX_RECORD:
            break
    return top


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line[:PIECE]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _find_header(top: list[str], delimiters: str, is_field: IsField) -> tuple[int, str]:
    """The first line that names a known column, or else the first with text; and the delimiter that parts it most."""

    def score(index: int, delimiter: str) -> tuple[bool, int]:
        cells = _cells(top[index], delimiter)
        widths_above = [sum(map(bool, _cells(line, delimiter))) for line in top[:index]]
        # A title is narrower than the header, or set apart from it. Rows as wide as this one are the table itself.
        below_title = (
            all(width < len(cells) for width in widths_above) or not widths_above[-1] or (len(cells) == index == 1)
        )
        return below_title and any(map(is_field, cells)), -index if any(cells) else -len(top)

    header = max(range(len(top)), key=lambda index: max(score(index, delimiter) for delimiter in delimiters))
    return header, max(delimiters, key=lambda one: (score(header, one), len(_cells(top[header], one))))


def _record(cells: list[str], names: list[str], delimiter: str) -> dict[str, str] | Unreadable:
    if sum(map(len, cells)) + len(cells) > MAX_RECORD + 1:
        return Unreadable(TOO_LARGE)
    if any(cell.strip() for cell in cells[len(names) :]):
        return Unreadable(
            f"this row has {len(cells)} cells for {len(names)} columns; quote cells that hold {delimiter!r}"
        )
    if any(map(has_undecodable, cells)):
        return Unreadable(NOT_UNICODE)
    padded = chain(cells, [""] * len(names))
    return {name: cell for name, cell in zip(names, padded, strict=False) if name}
