"""Quantizes a head's rows a block at a time, into a compressed-tensors scheme."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from logitsurgery.surgery.checkpoint.saving import Tensors
from logitsurgery.surgery.checkpoint.schemes import Scheme, compress
from logitsurgery.surgery.checkpoint.stored_head import StoredHead
from logitsurgery.surgery.checkpoint.tensors import Streamed, batches
from logitsurgery.surgery.io.blocks import RowBuffer
from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.quantize.gptq import Calibration, compensate
from logitsurgery.surgery.quantize.grid import fit_grid

_BLOCK_ROWS = 512


def quantize_head(
    head: StoredHead, rows: Sequence[int], scheme: Scheme, dtype: torch.dtype, calibration: Calibration | None
) -> Tensors:
    """The tensors of a head that holds these rows in `scheme`, with scales in the model's `dtype`."""
    device = calibration.factor.device if calibration else torch.device("cpu")
    global_scale = None
    if scheme.name == "nvfp4":
        global_scale = _global_scale(_blocks(head, rows, "Scanning")).to(device)

    joined, shared = RowBuffer(len(rows)), {}
    for weight in _blocks(head, rows, "Quantizing"):
        weight = weight.to(device)
        grid = fit_grid(weight, scheme, dtype, global_scale, calibration.importance if calibration else None)
        if calibration:
            states = calibration.token_states[joined.done : joined.done + len(weight)]
            weight = compensate(weight, grid, calibration, states)
        state = {"weight": weight, "weight_scale": grid.scale}
        if not scheme.symmetric:
            state["weight_zero_point"] = grid.zero.to(torch.int8)
        if global_scale is not None:
            state["weight_global_scale"] = global_scale
        parts = dict(compress({name: value.cpu() for name, value in state.items()}, scheme.to_library()))
        if parts.pop("weight_shape", None) is not None:
            shared["weight_shape"] = torch.tensor([len(rows), head.layout.hidden_size])
        if global_scale is None:
            parts["weight_scale"] = parts["weight_scale"].to(dtype)
        else:
            parts.pop("weight_global_scale", None)
            shared["weight_global_scale"] = global_scale
        joined.add(len(weight), parts)

    bias = {suffix: tensor for suffix, tensor in head.select(rows).items() if suffix == "bias"}
    return {**{suffix: Streamed.of(tensor) for suffix, tensor in (joined.tensors | shared).items()}, **bias}


def rounded_rows(weight: Tensor, rows: Tensor, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    """The `rows` of `weight`, with the values that an uncalibrated `quantize_head` of the whole weight would store."""
    global_scale = _global_scale(weight.split(_BLOCK_ROWS)) if scheme.name == "nvfp4" else None
    rounded = RowBuffer(len(rows))
    for some in rows.split(_BLOCK_ROWS):
        rounded.add(len(some), {"weight": _round(weight[some], scheme, dtype, global_scale)})
    return rounded.tensors["weight"]


def rounded_states(states: Tensor, scheme: Scheme) -> Tensor:
    """[N, H] states as a head in `scheme` sees them. A scheme that quantizes activations scales each state."""
    return _round(states, scheme, states.dtype, None) if scheme.activations else states


def _round(values: Tensor, scheme: Scheme, dtype: torch.dtype, global_scale: Tensor | None) -> Tensor:
    grid = fit_grid(values.float(), scheme, dtype, global_scale)
    groups = values.float().unflatten(1, (grid.scale.shape[1], -1))
    return grid.nearest(groups, grid.step[..., None], grid.zero[..., None]).flatten(1).to(values.dtype)


def _global_scale(blocks: Iterable[Tensor]) -> Tensor:
    from compressed_tensors.quantization.utils import generate_gparam

    largest = max(block.abs().max() for block in blocks).float()
    return generate_gparam(-largest, largest)


def _blocks(head: StoredHead, rows: Sequence[int], label: str) -> Iterator[Tensor]:
    with progress(label, "rows", len(rows)) as advance:
        for batch in batches(rows, 8 * head.layout.hidden_size):
            yield head.floats(batch).float()
            advance(len(batch))
