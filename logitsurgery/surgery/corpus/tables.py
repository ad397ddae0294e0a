"""CSV and TSV as people save them: any usual delimiter, and perhaps a title above the header."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

from logitsurgery.surgery.corpus.records import (
    MAX_RECORD,
    NOT_UNICODE,
    PIECE,
    TOO_LARGE,
    Bad,
    IsField,
    Records,
)
from logitsurgery.surgery.corpus.text import UNDECODABLE


def read_table(lines: Iterator[str], suffix: str, is_field: IsField) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    top = list(islice(lines, 30))
    delimiters = "\t,;|" if suffix == ".tsv" else ",;\t|"

    def header(line: str, delimiter: str) -> list[str]:
        return [
            cell.strip() for cell in next(csv.reader([line[:PIECE]], delimiter=delimiter, skipinitialspace=True), [])
        ]

    def score(choice: tuple[int, str]) -> tuple[bool, int]:
        index, delimiter = choice
        cells = header(top[index], delimiter)
        above = [sum(map(bool, header(line, delimiter))) for line in top[:index]]
        # A title is narrower than the header, or set apart from it. Rows as wide as this one are the table itself.
        titled = all(width < len(cells) for width in above) or not above[-1] or (len(cells) == 1 and index == 1)
        return titled and any(map(is_field, cells)), -index if any(cells) else -len(top)

    if not top:
        return
    # The first line that names a known column, with the delimiter that parts it most; or else the first line.
    skip = max(((index, delimiter) for index in range(len(top)) for delimiter in delimiters), key=score)[0]
    delimiter = max(delimiters, key=lambda delimiter: (score((skip, delimiter)), len(header(top[skip], delimiter))))
    names = header(top[skip], delimiter)
    known = [name.lower() for name in names if is_field(name)]
    if len(set(known)) < len(known):
        yield skip + 1, Bad(f"the header names a column twice ({', '.join(names)})")
        return
    # A TSV's quotes are often just text. Only whole quoted cells, as spreadsheets write them, count as quoting.
    literal = delimiter == "\t" and any(re.search(r'(^|\t)"([^"]|"")*"[^"\t\n]', line) for line in top)
    spaced = f"{delimiter} " in top[skip]
    rows = csv.reader(
        chain(top[skip + 1 :], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        skipinitialspace=spaced,
        strict=True,
    )
    while True:
        line = skip + rows.line_num + 2
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            yield line, Bad(TOO_LARGE if "limit" in str(error) else f"a quoted cell is not closed properly ({error})")
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            yield (
                line,
                Bad(f"this row has {len(cells)} cells for {len(names)} columns; quote cells that hold {delimiter!r}"),
            )
        elif any(UNDECODABLE in cell for cell in cells):
            yield line, Bad(NOT_UNICODE)
        elif any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != names:
            yield line, {name: cell for name, cell in zip(names, chain(cells, [""] * len(names)), strict=False) if name}
