"""Parquet and Arrow files, which store their records by column."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError, first_line
from logitsurgery.surgery.corpus.records import MAX_RECORD, TOO_LARGE, Records, Unreadable, within_limit

SUFFIXES = (".parquet", ".arrow", ".feather")
_ROW_BYTES = 4 * MAX_RECORD  # A character takes at most four bytes, so a larger row is surely over the limit.
_BATCH_BYTES = 1 << 28
_BATCH_ROWS = 256


def read_columnar(path: Path) -> Records:
    import pyarrow

    is_parquet = path.suffix.lower() == ".parquet"
    try:
        yield from enumerate(_parquet_rows(path) if is_parquet else _arrow_rows(path), 1)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise SurgeryError(
            f"Can't read {path} as {'Parquet' if is_parquet else 'Arrow'}: {first_line(error)}"
        ) from error


def _parquet_rows(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with path.open("rb") as file:
        table = pyarrow.parquet.ParquetFile(file)
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            if group.total_byte_size > _ROW_BYTES * group.num_rows:  # Unpacking even one such row could fill memory.
                yield from [Unreadable(TOO_LARGE)] * group.num_rows
                continue
            # Parquet stores a repeated value once, so each row may be as large as its whole group.
            rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(1, group.total_byte_size)))
            for batch in table.iter_batches(batch_size=rows, row_groups=[index]):
                yield from _rows(batch)


def _arrow_rows(path: Path) -> Iterator[Any]:
    """`datasets` writes Arrow's stream format, and most other tools its file format."""
    import pyarrow

    with pyarrow.memory_map(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        for batch in batches:
            yield from _rows(batch)


def _rows(batch: Any) -> Iterator[Any]:
    """Halve a batch until it is small enough to turn into Python objects."""
    if len(batch) > 1 and (len(batch) > _BATCH_ROWS or batch.nbytes > MAX_RECORD):
        yield from _rows(batch.slice(0, len(batch) // 2))
        yield from _rows(batch.slice(len(batch) // 2))
    elif batch.nbytes > _ROW_BYTES:
        yield Unreadable(TOO_LARGE)
    else:
        yield from map(within_limit, batch.to_pylist())
