"""The Triton functions that several launches of a CUDA step call."""

import triton
import triton.language as tl
from torch import Tensor

from logitsurgery.runtime_patch.kernels import cuda_workspace as ws
from logitsurgery.runtime_patch.kernels.interface import Step


def probe_argument(step: Step, work: Tensor) -> tuple[Tensor, int]:
    """The probe and its stride. With no probe, `work` is passed as a dummy, which avoids a recompile."""
    return (work, 0) if step.probe is None else (step.probe, step.probe.stride(0))


@triton.jit
def is_ordinary(largest: tl.tensor) -> tl.tensor:
    """Whether a state is finite and not zero."""
    return (largest > 0) & (largest < ws.INFINITY)


@triton.jit
def add_products(matrices: tl.tensor, vectors: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """`sums + matrices @ vectors` on tensor cores, for [P, R, C] matrices, [P, C] vectors and [P, R, COPIES] sums.

    One matrix and one vector would keep a single warp busy, so callers cut their product into a part for each warp.
    Tensor cores take fp32 values in two halves, which loses only their last few bits.
    """
    copies = tl.broadcast_to(vectors[:, :, None], (vectors.shape[0], vectors.shape[1], ws.COPIES))
    return tl.dot(matrices, copies, sums, input_precision="tf32x3")


@triton.jit
def first_copy(sums: tl.tensor) -> tl.tensor:
    """[P, R, COPIES] from `add_products` -> [P, R]"""
    return tl.sum(tl.where(tl.arange(0, ws.COPIES)[None, None, :] == 0, sums, 0.0), 2)


@triton.jit
def key_of(value: tl.tensor, row: tl.tensor) -> tl.tensor:
    """An int64 whose high half grows with a row's value. Of two equal values, the lower row's key is larger."""
    bits = tl.where(value == 0, 0, value.to(tl.int32, bitcast=True))
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32) | (0x7FFFFFFF - row).to(tl.int64)


@triton.jit
def row_of(key: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - key.to(tl.int32)


@triton.jit
def value_of(key: tl.tensor) -> tl.tensor:
    bits = (key >> 32).to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def probed(
    probe: tl.tensor,  # [edited states, V] fp32
    probe_stride: tl.tensor,
    probe_row: tl.tensor,  # The state's row of `probe`, or -1 if the probe is not to be read.
    row: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    probe_row = probe_row.to(tl.int64)
    return tl.load(probe + probe_row * probe_stride + row, row < tl.where(probe_row >= 0, V, 0), ws.PROBE)


@triton.jit
def roles_of(
    banned: tl.tensor,  # [N] uint8, or None
    probe: tl.tensor,  # `probe`, `probe_stride` and `probe_row` are as in `probed`.
    probe_stride: tl.tensor,
    probe_row: tl.tensor,
    row: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """`Step.roles` for some rows."""
    logit = probed(probe, probe_stride, probe_row, row, V)
    role = tl.where(logit == ws.PROBE, 0, tl.where(logit == -ws.INFINITY, ws.UNRANKED, ws.UNRANKED + ws.EXACT))
    if banned is not None:
        role |= tl.load(banned + row, row < V, 0).to(tl.int32)
    return role


@triton.jit
def final_of(logits: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Logits after the scale and the soft cap, without the engine's rounding."""
    final = logits * scale
    if cap != 0:
        small = tl.exp(-2 * tl.abs(final) / cap)
        final = tl.where(final < 0, -cap, cap) * (1 - small) / (1 + small)
    return final


@triton.jit
def upper_bounds(
    record: tl.tensor, estimates: tl.tensor, errors: tl.tensor, lead_scales: tl.tensor, row: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    sigma = tl.load(errors + row, row < V, 0.0).to(tl.float32) * tl.load(record + ws.REST_LENGTH)
    sigma += tl.load(lead_scales + row, row < V, 0.0).to(tl.float32) * (tl.load(record + ws.LEAD_LENGTH) / 3)
    return estimates + ws.SIGMAS * sigma


@triton.jit
def scanned_rows(program: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """The [SCANNED] rows of one program: strips of 8 from all over the head, since likely tokens cluster at low ids."""
    at = tl.arange(0, ws.SCANNED)
    return (at // 8 * programs + program) * 8 + at % 8


@triton.jit
def next_chosen(row: tl.tensor, places: tl.tensor, start: tl.tensor) -> tl.tensor:
    """[AT_ONCE] chosen rows, from the `start`-th on, or 0 past the last. `places` numbers the chosen rows from 1."""
    wanted = start + 1 + tl.arange(0, ws.AT_ONCE)
    return tl.sum(tl.where(places[None, :] == wanted[:, None], row[None, :], 0), 1)


@triton.jit
def exact_products(state: tl.tensor, rows: tl.tensor, row: tl.tensor, wanted: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """One state's fp32 products with [AT_ONCE] rows. Only the `wanted` ones are read."""
    state = state.to(tl.pointer_type(rows.dtype.element_ty))
    rows += row.to(tl.int64)[None, :, None] * H
    within = tl.arange(0, ws.PARTS)[:, None] * 64 + tl.arange(0, 64)[None, :]
    sums = tl.zeros((ws.PARTS, ws.AT_ONCE, ws.COPIES), tl.float32)
    for start in range(0, H, ws.PARTS * 64):
        column = start + within
        weights = tl.load(rows + column[:, None, :], wanted[None, :, None] & (column[:, None, :] < H), 0.0)
        values = tl.load(state + column, column < H, 0.0)
        if weights.dtype == tl.float32:  # Tensor cores are exact only for products of 16-bit values.
            sums += tl.sum(weights * values[:, None, :], 2, keep_dims=True)
        else:
            sums = add_products(weights, values, sums)
    return tl.sum(first_copy(sums), 0)


@triton.jit
def _rounded(logits: tl.tensor, ROUNDING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Logits rounded to the nearest value of a 16-bit dtype, and their bits in it."""
    if ws.TO_FLOAT16 & ROUNDING:
        short = logits.to(tl.float16)
        return short.to(tl.float32), short.to(tl.uint16, bitcast=True).to(tl.int32)
    else:
        bits = tl.where(logits == logits, logits.to(tl.int32, bitcast=True), 0x7FC00000)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return (bits << 16).to(tl.float32, bitcast=True), bits & 0xFFFF


@triton.jit
def exact_finals(
    products: tl.tensor,
    bias: tl.tensor,  # [V], or None
    finals: tl.tensor,  # `Step.finals`, or None
    row: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    ROUNDING: tl.constexpr,  # From `cuda_workspace.rounding_mode`
) -> tl.tensor:
    """Some rows' final logits, rounded as the engine rounds them."""
    if ws.BIAS_IS_LATER < ROUNDING:
        products, _ = _rounded(products, ROUNDING)
    if bias is not None:
        products += tl.load(bias + row).to(tl.float32)
    if (ws.BIAS_IS_LATER - 1) & ROUNDING:
        products, bits = _rounded(products, ROUNDING)
    if finals is not None:
        return tl.load(finals + bits)
    else:
        return final_of(products, scale, cap)
