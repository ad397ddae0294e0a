"""The Triton functions that several launches of a CUDA step call."""

import triton
import triton.language as tl

from logitsurgery.runtime_patch.kernels import cuda_workspace as ws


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
    """An int64 whose high half grows with a row's estimate. Of two equal estimates, the lower row's key is larger."""
    bits = tl.where(value == 0, 0, value.to(tl.int32, bitcast=True))
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32) | (0x7FFFFFFF - row).to(tl.int64)


@triton.jit
def row_of(key: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - key.to(tl.int32)


@triton.jit
def roles_of(
    standing: tl.tensor,  # [V] uint8, or None
    probe: tl.tensor,  # [edited states, V] fp32
    probe_stride: tl.tensor,
    probe_row: tl.tensor,  # The state's row of `probe`. If it is -1, the probe is not read.
    row: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """`Step.roles` for some rows."""
    probe_row = probe_row.to(tl.int64)
    logit = tl.load(probe + probe_row * probe_stride + row, row < tl.where(probe_row >= 0, V, 0), ws.PROBE)
    role = tl.where(logit == ws.PROBE, 0, tl.where(logit == -ws.INFINITY, ws.UNRANKED, ws.UNRANKED + ws.EXACT))
    if standing is not None:
        role |= tl.load(standing + row, row < V, 0).to(tl.int32)
    return role
