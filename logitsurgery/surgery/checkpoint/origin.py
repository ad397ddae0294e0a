"""The model that a checkpoint was made from, as the `source` field of its marker or its trim map records it.

`source.model` is a Hub id. For a local model it is null, and `source.note` names the private note that holds the path.
Older files hold the path themselves, as `source.path` or as an absolute `source.model`.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.folder import Checkpoint, open_checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint, open_model
from logitsurgery.surgery.checkpoint.trim_map import read_trim_map
from logitsurgery.surgery.io.notes import path_at, place_of, read_note, write_note


def home_of(checkpoint: Checkpoint, place: Path | None = None) -> Path:
    """The folder to which a model's paths are relative. With `place`, the same for a model to be written there."""
    place = place or checkpoint.folder
    return place.parent if isinstance(checkpoint, GgufCheckpoint) else place


def _source_of(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The `source` field of the marker, or else of the trim map. If a model has both, the marker is newer."""
    record = checkpoint.marker or read_trim_map(checkpoint)
    return record.source if record else {}


def original_name(checkpoint: Checkpoint) -> str | None:
    """The absolute path or the Hub id of the original model, if the checkpoint names one."""
    return name_in(_source_of(checkpoint), home_of(checkpoint))


def name_in(source: Mapping[str, Any], home: Path) -> str | None:
    place = read_note(source.get("note")) or source
    if isinstance(place.get("path"), str):
        return path_at(place, home)
    return source["model"] if isinstance(source.get("model"), str) else None


def name_to_credit(checkpoint: Checkpoint) -> str | None:
    """The model that an output made from `checkpoint` names as its original, which may be `checkpoint` itself."""
    return original_name(checkpoint) if checkpoint.marker else checkpoint.name


def revision_of(checkpoint: Checkpoint) -> str | None:
    """The Hub commit of the original model, which may be `checkpoint` itself."""
    return checkpoint.marker.source.get("revision") if checkpoint.marker else checkpoint.revision


def source_field(checkpoint: Checkpoint, output: Path) -> dict[str, str | None]:
    """The marker's `source` field for a checkpoint that is made from `checkpoint` and written to `output`."""
    return source_naming(name_to_credit(checkpoint), revision_of(checkpoint), output)


def source_naming(name: str | None, revision: str | None, home: Path) -> dict[str, str | None]:
    if name and os.path.isabs(name):
        return {"model": None, "revision": None, "note": write_note(place_of(name, home))}
    return {"model": name, "revision": revision}


def open_original(checkpoint: Checkpoint | None) -> Checkpoint:
    """The original model with its weights. It is downloaded if need be."""
    name = original_name(checkpoint) if checkpoint else None
    if not checkpoint or not name:
        raise SurgeryError(
            "Nothing here says which model this was made from. Name it with --reference, or pass --rescue."
        )
    try:
        return open_model(name, checkpoint.trust_remote_code, _source_of(checkpoint).get("revision")).with_weights()
    except SurgeryError as error:
        raise SurgeryError(
            f"The checkpoint's source model is not at hand. Name it with --reference. {error}"
        ) from error


def local_original(checkpoint: Checkpoint) -> Checkpoint | None:
    """The original model, if it is a folder on this machine."""
    name = original_name(checkpoint)
    if name and Path(name, "config.json").exists():
        return open_checkpoint(name, checkpoint.trust_remote_code)
    return None
