"""Keepsets in the ecosystem's formats: reading any of them, and `export`."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.source import first_line, open_source
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary
from logitsurgery.surgery.corpus.text import read_text
from logitsurgery.surgery.io.storage import (
    PathLike,
    check_output,
    read_json,
    staged_file,
    write_json,
)
from logitsurgery.surgery.keepset.keepset import Keepset, whole_number

FORMATS = ("sglang", "fr-spec", "eagle3", "speculators", "rtp-llm", "pck04")
TENSOR_SUFFIXES = (".pt", ".pth", ".npy", ".safetensors")


def read_keepset(
    path: PathLike, vocab_size: int | None = None, vocabulary: Vocabulary | None = None, row_order: bool = False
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


def _read(path: Path, vocabulary: Vocabulary | None) -> Keepset:
    if path.is_dir():
        path = next((path / name for name in ("keepset.json", "d2t.npy", "d2t.pt") if (path / name).exists()), path)
    if not path.is_file():
        raise SurgeryError(f"There is no keepset at {path}.")
    if path.suffix.lower() in TENSOR_SUFFIXES:
        return _from_tensors(path)
    text = read_text(path).strip()
    if not text.startswith(("{", "[")):
        words = text.replace(",", " ").replace(";", " ").split()
        return Keepset(tuple(map(whole_number, words)), None)
    stored = read_json(path)
    if isinstance(stored, dict):
        return Keepset.from_json(stored, str(path))
    ids = [token for entry in stored for token in (entry if isinstance(entry, list) else [entry])]  # rtp-llm's groups
    if ids and all(isinstance(token, str) for token in ids):
        if vocabulary is None:
            raise SurgeryError(f"{path} lists tokens as text, which needs the model's tokenizer. Pass --model.")
        by_piece = vocabulary.tokenizer.get_vocab()
        ids = [by_piece.get(piece, f"{piece} (no token)") for piece in ids]
    return Keepset(tuple(map(whole_number, ids)), None)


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
        mask = path.with_name(path.name.replace("d2t", "t2d"))
        if mask != path and mask.exists():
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


@dataclass(frozen=True)
class ExportResult:
    format: str
    kept: int
    full_vocab: int | None
    files: list[str]


def export(
    keepset: PathLike, *, format: str, output: PathLike, model: PathLike | None = None, trust_remote_code: bool = False
) -> ExportResult:
    """Write a keepset in another tool's format. `model` gives the vocabulary where the keepset does not."""
    if format not in FORMATS:
        raise SurgeryError(f"--format {format} is unknown. Use one of {', '.join(FORMATS)}.")
    target = Path(output)
    check_output(target, [keepset], model)
    vocabulary = load_vocabulary(open_source(model, trust_remote_code)) if model is not None else None
    kept = read_keepset(keepset, vocabulary.size if vocabulary else None, vocabulary)
    ids, files = list(kept.keep_ids), [target]
    if format in ("sglang", "fr-spec", "pck04") and target.is_dir():
        raise SurgeryError(f"The output {target} is a folder. Name a file.")
    if format in ("sglang", "fr-spec"):
        with staged_file(target) as partial, partial.open("wb") as file:
            torch.save(ids, file)
    elif format == "rtp-llm":
        files = [target / "output_tokens.json" if target.is_dir() else target]
        write_json(files[0], ids, indent=None)
    elif kept.full_vocab is None:
        raise SurgeryError(f"{keepset} does not give the vocabulary's size, which {format} needs. Pass --model.")
    elif format == "pck04":
        write_json(target, {"keep_ids": ids, "full_vocab": kept.full_vocab}, indent=None)
    else:
        files = _write_draft_maps(ids, kept.full_vocab, target)
    return ExportResult(format, len(ids), kept.full_vocab, list(map(str, files)))


def _write_draft_maps(ids: list[int], vocab: int, target: Path) -> list[Path]:
    """One file of both maps, or a folder with `d2t.npy` and `t2d.npy`, as speculators reads them."""
    index = torch.tensor(ids)
    maps = {
        "d2t": index - torch.arange(len(ids)),
        "t2d": torch.zeros(vocab, dtype=torch.bool).index_fill(0, index, True),
    }
    if target.suffix in (".pt", ".pth", ".safetensors"):
        with staged_file(target) as partial, partial.open("wb") as file:
            file.write(save(maps)) if target.suffix == ".safetensors" else torch.save(maps, file)
        return [target]
    if target.suffix == ".npy":
        raise SurgeryError(
            f"{target} could hold only one of d2t and t2d. Name a folder, or a .pt or .safetensors file."
        )
    for name, tensor in maps.items():
        with staged_file(target / f"{name}.npy") as partial, partial.open("wb") as file:
            np.save(file, tensor.numpy())
    return [target / f"{name}.npy" for name in maps]
