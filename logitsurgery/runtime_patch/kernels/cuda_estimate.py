"""`Kernel.estimate` in Triton: move the states, multiply them by the codes, and add up each estimate.

In the shapes here, M counts the states and H their columns. V counts the head's rows, and N the same padded to whole
tiles. D counts the screen's rest directions, and LEAD its lead directions, which `screen.py` describes. A kernel's
argument with one of these names is that size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitsurgery.runtime_patch.kernels import screen as screens
from logitsurgery.runtime_patch.kernels.screen import Screen

_LEAD = tl.constexpr(screens.LEAD)
# A state's summary holds its lead, then its product with the mean row, then the value of one of its codes.
_SUMMARY = tl.constexpr(screens.LEAD + 2)
BLOCK_COLUMNS = 128  # The 2-bit layout stores this many columns of a row together.


def round_states(screen: Screen, states: Tensor, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the states' [M, width] codes in `dtype`, their summaries, and their `Estimates.lengths`."""
    basis, (batch, size) = screen.basis, states.shape
    rest = len(basis.rest)
    moved, codes = screen.scale.new_empty((batch, rest)), states.new_empty((batch, width), dtype=dtype)
    summaries, lengths = moved.new_empty((batch, _SUMMARY.value)), moved.new_empty((batch, 2))
    _move[rest // 16, triton.cdiv(batch, 16)](states, basis.rest, basis.rest_scale, moved, batch, size, rest)
    _round[(batch,)](
        states, basis.lead, moved, codes, summaries, lengths, size, rest, width, triton.next_power_of_2(width)
    )
    return codes, summaries, lengths


def pack_2bit(codes: Tensor) -> Tensor:
    """[N, D] codes -> [N / 64, D / 128, 64, 32] bytes. Bits 2 f and 2 f + 1 of byte b are column 32 f + b."""
    fields = torch.nn.functional.pad(codes, (0, -codes.shape[1] % BLOCK_COLUMNS)).unflatten(1, (-1, 4, 32)).unbind(2)
    packed = fields[0] | fields[1] << 2 | fields[2] << 4 | fields[3] << 6
    return packed.unflatten(0, (-1, 64)).transpose(1, 2)


def product_2bit(state_codes: Tensor, packed: Tensor) -> Tensor:
    """[M, D] int8 -> [M, N] fp32, on the int8 tensor cores."""
    batch, (tiles, blocks) = len(state_codes), packed.shape[:2]
    products = state_codes.new_empty((batch, 64 * tiles), dtype=torch.float32)
    _product_2bit[tiles, triton.cdiv(batch, 16)](
        state_codes, packed, products, batch, 64 * tiles, blocks, num_warps=2, num_stages=4
    )
    return products


def combine(screen: Screen, products: Tensor, summaries: Tensor, bias: Tensor | None) -> Tensor:
    values = torch.empty_like(products, dtype=torch.float32)
    batch, padded = values.shape
    _combine[triton.cdiv(padded, 256), batch](
        *(products, summaries, screen.packed[1], screen.scale, screen.lead_scale, bias, values),
        *(padded if bias is None else len(bias), padded),
    )
    return values


@triton.jit(do_not_specialize=["batch"])
def _move(
    states: tl.tensor,  # [M, H]
    directions: tl.tensor,  # [D, H] int8
    direction_scales: tl.tensor,  # [D]
    moved: tl.tensor,  # [M, D] fp32, written
    batch: tl.tensor,  # M
    H: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """A program moves 16 states along 16 directions."""
    direction = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    state = tl.program_id(1) * 16 + tl.arange(0, 16)[None, :]
    total = tl.zeros((16, 16), tl.float32)
    for start in range(0, H, 128):
        column = start + tl.arange(0, 128)
        weights = tl.load(directions + direction * H + column[None, :], column[None, :] < H, 0)
        values = tl.load(states + state * H + column[:, None], (column[:, None] < H) & (state < batch), 0.0)
        total = tl.dot(weights.to(tl.float32), values.to(tl.float32), total, input_precision="ieee")
    tl.store(moved + state * D + direction, total * tl.load(direction_scales + direction), state < batch)


@triton.jit
def _round(
    states: tl.tensor,  # [M, H]
    lead_basis: tl.tensor,  # [LEAD + 1, H] fp32
    moved: tl.tensor,  # [M, D] fp32
    codes: tl.tensor,  # [M, WIDTH], written
    summaries: tl.tensor,  # [M, SUMMARY] fp32, written
    lengths: tl.tensor,  # [M, 2] fp32, written
    H: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,  # D, padded as the product needs it
    WIDTH2: tl.constexpr,  # The same, padded to a power of 2
) -> None:
    """A program rounds one moved state to 8 bits, and writes its summary."""
    state, direction = tl.program_id(0), tl.arange(0, 2 * _LEAD)
    sums = tl.zeros((2 * _LEAD, 128), tl.float32)
    for start in range(0, H, 128):
        column = start + tl.arange(0, 128)[None, :]
        weights = tl.load(
            lead_basis + direction[:, None] * H + column, (direction[:, None] <= _LEAD) & (column < H), 0.0
        )
        sums += weights * tl.load(states + state * H + column, column < H, 0.0).to(tl.float32)
    lead = tl.sum(sums, 1)
    tl.store(summaries + state * _SUMMARY + direction, lead, direction <= _LEAD)
    tl.store(lengths + 2 * state + 1, tl.sqrt(tl.sum(tl.where(direction < _LEAD, lead * lead, 0.0))))

    at = tl.arange(0, WIDTH2)
    rest = tl.load(moved + state * D + at, at < D, 0.0)
    step = tl.max(tl.abs(rest)) / 127
    steps = tl.floor(rest / step + 0.5)
    steps = tl.where(tl.abs(steps) <= 127, steps, 0.0)  # A state of zeros or NaNs gets codes of 0.
    tl.store(codes + state * WIDTH + at, steps.to(codes.dtype.element_ty), at < WIDTH)
    tl.store(summaries + state * _SUMMARY + _LEAD + 1, step)
    tl.store(lengths + 2 * state, step * tl.sqrt(tl.sum(steps * steps)))


@triton.jit(do_not_specialize=["batch"])
def _product_2bit(
    state_codes: tl.tensor,  # [M, 128 BLOCKS] int8
    packed: tl.tensor,  # The result of `pack_2bit`
    products: tl.tensor,  # [M, N] fp32, written
    batch: tl.tensor,  # M
    N: tl.constexpr,
    BLOCKS: tl.constexpr,  # The number of blocks of 128 columns in a row
) -> None:
    """A program multiplies 64 rows by 16 states."""
    tile, row, byte = tl.program_id(0).to(tl.int64), tl.arange(0, 64)[:, None], tl.arange(0, 32)
    state = tl.program_id(1) * 16 + tl.arange(0, 16)[None, :]
    total = tl.zeros((64, 16), tl.int32)
    for block in range(BLOCKS):
        fields = tl.load(packed + ((tile * BLOCKS + block) * 64 + row) * 32 + byte[None, :])
        for field in tl.static_range(4):
            doubled = (((fields >> (2 * field)) & 3).to(tl.int8) * 2 - 3).to(tl.int8)  # This is twice the centred code.
            column = block * 128 + field * 32 + byte[:, None]
            values = tl.load(state_codes + state * (BLOCKS * 128) + column, state < batch, 0)
            total = tl.dot(doubled, values, total, out_dtype=tl.int32)
    tl.store(products + state.to(tl.int64) * N + tile * 64 + row, total.to(tl.float32) / 2, state < batch)


@triton.jit
def _combine(
    products: tl.tensor,  # [M, N] of the states' codes with the rows' centred codes
    summaries: tl.tensor,  # [M, SUMMARY]
    lead_codes: tl.tensor,  # [N, LEAD] int8
    scale: tl.tensor,  # [N] fp32
    lead_scale: tl.tensor,  # [N] bf16
    bias: tl.tensor,  # [V], or None
    values: tl.tensor,  # [M, N] fp32, written
    V: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """A program finishes one state's estimates of 256 rows."""
    row, direction = tl.program_id(0) * 256 + tl.arange(0, 256), tl.arange(0, _LEAD)[None, :]
    state = tl.program_id(1).to(tl.int64)
    summary = summaries + state * _SUMMARY
    codes = tl.load(lead_codes + row[:, None] * _LEAD + direction, row[:, None] < N, 0).to(tl.float32)
    lead = tl.sum(codes * tl.load(summary + direction), 1) * tl.load(lead_scale + row, row < N, 0.0).to(tl.float32)
    rest = tl.load(products + state * N + row, row < N, 0.0).to(tl.float32) * tl.load(summary + _LEAD + 1)
    value = rest * tl.load(scale + row, row < N, 0.0) + lead + tl.load(summary + _LEAD)
    if bias is not None:
        value += tl.load(bias + row, row < V, 0.0).to(tl.float32)
    tl.store(values + state * N + row, value, row < N)
