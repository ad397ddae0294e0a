"""The product of the plain int4 head that `bench` times on CUDA, in Triton.

torch's own int4 product is slower than a dense bf16 one from a few states on, so it would be a weak baseline.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILES = (8, 16, 32)  # The product takes this many states at a time. Each size is a kernel of its own.
# This PTX turns two 16-bit words and their group's scale and zero into four pairs of bf16 weights. A code under the
# bits 0x4300 is the bf16 value 128 + code. The first fma takes away 136 (0xc308), and the second applies the scale and
# zero.
_DEQUANTIZE = tl.constexpr(
    "{ .reg .b32 scale, zero, one, shift, x;"
    "prmt.b32 scale, $5, 0, 0x1010; prmt.b32 zero, $5, 0, 0x3232; mov.b32 one, 0x3f803f80; mov.b32 shift, 0xc308c308;"
    + "".join(
        f"shr.u32 x, $4, {4 * nibble}; lop3.b32 x, x, 0x000f000f, 0x43004300, 0xea;"
        f"fma.rn.bf16x2 x, x, one, shift; fma.rn.bf16x2 ${nibble}, x, scale, zero;"
        for nibble in range(4)
    )
    + "}"
)


def pack(codes: Tensor) -> Tensor:
    """[N, H] codes -> [N, H / 64, 16] int16. Nibble i of word j is column 16 i + j of its group."""
    a, b, c, d = codes.unflatten(1, (-1, 4, 16)).unbind(2)
    return torch.stack((a | b << 4, c | d << 4), dim=-1).flatten(2).view(torch.int16)


def product(hidden: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    """[M, H] bf16 -> [M, N] bf16. N is a multiple of 64."""
    groups, width, _ = packed.shape
    tile = next((tile for tile in TILES if len(hidden) <= tile), TILES[-1])
    out = hidden.new_empty((len(hidden), width))
    with torch.cuda.device_of(hidden):
        # Use fewer than four warps. With four, Triton 3.6 turns to wgmma on Hopper, and one tile size came out wrong.
        _product[width // 64, triton.cdiv(len(hidden), tile)](
            hidden, packed, scales.view(torch.int32), out, len(hidden), width, groups, tile, num_warps=1, num_stages=4
        )
    return out


@triton.jit(do_not_specialize=["batch"])
def _product(
    hidden: tl.tensor,  # [M, H] bf16
    packed: tl.tensor,  # [H / 64, N, 16] int16: the result of `pack`, with its groups first
    scales: tl.tensor,  # [H / 64, N] int32: a bf16 scale in the low half, and a bf16 zero in the high half
    out: tl.tensor,  # [M, N] bf16
    batch: tl.tensor,  # M
    WIDTH: tl.constexpr,  # N
    GROUPS: tl.constexpr,  # H / 64
    TILE: tl.constexpr,  # The number of states that one program takes
) -> None:
    """A program multiplies 64 rows by one tile of states."""
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)
    positions = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    states = positions * (GROUPS * 64) + tl.arange(0, 64)[:, None]
    total = tl.zeros((64, TILE), tl.float32)
    for group in range(GROUPS):
        words = tl.load(packed + (group * WIDTH + rows[:, None]) * 16 + tl.arange(0, 16)[None, :])
        scale_and_zero = tl.load(scales + group * WIDTH + rows)[:, None]
        a, b, c, d = tl.inline_asm_elementwise(
            _DEQUANTIZE, "=r,=r,=r,=r,r,r,r", [words, scale_and_zero], (tl.bfloat16,) * 4, is_pure=True, pack=2
        )
        weights = tl.join(tl.join(a, c), tl.join(b, d)).permute(0, 2, 3, 1).reshape(64, 64)
        total = tl.dot(weights, tl.load(hidden + states + group * 64, positions < batch, 0), total)
    tl.store(out + positions.to(tl.int64) * WIDTH + rows[:, None], total.to(tl.bfloat16), positions < batch)
