"""The limits on what is read whole. Each lies well above what real files hold, and docs/formats.md lists them."""

import json
from pathlib import Path
from typing import IO, Any

from logitsurgery.errors import SurgeryError

MAX_VOCAB = 1 << 22
MAX_SMALL_FILE = 128 << 20  # A keepset, a config, a tokenizer or a GGUF header. The largest known has 35 MB.
MAX_TYPED_FILE = 4 << 20  # A recipe, or a model card.
MAX_DEPTH = 64


def check_size(size: int, limit: int, name: object) -> None:
    if size > limit:
        raise SurgeryError(f"{name} is larger than the limit of {limit >> 20} MB for such a file.")


def check_vocab(size: int, name: object) -> None:
    if size > MAX_VOCAB:
        raise SurgeryError(f"{name} has a vocabulary of {size:,} tokens, and the limit is {MAX_VOCAB:,}.")


def read_stream(stream: IO[Any], limit: int, name: object) -> Any:
    """It never reads far past the limit, because a small file may unpack to any size."""
    chunks, size = [stream.read(0)], 0
    while chunk := stream.read(1 << 20):
        chunks.append(chunk)
        size += len(chunk)
        check_size(size, limit, name)
    return chunks[0].join(chunks)


def read_limited(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        return read_stream(file, limit, path)


def is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)


def load_json(content: str | bytes, name: object) -> Any:
    too_deep = f"{name} is nested deeper than the limit of {MAX_DEPTH} levels."
    # Each list or object takes some hundred bytes of memory, however short it is in the file.
    raw = content.encode(errors="replace") if isinstance(content, str) else content
    brackets = raw.count(b"[") + raw.count(b"{")
    if brackets > MAX_VOCAB:
        raise SurgeryError(f"{name} has more than the limit of {MAX_VOCAB:,} lists and objects.")
    try:
        value = json.loads(content)
    except RecursionError as error:
        raise SurgeryError(too_deep) from error
    except ValueError as error:
        raise SurgeryError(f"{name} is not valid JSON: {error}.") from error
    if is_too_deep(value):
        raise SurgeryError(too_deep)
    return value
