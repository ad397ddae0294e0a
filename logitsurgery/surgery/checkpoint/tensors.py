"""Safetensors files as byte ranges, so that tensors of any size are copied or sliced in bounded memory.

The safetensors library validates each file. It has no streaming writer, and reads through a memory map.
"""

import errno
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from logitsurgery.errors import SurgeryError

CHUNK_BYTES = 32 << 20
_PAGE_RUN = 1 << 16
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
DENSE = ("F16", "BF16", "F32", "F64")


@dataclass(frozen=True)
class Stored:
    """Where a tensor's bytes lie."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    path: Path = Path()
    offset: int = 0

    @property
    def row_bytes(self) -> int:
        return self.nbytes // self.shape[0]

    def read(self) -> Tensor:
        return self._read(0, self.nbytes, self.shape)

    def rows(self, rows: Sequence[int]) -> Tensor:
        """The given rows, in their order, reading at most a chunk at a time."""
        step = max(1, CHUNK_BYTES // self.row_bytes)
        index = torch.tensor(rows, dtype=torch.int64)
        if (index.diff() < 0).any():
            ascending, order = index.unique(return_inverse=True)
            return self.rows(ascending.tolist())[order]
        out = torch.empty((len(rows), self.row_bytes), dtype=torch.uint8)
        done = 0
        for wanted in index.split((index // step).unique_consecutive(return_counts=True)[1].tolist()):
            first, count = int(wanted[0]), int(wanted[-1] - wanted[0]) + 1
            block = self._bytes(first * self.row_bytes, count * self.row_bytes).view(count, -1)
            torch.index_select(block, 0, wanted - first, out=out[done : done + len(wanted)])
            done += len(wanted)
        return out.view(DTYPES[self.dtype]).view(len(rows), *self.shape[1:])

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            for start in range(0, self.nbytes, CHUNK_BYTES):
                yield os.pread(file.fileno(), min(CHUNK_BYTES, self.nbytes - start), self.offset + start)

    def _read(self, start: int, size: int, shape: tuple[int, ...]) -> Tensor:
        return self._bytes(start, size).view(DTYPES[self.dtype]).view(shape)

    def _bytes(self, start: int, size: int) -> Tensor:
        out = torch.empty(size, dtype=torch.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            if file.readinto(out.numpy().data) != size:
                raise SurgeryError(f"{self.path} shrank while it was being read.")
        return out


@dataclass(frozen=True)
class Streamed:
    """A new tensor that is made a block of rows at a time, as it is written."""

    dtype: str
    shape: tuple[int, ...]
    blocks: Callable[[], Iterable[Tensor]]

    @classmethod
    def of(cls, tensor: Tensor) -> "Streamed":
        return cls(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), lambda: [tensor])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def chunks(self) -> Iterator[memoryview]:
        return (block.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data for block in self.blocks())


def batches(rows: Sequence[int], row_bytes: int) -> Iterator[Sequence[int]]:
    """`rows` in runs of about one chunk. Every run but the last is a multiple of 64 long, as packing needs."""
    step = max(1, CHUNK_BYTES // row_bytes // 64) * 64
    return (rows[start : start + step] for start in range(0, len(rows), step))


def row_blocks(tensor: Stored, rows: Sequence[int]) -> Iterable[Tensor]:
    return map(tensor.rows, batches(rows, tensor.row_bytes))


def read_header(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "numpy"):
            pass
    except (SafetensorError, OSError) as error:
        raise SurgeryError(f"{path} is truncated or no safetensors file ({error}). Download it again.") from error
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, end = entry["data_offsets"]
        tensors[name] = Stored(entry["dtype"], tuple(entry["shape"]), end - start, path, 8 + size + start)
    return tensors


def read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "numpy") as file:
        return dict(file.metadata() or {})


def write_tensors(
    path: Path,
    tensors: dict[str, Stored | Streamed],
    metadata: dict[str, str],
    advance: Callable[[int], None] = lambda _: None,
) -> None:
    # Widest elements first, as the library writes them, so that every tensor stays aligned.
    ordered = sorted(tensors.items(), key=lambda item: -(item[1].nbytes // max(1, math.prod(item[1].shape))))
    header: dict[str, object] = {"__metadata__": metadata}
    end, shifts = 0, Counter[int]()
    for name, tensor in ordered:
        if isinstance(tensor, Stored) and (tensor.offset - end) % 8 == 0:
            shifts[tensor.offset - end] += tensor.nbytes
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    for shift, size in shifts.most_common(1):
        if size > CHUNK_BYTES:  # The kernel copies faster when bytes keep their place within a page.
            encoded += b" " * ((shift - 8 - len(encoded)) % _PAGE_RUN)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as out:
        out.write(len(encoded).to_bytes(8, "little") + encoded)
        for _, tensor in ordered:
            write_bytes_of(tensor, out, advance)
    read_header(path)


def write_bytes_of(tensor: Stored | Streamed, out: BinaryIO, advance: Callable[[int], None]) -> None:
    if isinstance(tensor, Stored):
        _copy_range(tensor.path, tensor.offset, tensor.nbytes, out, advance)
        return
    for chunk in tensor.chunks():
        advance(out.write(chunk))


def copy_file(original: Path, target: Path, advance: Callable[[int], None]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as out:
        _copy_range(original, 0, original.stat().st_size, out, advance)


def _copy_range(original: Path, offset: int, size: int, out: BinaryIO, advance: Callable[[int], None]) -> None:
    """Copy a byte range, inside the OS kernel if possible. On Btrfs, XFS and the like, whole files become reflinks."""
    out.flush()
    in_kernel = getattr(os, "copy_file_range", None)
    with original.open("rb") as file:
        while size:
            done = 0
            if in_kernel:
                try:
                    done = in_kernel(file.fileno(), out.fileno(), min(size, 1 << 30), offset)
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                        raise
            if not done:
                in_kernel = None
                done = out.write(os.pread(file.fileno(), min(size, CHUNK_BYTES), offset))
            if not done:
                raise SurgeryError(f"{original} shrank while it was being copied.")
            offset, size = offset + done, size - done
            advance(done)
