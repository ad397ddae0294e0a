"""Files that store their records by column."""

from pathlib import Path

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.source import first_line
from logitsurgery.surgery.corpus.records import Records


def read_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise SurgeryError(f"Can't read {path} as Parquet: {first_line(error)}") from error
