"""Reads a keepset in our format or in any other tool's."""

import fileinput
import json
import os
import pickle
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from logitsurgery.errors import SurgeryError, first_line
from logitsurgery.runtime_patch.format.keepset import Keepset, whole_number
from logitsurgery.runtime_patch.format.limits import (
    MAX_SMALL_FILE,
    MAX_VOCAB,
    check_size,
    check_vocab,
    load_json,
    read_stream,
)
from logitsurgery.runtime_patch.format.tokens import Tokens

PathLike = str | os.PathLike[str]
TENSOR_SUFFIXES = (".pt", ".pth", ".npy", ".safetensors")
# Comments, the marks of a list in YAML or Markdown, and the names of types.
_AROUND_IDS = re.compile(
    r"(?m)(?:#|//).*|^[ \t]*[-*] |\b(?:tensor|array|np\.u?int\d+)(?=\()|\b(?:dtype|device)=[\w.:']+"
)
_BETWEEN_IDS = str.maketrans(dict.fromkeys(",;[](){}", " "))
_NUMBER = re.compile(r"[0-9]{1,15}(\.[0-9]*)?([eE]\+?[0-9]{1,2})?")


def read_keepset(
    path: PathLike, vocab_size: int | None = None, vocabulary: Tokens | None = None, row_order: bool = False
) -> Keepset:
    """Read a keepset in any known format, and check the ids against `vocab_size` and `vocabulary`, if given.

    With `row_order` the ids describe an existing head, so unsorted ids are refused.
    """
    keepset = _read(Path(path), vocabulary)
    ids, size = keepset.keep_ids, vocab_size or keepset.full_vocab
    if not ids:
        raise SurgeryError(f"{path} holds no token ids.")
    check_vocab(keepset.full_vocab or 0, path)
    if keepset.full_vocab not in (None, size):
        raise SurgeryError(f"{path} is for a vocabulary of {keepset.full_vocab}, and this model has {size}.")
    if vocabulary and keepset.fingerprint not in (None, vocabulary.fingerprint):
        raise SurgeryError(
            f"{path} was made for another tokenizer ({keepset.origin.get('model', 'its fingerprint differs')}), "
            "whose ids mean other tokens. Run build-keepset for this model."
        )
    for token in ids:
        if type(token) is not int or token < 0 or token >= (size or MAX_VOCAB):
            raise SurgeryError(
                f"{path} holds {token!r}, which is no token id from 0 to {size - 1 if size else 'V - 1'}."
            )
    ascending = tuple(sorted(set(ids)))
    if row_order and ids != ascending:
        raise SurgeryError(f"The ids in {path} do not ascend, so nothing says which row of the head is which token.")
    return replace(keepset, keep_ids=ascending, full_vocab=size)


def files_read(path: PathLike) -> list[Path]:
    """The file that holds the keepset, and then, for a `d2t` file, the matching `t2d` file."""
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
    if text.count(",") + text.count("\n") > 3 * MAX_VOCAB:
        raise SurgeryError(f"{path} holds more ids than the limit of {MAX_VOCAB:,} tokens allows.")
    if (written := ids_written_in(text)) is not None:
        return Keepset(tuple(written), None)
    if not text.startswith(("{", "[")):
        words = text.replace(",", " ").replace(";", " ").split(maxsplit=MAX_VOCAB)
        return Keepset(tuple(map(whole_number, words)), None)
    stored = load_json(text, path)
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


def ids_written_in(text: str) -> list[int] | None:
    """The ids in a text of nothing but whole numbers, as people type them and as Python, numpy and torch print them."""
    bare = _AROUND_IDS.sub(" ", text)
    if sum(map(bare.count, "[({")) != sum(map(bare.count, "])}")):  # The file is cut short.
        return None
    words = bare.translate(_BETWEEN_IDS).split(maxsplit=MAX_VOCAB)
    if not words or not all(_NUMBER.fullmatch(word) and float(word).is_integer() for word in words):
        return None
    return [int(float(word)) for word in words]


def _read_text(path: Path) -> str:
    """The text of a file in any Unicode encoding. A file named .gz or .bz2 is decompressed."""
    try:
        with fileinput.hook_compressed(path, "rb") as file:
            content = read_stream(file, MAX_SMALL_FILE, path)
        return content.decode(json.detect_encoding(content))
    except SurgeryError:
        raise
    except UnicodeError as error:
        raise SurgeryError(f"{path} is not UTF-8 or UTF-16 text ({error}). Save the file as UTF-8.") from error
    except Exception as error:  # Each decompressor has an error class of its own.
        raise SurgeryError(f"Can't read {path}: {first_line(error)}.") from error


def _load_tensors(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, mmap_mode="r", allow_pickle=False)  # Mapped, since a header may claim any shape.
        if path.suffix.lower() == ".safetensors":  # A drafter's weights may hold its maps, so no other tensor is read.
            with safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in set(file.keys()) & {"ids", "d2t", "t2d"}}
        check_size(_unpacked_size(path), MAX_SMALL_FILE, path)
        return torch.load(path, "cpu", weights_only=True)
    except SurgeryError:
        raise
    except pickle.UnpicklingError as error:
        raise SurgeryError(
            f"{path} is damaged, or holds pickled objects, which are never run. Save plain ids."
        ) from error
    except (
        OSError,
        ValueError,
        RuntimeError,
        EOFError,
        KeyError,
        IndexError,
        SafetensorError,
        zipfile.BadZipFile,
    ) as error:
        raise SurgeryError(f"Can't read {path}: {first_line(error)}") from error


def _unpacked_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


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
    check_vocab(max(map(len, arrays.values())), path)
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
