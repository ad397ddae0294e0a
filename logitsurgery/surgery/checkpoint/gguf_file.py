"""The GGUF container: its fields, and its tensors as byte ranges, so that a file of any size is copied or sliced.

The gguf package's reader makes two arrays of each string, which takes 1.4 GB for the header of a Gemma. So it is
not used here.
"""

import math
import mmap
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, dequantize

from logitsurgery.errors import SurgeryError, first_line
from logitsurgery.runtime_patch.format.limits import (
    MAX_SMALL_FILE,
    MAX_VOCAB,
)
from logitsurgery.surgery.checkpoint.tensors import Stored, Streamed, write_bytes_of

MAGIC = b"GGUF"
_VERSIONS = (2, 3)  # Version 3 differs only in that it may be big-endian, and then its number is misread.
_MOST_ENTRIES = 1 << 16
_NAMES = ("UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64", "INT64", "FLOAT32", "FLOAT64", "BOOL")
_STRUCT_CODES = {GGUFValueType[name]: code for name, code in zip(_NAMES, "BbHhIiQqfd?", strict=True)}


@dataclass(frozen=True)
class Field:
    kind: GGUFValueType  # An array has the kind of its items, and a list as its value.
    value: Any


class UnknownType(int):
    """A type of tensor that is newer than the gguf package."""

    @property
    def name(self) -> str:
        return f"type {int(self)}"


@dataclass(frozen=True)
class GgufTensor:
    name: str
    kind: GGMLQuantizationType | UnknownType
    shape: tuple[int, ...]  # The rows come first, as in torch. The file has the reverse order.
    content: Stored | Streamed  # [rows, bytes of a row]

    @property
    def stored(self) -> Stored:
        assert isinstance(self.content, Stored)
        return self.content

    def mapped(self) -> np.ndarray:
        return np.memmap(self.stored.path, np.uint8, "r", self.stored.offset, self.stored.shape)

    def values(self, rows: slice | list[int] = slice(None)) -> np.ndarray:
        """Some rows in float32."""
        if isinstance(self.kind, GGMLQuantizationType):
            with suppress(NotImplementedError):
                return dequantize(np.array(self.mapped()[rows]), self.kind)
        raise SurgeryError(
            f"{self.name} of {self.stored.path} is in {self.kind.name}, which the gguf package can't read."
        )


