"""Writes a checkpoint that equals its source but for the head, the config and a few added files."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from logitsurgery.runtime_patch.format.files import INDEX, SINGLE
from logitsurgery.runtime_patch.format.marker import KEY, NO_STOCK_LOAD, Marker
from logitsurgery.surgery.checkpoint.layout import Layout
from logitsurgery.surgery.checkpoint.source import Source
from logitsurgery.surgery.checkpoint.tensors import Stored, Streamed, copy_file, read_metadata, write_tensors
from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.io.storage import staged_folder, write_json

_HEAD_SHARD = "model-lm-head.safetensors"
_REPLACED = ("config.json", "keepset.json")

Tensors = dict[str, Stored | Streamed]


@dataclass(frozen=True)
class Surgery:
    """What changes. The head's tensors are keyed by suffix; the others by file, then by name."""

    head: Tensors
    config: dict[str, Any]
    keepset: dict[str, Any]
    extra_files: dict[str, Tensors] = field(default_factory=dict)


def patched_config(config: dict[str, Any], marker: Marker) -> dict[str, Any]:
    """Engines read one level or the other, so both carry the marker and the flag."""
    config = copy.deepcopy(config)
    for level in (config, config.get("text_config")):
        if isinstance(level, dict):
            level.update({"tie_word_embeddings": False, KEY: marker.to_block()})
            if level.get("quantization_config") and marker.kept < marker.full_vocab:
                config["transformers_weights"] = NO_STOCK_LOAD
    return config


def head_shard(source: Source, layout: Layout) -> str:
    """The head stays in its shard. A new one gets its own, so that no large shard has to be rewritten."""
    return next(iter(shards_with_head(source, layout)), _HEAD_SHARD if source.index else SINGLE)


def shards_with_head(source: Source, layout: Layout) -> list[str]:
    paths = {tensor.path for name, tensor in source.tensors.items() if layout.owns(name)}
    return [shard for shard in source.shards if source.folder / shard in paths]


def rewritten_shards(source: Source, layout: Layout) -> list[str]:
    return shards_with_head(source, layout) or [head_shard(source, layout)]


def copied_files(source: Source, layout: Layout) -> list[str]:
    rewritten = rewritten_shards(source, layout)
    side = [name for name in source.companions if name not in _REPLACED]
    return [shard for shard in source.shards if shard not in rewritten] + side


def files_left_behind(source: Source) -> list[str]:
    kept = {*source.shards, *source.companions, INDEX}
    return [name for name in source.files if name not in kept and not name.startswith((".", f"{KEY}/"))]


def write_checkpoint(source: Source, layout: Layout, surgery: Surgery, output: Path) -> None:
    body = {name: tensor for name, tensor in source.tensors.items() if not layout.owns(name)}
    shards: dict[str, Tensors] = {
        shard: {name: tensor for name, tensor in body.items() if tensor.path == source.folder / shard}
        for shard in source.shards
    }
    named_head = {f"{layout.head}.{suffix}": tensor for suffix, tensor in surgery.head.items()}
    shards.setdefault(head_shard(source, layout), {}).update(named_head)
    size = sum(tensor.nbytes for tensors in shards.values() for tensor in tensors.values())

    with staged_folder(output) as folder, progress("Writing", "bytes", size) as advance:
        for name in copied_files(source, layout):
            copy_file(source.folder / name, folder / name, advance)
        for shard in filter(shards.get, rewritten_shards(source, layout)):
            metadata = read_metadata(source.folder / shard) if shard in source.shards else {"format": "pt"}
            write_tensors(folder / shard, shards[shard], metadata, advance)
        for name, tensors in surgery.extra_files.items():
            write_tensors(folder / name, tensors, {"format": "pt"})
        if source.index:
            totals = {**(source.index.get("metadata") or {}), "total_size": size}
            totals.pop("total_parameters", None)  # no longer true, and not countable from packed tensors
            weight_map = dict(sorted((name, shard) for shard, tensors in shards.items() for name in tensors))
            write_json(folder / INDEX, {"metadata": totals, "weight_map": weight_map})
        write_json(folder / "keepset.json", surgery.keepset, indent=None)
        write_json(folder / "config.json", surgery.config)  # last: until it exists, nothing loads the folder
