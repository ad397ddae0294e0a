"""CSV and TSV as people save them: any usual delimiter, and perhaps a title above the header."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice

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
_EITHER_WAY = (
    "a cell of this table opens a quote that a later line closes, and the lines between look like rows, so the quotes "
    "may enclose a cell or be text; save the table as CSV or JSONL"
)
Lines = Callable[[], Iterator[str]]


def read_table(lines: Iterator[str], suffix: str, is_field: IsField, again: Lines) -> Records:
    """`again` gives the same lines once more. It is called only if the cells are parted by tabs."""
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
    quotes_are_text = delimiter == "\t" and _quotes_are_text(lambda: islice(again(), header + 1, None), len(names))
    if quotes_are_text is None:
        yield header + 1, Unreadable(_EITHER_WAY)
        return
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


def _quotes_are_text(lines: Lines, columns: int) -> bool | None:
    """Spreadsheets quote the cells of a TSV, and many other programs never do. Only the whole file tells which.

    None if it can be read either way, with different rows.
    """
    can_be_quoted, would_join_rows = True, False
    try:
        for row in csv.reader(lines(), delimiter="\t", strict=True):
            with_tabs = [cell for cell in row if "\t" in cell]
            can_be_quoted = can_be_quoted and (len(row) == columns or not with_tabs)
            would_join_rows = would_join_rows or (columns > 1 and any("\n" in cell for cell in with_tabs))
    except csv.Error:
        can_be_quoted = False
    if can_be_quoted and not would_join_rows:
        return False
    widths: Counter[int] = Counter()
    for line in filter(str.strip, lines()):
        cells = line.rstrip("\r\n").split("\t")
        if any(map(_has_escaped_quote, cells)) and can_be_quoted:
            return False
        widths[len(cells)] += 1
    if 2 * sum(count for width, count in widths.items() if width >= columns) <= widths.total():
        return False  # Most lines are no rows, so cells run over several lines.
    return None if can_be_quoted else True


def _has_escaped_quote(cell: str) -> bool:
    inside = cell[1:-1]
    return cell == f'"{inside}"' and '""' in inside and '"' not in inside.replace('""', "")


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
        below_title = all(width < len(cells) for width in widths_above) or not widths_above[-1] or len(cells) == 1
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