class _Cursor:
    def __init__(self, content: mmap.mmap, path: Path) -> None:
        self.content, self.at, self.path = content, len(MAGIC), path
        self.values = 0

    def expect(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise SurgeryError(f"The header of {self.path} has {count:,} {what}, and the limit is {limit:,}.")

    def numbers(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self.content, self.at)
        self.at += struct.calcsize(f"<{layout}")
        return values

    def string(self) -> str:
        (length,) = self.numbers("Q")
        self.at += length
        if self.at > len(self.content):
            raise ValueError("a string runs past its end")
        self.expect(self.at, MAX_SMALL_FILE, "bytes")
        return self.content[self.at - length : self.at].decode(errors="surrogateescape")

    def field(self) -> Field:
        kind, count = GGUFValueType(*self.numbers("I")), None
        if kind == GGUFValueType.ARRAY:
            number, count = self.numbers("IQ")
            kind = GGUFValueType(number)
            self.values += count
            self.expect(self.values, MAX_VOCAB, "items in its lists")
        if kind == GGUFValueType.STRING:
            return Field(kind, self.string() if count is None else [self.string() for _ in range(count)])
        code = _STRUCT_CODES[kind]
        return Field(kind, self.numbers(code)[0] if count is None else list(self.numbers(f"{count}{code}")))


def read_gguf(path: Path) -> tuple[dict[str, Field], list[GgufTensor]]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _parse(content, path)
    except SurgeryError:
        raise
    except OSError as error:
        raise SurgeryError(f"Can't read {path}: {error.strerror}.") from error
    except (ValueError, LookupError, ArithmeticError, TypeError, struct.error) as error:
        raise SurgeryError(
            f"{path} is no GGUF file, is cut short, or is newer than the gguf package ({first_line(error)})."
        ) from error


def _parse(content: mmap.mmap, path: Path) -> tuple[dict[str, Field], list[GgufTensor]]:
    cursor = _Cursor(content, path)
    version, tensor_count, field_count = cursor.numbers("IQQ")
    if content[: len(MAGIC)] != MAGIC or version not in _VERSIONS:
        raise ValueError("it does not start as a little-endian file of version 2 or 3 does")
    cursor.expect(tensor_count, _MOST_ENTRIES, "tensors")
    cursor.expect(field_count, _MOST_ENTRIES, "fields")
    fields = {cursor.string(): cursor.field() for _ in range(field_count)}
    entries: list[tuple[Any, ...]] = []
    for _ in range(tensor_count):
        name, (dimensions,) = cursor.string(), cursor.numbers("I")
        cursor.expect(dimensions, 8, "dimensions in a tensor")
        entries.append((name, cursor.numbers(f"{dimensions}Q")[::-1], *cursor.numbers("IQ")))
    cursor.expect(_alignment(fields), 1 << 20, "bytes of alignment")
    start, tensors = cursor.at + -cursor.at % _alignment(fields), []
    ends = dict(pairwise(sorted({*(entry[-1] for entry in entries), len(content) - start})))
    for name, shape, number, offset in entries:
        kind: GGMLQuantizationType | UnknownType
        if number in GGML_QUANT_SIZES:
            kind = GGMLQuantizationType(number)
            block, block_bytes = GGML_QUANT_SIZES[kind]
            size, rows = math.prod(shape) // block * block_bytes, shape[0] if len(shape) > 1 or block == 1 else 1
        else:  # An unknown type ends at the next tensor, less padding of under one byte for each row.
            kind, rows = UnknownType(number), shape[0] if len(shape) > 1 and shape[0] >= _alignment(fields) else 1
            size = (ends[offset] - offset) // rows * rows
        if start + offset + size > len(content):
            raise ValueError(f"the tensor {name} runs past its end")
        stored = Stored("U8", (rows, size // rows), size, path, start + offset)
        tensors.append(GgufTensor(name, kind, shape, stored))
    return fields, tensors


def _alignment(fields: Mapping[str, Field]) -> int:
    return fields["general.alignment"].value if "general.alignment" in fields else GGUF_DEFAULT_ALIGNMENT


def write_gguf(
    path: Path, fields: Mapping[str, Field], tensors: Sequence[GgufTensor], advance: Callable[[int], None]
) -> None:
    alignment, offset = _alignment(fields), 0
    header = bytearray(MAGIC + struct.pack("<IQQ", _VERSIONS[-1], len(tensors), len(fields)))
    for key, field in fields.items():
        header += _packed_string(key) + _packed_field(field)
    for tensor in tensors:
        layout = f"<I{len(tensor.shape)}QIQ"
        header += _packed_string(tensor.name)
        header += struct.pack(layout, len(tensor.shape), *tensor.shape[::-1], tensor.kind, offset)
        offset += tensor.content.nbytes + -tensor.content.nbytes % alignment
    with path.open("wb") as out:
        out.write(header + bytes(-len(header) % alignment))
        for tensor in tensors:
            write_bytes_of(tensor.content, out, advance)
            out.write(bytes(-tensor.content.nbytes % alignment))


def _packed_string(text: str) -> bytes:
    encoded = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(encoded)) + encoded


def _packed_field(field: Field) -> bytes:
    if isinstance(field.value, list):
        start, values = struct.pack("<IIQ", GGUFValueType.ARRAY, field.kind, len(field.value)), field.value
    else:
        start, values = struct.pack("<I", field.kind), [field.value]
    if field.kind == GGUFValueType.STRING:
        return start + b"".join(map(_packed_string, values))
    return start + struct.pack(f"<{len(values)}{_STRUCT_CODES[field.kind]}", *values)
