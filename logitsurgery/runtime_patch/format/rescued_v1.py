"""Rescued checkpoints of format 1. They store the kept rows as their head, and the original head somewhere else."""

import torch
from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.marker import Marker

ORIGINAL_BIAS = "original.bias"


def original_tensor(marker: Marker, files: ModelFiles, kept: Tensor) -> Tensor:
    """The whole weight, or the whole bias, of which `kept` is the stored part."""
    from safetensors import SafetensorError, safe_open  # Not above, since the head benchmark runs with torch alone.

    spec = marker.rescue
    assert spec is not None and spec.file and spec.rows_file and spec.rows_tensor
    file, name = (spec.rows_file, spec.rows_tensor) if kept.ndim == 2 else (spec.file, ORIGINAL_BIAS)
    try:
        with safe_open(files.need(file), "pt") as stored:
            whole = stored.get_tensor(name)
    except SafetensorError as error:
        raise SurgeryError(f"{file} of {files.model} is damaged ({error}). Prune the source model again.") from error
    fits = len(whole) == marker.full_vocab and len(kept) == marker.kept
    if not fits or not torch.equal(whole[list(marker.keep_ids)].to(kept.dtype), kept.cpu()):
        raise SurgeryError(
            f"{name} in {file} of {files.model} is not the head that its kept rows come from. "
            "Prune the source model again."
        )
    return whole
