"""Quantizes a head's rows a block at a time: into a compressed-tensors scheme, or into rescue's screen."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from logitsurgery.runtime_patch.errors import SurgeryError
from logitsurgery.runtime_patch.int4 import Int4Rows
from logitsurgery.surgery.checkpoint.stored_head import StoredHead
from logitsurgery.surgery.checkpoint.tensors import Streamed, batches
from logitsurgery.surgery.checkpoint.writer import Tensors
from logitsurgery.surgery.progress import progress
from logitsurgery.surgery.quantize.gptq import Calibration, compensate
from logitsurgery.surgery.quantize.grid import fit_grid
from logitsurgery.surgery.quantize.schemes import Scheme, compress


def quantize_head(
    head: StoredHead, rows: Sequence[int], scheme: Scheme, dtype: torch.dtype, calibration: Calibration | None
) -> Tensors:
    """The tensors of a head that holds these rows in `scheme`, with scales in the model's `dtype`."""
    from compressed_tensors.quantization.utils import generate_gparam

    device = calibration.factor.device if calibration else torch.device("cpu")
    global_scale = None
    if scheme.name == "nvfp4":
        largest = max(block.abs().max() for block in _blocks(head, rows, "Scanning"))
        global_scale = generate_gparam(-largest, largest).to(device)

    parts: defaultdict[str, list[Tensor]] = defaultdict(list)
    done = 0
    for weight in _blocks(head, rows, "Quantizing"):
        weight = weight.to(device)
        grid = fit_grid(weight, scheme, dtype, global_scale, calibration.importance if calibration else None)
        if calibration:
            weight = compensate(weight, grid, calibration, calibration.token_states[done : done + len(weight)])
        done += len(weight)
        state = {"weight": weight, "weight_scale": grid.scale}
        if not scheme.symmetric:
            state["weight_zero_point"] = grid.zero.to(torch.int8)
        if global_scale is not None:
            state["weight_global_scale"] = global_scale
        for suffix, tensor in compress(
            {name: value.cpu() for name, value in state.items()}, scheme.to_library()
        ).items():
            parts[suffix].append(tensor.to(dtype) if suffix == "weight_scale" and global_scale is None else tensor)

    if "weight_shape" in parts:
        parts["weight_shape"] = [torch.tensor([len(rows), head.layout.hidden_size])]
    if global_scale is not None:
        parts["weight_global_scale"] = [global_scale]
    bias = {suffix: tensor for suffix, tensor in head.select(rows).items() if suffix == "bias"}
    return {**{suffix: Streamed.of(*blocks) for suffix, blocks in parts.items()}, **bias}


def build_screen(head: StoredHead, dropped: Sequence[int]) -> Tensors:
    """Rescue's int4 copy of the dropped rows. Rows share much, and taking out their mean frees the 4 bits."""
    mean = torch.stack([block.sum(0) for block in _blocks(head, dropped, "Scanning")]).sum(0) / len(dropped)
    blocks = [Int4Rows.quantize(block - mean) for block in _blocks(head, dropped, "Building the screen")]
    return {
        "screen.codes": Streamed.of(*(block.codes for block in blocks)),
        "screen.scales": Streamed.of(*(block.scales for block in blocks)),
        "screen.zeros": Streamed.of(*(block.zeros for block in blocks)),
        "screen.mean": Streamed.of(mean),
    }


def _blocks(head: StoredHead, rows: Sequence[int], label: str) -> Iterator[Tensor]:
    with progress(label, "rows", len(rows)) as advance:
        for batch in batches(rows, 8 * head.layout.hidden_size):
            block = head.floats(batch).float()
            if not block.sum().isfinite():
                raise SurgeryError(
                    f"{head.layout.head} holds NaN or infinity near row {batch[0]}, so it can't be quantized."
                )
            yield block
            advance(len(batch))
