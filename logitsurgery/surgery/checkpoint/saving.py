"""Writes a copy of a checkpoint in which a few tensors, the config and the keepset are replaced."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from logitsurgery.runtime_patch.format.config import levels
from logitsurgery.runtime_patch.format.files import INDEX, SINGLE
from logitsurgery.runtime_patch.format.marker import KEY, NO_STOCK_LOAD, Marker
from logitsurgery.surgery.checkpoint.card import CARD
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.tensors import Stored, Streamed, copy_file, read_metadata, write_tensors
from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.io.storage import staged_folder, write_json

_HEAD_FILE = "model-lm-head.safetensors"
_REPLACED = ("config.json", "keepset.json", CARD)
# The marker of a quantized head notes under this key how many tokens calibrated it. Only advice depends on it.
CALIBRATION_KEY = "calibration_tokens"

Tensors = dict[str, Stored | Streamed]


@dataclass(frozen=True)
class Rewrite:
    """Which of a checkpoint's tensors are replaced, and so which of its files."""

    checkpoint: Checkpoint
    removed: Collection[str] = ()
    adds_tensors: bool = False
    side_files: Collection[str] | None = None  # The `Checkpoint.companions` to copy. None means all.

    @property
    def rewritten(self) -> list[str]:
        """The weights files to write anew. A tensor with a new name goes into the first of the files."""
        checkpoint = self.checkpoint
        paths = {checkpoint.tensors[name].path for name in self.removed}
        holding = [name for name in checkpoint.weights_files if checkpoint.folder / name in paths]
        if holding or not self.adds_tensors:
            return holding
        return [_HEAD_FILE if checkpoint.index else SINGLE]

    @property
    def copied(self) -> list[str]:
        weights = [name for name in self.checkpoint.weights_files if name not in self.rewritten]
        side_files = self.checkpoint.companions if self.side_files is None else self.side_files
        return weights + [name for name in side_files if name not in _REPLACED]


@dataclass(frozen=True)
class Changes:
    tensors: Tensors
    config: dict[str, Any]
    keepset: dict[str, Any] | None
    files: Mapping[str, bytes] = field(default_factory=dict)  # Small files to write as they are.


def patched_config(config: dict[str, Any], marker: Marker, calibration_tokens: int | None = None) -> dict[str, Any]:
    """A copy of `config` with the marker at every level, since engines differ in which level they read."""
    config = copy.deepcopy(config)
    for level in levels(config):
        level[KEY] = marker.to_block()
        if calibration_tokens is not None:
            level[KEY][CALIBRATION_KEY] = calibration_tokens
        if marker.replaces_head:
            level["tie_word_embeddings"] = False
        if level.get("quantization_config") and marker.drops_tokens:
            config["transformers_weights"] = NO_STOCK_LOAD
    if not marker.drops_tokens and config.get("transformers_weights") == NO_STOCK_LOAD:
        del config["transformers_weights"]
    return config


def files_left_behind(checkpoint: Checkpoint) -> list[str]:
    kept = {*checkpoint.weights_files, *checkpoint.companions, INDEX}
    return [name for name in checkpoint.files if name not in kept and not name.startswith((".", f"{KEY}/"))]


def write_checkpoint(rewrite: Rewrite, changes: Changes, output: Path) -> None:
    checkpoint = rewrite.checkpoint
    kept = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in rewrite.removed}
    files: dict[str, Tensors] = {
        file: {name: tensor for name, tensor in kept.items() if tensor.path == checkpoint.folder / file}
        for file in checkpoint.weights_files
    }
    file_of = {checkpoint.folder / file: file for file in checkpoint.weights_files}
    for name, tensor in changes.tensors.items():
        file = file_of[checkpoint.tensors[name].path] if name in rewrite.removed else rewrite.rewritten[0]
        files.setdefault(file, {})[name] = tensor
    size = sum(tensor.nbytes for tensors in files.values() for tensor in tensors.values())

    with staged_folder(output) as folder, progress("Writing", "bytes", size) as advance:
        for name in rewrite.copied:
            copy_file(checkpoint.folder / name, folder / name, advance)
        for name in filter(files.get, rewrite.rewritten):
            metadata = read_metadata(checkpoint.folder / name) if name in checkpoint.weights_files else {"format": "pt"}
            write_tensors(folder / name, files[name], metadata, advance)
        if checkpoint.index:
            totals = {**(checkpoint.index.get("metadata") or {}), "total_size": size}
            if changes.tensors:
                totals.pop("total_parameters", None)  # The count is stale, and packed tensors can't be counted.
            weight_map = dict(sorted((name, file) for file, tensors in files.items() for name in tensors))
            write_json(folder / INDEX, {"metadata": totals, "weight_map": weight_map})
        if changes.keepset is not None:
            write_json(folder / "keepset.json", changes.keepset, indent=None)
        for name, content in changes.files.items():
            (folder / name).write_bytes(content)
        # The config comes last, because nothing loads the folder until it exists.
        write_json(folder / "config.json", changes.config)
