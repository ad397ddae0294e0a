"""What was tested, as a report states it."""

from dataclasses import dataclass
from datetime import date

from logitsurgery import __version__


@dataclass(frozen=True, kw_only=True)
class Tested:
    """None means unknown, or that it does not apply."""

    kind: str  # "pruned", "trimmed", "rescue", "full", "server" or "drafter".
    rows: int | None = None  # The number of tokens that the head can emit.
    full_vocab: int | None = None
    quantization: str | None = None
    group_size: int | None = None
    calibrated: bool | None = None
    dtype: str | None = None  # The figures were computed in this.
    revision: str | None = None  # The Hub commit of the original model.
    estimated_speedup: float | None = None  # Decoding one sequence gains this, going by the bytes that a step reads.
    version: str = __version__
    date: str


def today() -> str:
    return date.today().isoformat()
