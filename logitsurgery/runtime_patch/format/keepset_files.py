"""Reads a keepset in our format or in any other tool's."""

import json
import os
import pickle
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from logitsurgery.errors import SurgeryError, first_line
from logitsurgery.runtime_patch.format.keepset import Keepset, whole_number
from logitsurgery.runtime_patch.format.tokens import Tokens

PathLike = str | os.PathLike[str]
TENSOR_SUFFIXES = (".pt", ".pth", ".npy", ".safetensors")


def read_keepset(
    path: PathLike, vocab_size: int | None = None, vocabulary: Tokens | None = None, row_order: bool = False
) -> Keepset:
    """Read a keepset in any known format, and check it against the model if one is given.

    With `row_order` the ids describe an existing head, so they are not sorted for the caller.
    """
    keepset = _read(Path(path), vocabulary)
    ids, size = keepset.keep_ids, vocab_size or keepset.full_vocab
    if not ids:
        raise SurgeryError(f"{path} holds no token ids.")
    if keepset.full_vocab not in (None, size):
        raise SurgeryError(f"{path} is for a vocabulary of {keepset.full_vocab}, and this model has {size}.")
    if vocabulary and keepset.fingerprint not in (None, vocabulary.fingerprint):
        raise SurgeryError(
            f"{path} was made for another tokenizer ({keepset.origin.get('model', 'its fingerprint differs')}), "
            "whose ids mean other tokens. Run build-keepset for this model."
        )
    for token in ids:
        if type(token) is not int or token < 0 or (size is not None and token >= size):
            raise SurgeryError(
                f"{path} holds {token!r}, which is no token id from 0 to {size - 1 if size else 'V - 1'}."
            )
    ascending = tuple(sorted(set(ids)))
    if row_order and ids != ascending:
        raise SurgeryError(f"The ids in {path} do not ascend, so nothing says which row of the head is which token.")
    return replace(keepset, keep_ids=ascending, full_vocab=size)


def files_read(path: PathLike) -> list[Path]:
    """The file that holds the keepset, and after it the `t2d` file that belongs to a `d2t` file."""
    file = Path(path)
    if file.is_dir():
        file = next((file / name for name in ("keepset.json", "d2t.npy", "d2t.pt") if (file / name).exists()), file)
    if "d2t" not in file.name:
        return [file]
    mask = file.with_name(file.name.replace("d2t", "t2d"))
    return [file, mask] if mask.exists() else [file]


def _read(path: Path, vocabulary: Tokens | None) -> Keepset:
    path = files_read(path)[0]
    if not path.is_file():
        raise SurgeryError(f"There is no keepset at {path}.")
    if path.suffix.lower() in TENSOR_SUFFIXES:
        return _from_tensors(path)
    text = _read_text(path).strip()
    if not text.startswith(("{", "[")):
        words = text.replace(",", " ").replace(";", " ").split()
        return Keepset(tuple(map(whole_number, words)), None)
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SurgeryError(f"{path} is not valid JSON: {error}.") from error
    if isinstance(stored, dict):
        return Keepset.from_json(stored, str(path))
    # rtp-llm stores its ids in groups.
    ids = [token for entry in stored for token in (entry if isinstance(entry, list) else [entry])]
    if ids and all(isinstance(token, str) for token in ids):
        if vocabulary is None:
            raise SurgeryError(f"{path} lists tokens as text, which needs the model's tokenizer. Pass --model.")
        by_piece = vocabulary.tokenizer.get_vocab()
        ids = [by_piece.get(piece, f"{piece} (no token)") for piece in ids]
    return Keepset(tuple(map(whole_number, ids)), None)


def _read_text(path: Path) -> str:
    """Compressed or not, and in any Unicode encoding."""
    try:
        content = path.read_bytes() if find_spec("xopen") is None else _decompressed(path)  # A server may lack xopen.
        return content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise SurgeryError(f"{path} is not UTF-8 or UTF-16 text ({error}). Save the file as UTF-8.") from error
    except Exception as error:  # Each decompressor has an error class of its own.
        raise SurgeryError(f"Can't read {path}: {first_line(error)}.") from error


def _decompressed(path: Path) -> bytes:
    from xopen import xopen

    with xopen(path, "rb", threads=0) as file:
        return file.read()


def _load_tensors(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, allow_pickle=False)
        return load_file(path) if path.suffix.lower() == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise SurgeryError(
            f"{path} is damaged, or holds pickled objects, which are never run. Save plain ids."
        ) from error
    except (OSError, ValueError, RuntimeError, EOFError, KeyError, IndexError, SafetensorError) as error:
        raise SurgeryError(f"Can't read {path}: {first_line(error)}") from error


def _from_tensors(path: Path) -> Keepset:
    """A token map holds ids, `d2t` holds offsets (id minus row), and `t2d` is a mask over the vocabulary."""
    stored = _load_tensors(path)
    if not isinstance(stored, dict):
        name = next((name for name in ("d2t", "t2d") if name in path.stem.lower()), "ids")
        stored = {name: stored}
        for mask in files_read(path)[1:]:
            stored["t2d"] = _load_tensors(mask)
    try:
        arrays = {name: np.asarray(stored[name]) for name in ("ids", "d2t", "t2d") if name in stored}
    except (ValueError, TypeError) as error:
        raise SurgeryError(f"{path} holds no flat list of token ids.") from error
    if not arrays or any(array.ndim != 1 or array.dtype.kind not in "biu" for array in arrays.values()):
        raise SurgeryError(f"{path} holds neither a flat list of token ids, nor d2t or t2d.")
    found, size = [], None
    for name, array in arrays.items():
        if name == "t2d" or array.dtype.kind == "b":
            found.append(np.flatnonzero(array).tolist())
            size = len(array)
        else:
            found.append((array + np.arange(len(array)) if name == "d2t" else array).tolist())
    if sorted(found[0]) != sorted(found[-1]):
        raise SurgeryError(f"The d2t and t2d of {path} disagree. d2t must hold offsets (id minus row), not ids.")
    if "ids" in arrays and len(set(found[0])) < len(found[0]):
        raise SurgeryError(f"{path} repeats ids. If it holds EAGLE-3 offsets, put d2t in its name.")
    return Keepset(tuple(found[0]), size)
