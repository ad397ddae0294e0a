"""Builds a screen: a copy of a head in two or four bits a weight, with the size of each row's rounding error.

Rows are rounded in the basis that `basis.py` describes. A row's lead is kept in 8 bits, and its rest in two or four.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from logitsurgery.runtime_patch.kernels.basis import LEAD, SIDE, Basis, basis_bytes, fit_basis, rotate, round_up

ROW_TILE = 128  # Every kernel works on whole tiles of rows, so a screen is padded to a multiple of this.
# A screen is built this many weights at a time. That bounds its memory, and keeps a CPU's work in its cache.
_CHUNK_VALUES = {"cpu": 1 << 19, "cuda": 1 << 22}
# The distance between two codes, as a share of the row's RMS. These are the best uniform steps for normal values.
_STEP = {1: 1.0, 2: 0.996, 4: 0.335}
# Rounding a state to 8 bits adds an error of about this share of the row's RMS.
_STATE_ROUNDING = 0.012
# torch's int4 product returns bf16. Its relative error is spread over the six sigmas of the bound.
_BF16_ROUNDING = 2**-8 / 6


@dataclass(frozen=True)
class Rounded:
    """N rows in the screen's basis, in a form that does not depend on the kernel."""

    codes: Tensor  # [N, D] uint8. A weight is `(code - middle code) * scale`.
    lead_codes: Tensor  # [N, LEAD] int8
    scale: Tensor  # [N] fp32
    lead_scale: Tensor  # [N] bf16
    error: Tensor  # [N] bf16. The row's error has this standard deviation for a state whose rest has length 1.


@dataclass(frozen=True)
class Screen:
    """A whole head as one kernel reads it. N is the number of rows, padded to whole tiles."""

    basis: Basis
    packed: tuple[Tensor, ...]  # The codes and the lead codes, in the kernel's own layout.
    scale: Tensor  # `scale`, `lead_scale` and `error` are [N], as in `Rounded`, or in `planes.Planes`' first plane.
    lead_scale: Tensor
    error: Tensor

    @property
    def row_tensors(self) -> list[Tensor]:
        """Every tensor but those of the basis, which several screens of one head share."""
        return [self.scale, self.lead_scale, self.error, *self.packed]

    def tensors(self) -> list[Tensor]:
        return self.basis.tensors() + self.row_tensors

    @classmethod
    def of_tensors(cls, tensors: list[Tensor]) -> "Screen":
        count = len(fields(Basis))
        scale, lead_scale, error, *packed = tensors[count:]
        return cls(Basis(*tensors[:count]), tuple(packed), scale, lead_scale, error)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())


def screen_bytes(rows: int, hidden_size: int, bits: int = 2) -> int:
    """The size of a screen, worked out from the head's shape alone."""
    codes = round_up(hidden_size, SIDE) * bits // 8
    return round_up(rows, ROW_TILE) * (codes + LEAD + 8) + basis_bytes(hidden_size)


class Encoder:
    """Quantizes rows in a basis. With no `basis` given, it fits a basis to `rows`."""

    def __init__(self, rows: Tensor, basis: Basis | None = None) -> None:
        self.basis = basis = basis or fit_basis(rows)
        self.mean = (basis.lead[LEAD] * basis.column_scale)[: rows.shape[1]]
        # Rows go through the inverses of the matrices as they were rounded, so that rounding them costs no accuracy.
        self.left, self.right = (
            torch.linalg.inv(matrices.cpu().double()).mT.to(matrices).contiguous()
            for matrices in (basis.left, basis.right)
        )

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rows' [N, D] rest, which is yet to be rounded, and the codes and the scale of their lead."""
        basis, directions = self.basis, self.basis.lead[:LEAD]
        rest = F.pad(rows, (0, basis.width - rows.shape[1])).float()
        rest = torch.addcdiv(-basis.lead[LEAD], rest, basis.column_scale).contiguous()
        lead = rest @ directions.T
        rest = rotate(rest.addmm_(lead, directions, alpha=-1), basis.signs, self.left, self.right)
        lead /= basis.lead_balance
        lead_scale = _bf16_above(lead.abs().amax(1) / 127)
        return rest, (lead / lead_scale[:, None]).nan_to_num_(0).round_().clamp_(-127, 127).to(torch.int8), lead_scale

    def round(self, rows: Tensor, bits: int) -> Rounded:
        rest, lead_codes, lead_scale = self.split(rows)
        codes, scale, error = round_rest(rest, bits, _STATE_ROUNDING, torch.float32)
        # A row with a NaN or an infinity gets an infinite error, so that it is always rescored.
        broken = ~(scale + lead_scale + error).isfinite()
        scale, lead_scale = scale.masked_fill_(broken, 0), lead_scale.masked_fill_(broken, 0)
        return Rounded(codes, lead_codes, scale, lead_scale, _bf16_above(error).masked_fill_(broken, torch.inf))


def round_rest(rest: Tensor, bits: int, state_rounding: float, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the codes, the scale in `dtype` and the error, as `Rounded` describes them. It overwrites `rest`."""
    count, half = rest.shape[1], 2 ** (bits - 1)
    largest = torch.maximum(rest.amax(1), -rest.amin(1)).clamp(min=torch.finfo(torch.float32).tiny)
    rest.div_(largest[:, None]).nan_to_num_(0)  # The squares below can now neither overflow nor vanish.
    length = rest.norm(dim=1)
    rms = length / count**0.5
    steps = (rest / (_STEP[bits] * rms).clamp(min=1e-6)[:, None]).floor_().clamp_(-half, half - 1).add_(0.5)
    # This scale makes the error orthogonal to the row, so the estimate is unbiased (Gao and Long's RaBitQ).
    scale = length.square() / torch.linalg.vecdot(steps, rest).clamp(min=1e-6)
    stored = (scale * largest).to(dtype)
    # Rounding the scale leaves an error along the row. That is not random, so it is spread over the bound's six sigmas.
    along = (stored.float() / largest / scale - 1).nan_to_num_(0).abs() * length / 6
    error = rest.addcmul_(steps, (stored.float() / largest)[:, None], value=-1).norm(dim=1) / max(1, count - 1) ** 0.5
    error = torch.hypot(torch.hypot(error, state_rounding * rms), along)
    if bits == 4:
        error = torch.hypot(error, _BF16_ROUNDING * length)
    return steps.add_(half - 0.5).to(torch.uint8), stored, error * largest


def _bf16_above(values: Tensor) -> Tensor:
    """Round up to bf16, because a bound must not shrink."""
    return (values * (1 + 2**-8)).bfloat16()


def build_screen(rows: Tensor, encoder: Encoder, kernel: Any) -> Screen:
    """Round all of `rows` into the layout of a `Kernel`."""
    tiles = round_up(len(rows), ROW_TILE) // ROW_TILE
    scale, lead_scale, error, *packed = (
        part.new_empty((tiles * len(part), *part.shape[1:])) for part in next(_chunks(rows[:1], encoder, kernel))
    )
    screen = Screen(encoder.basis, tuple(packed), scale, lead_scale, error)
    fill_screen(screen, rows, encoder, kernel)
    return screen


def fill_screen(screen: Screen, rows: Tensor, encoder: Encoder, kernel: Any) -> None:
    """Round `rows` into the memory that a screen already has, a chunk at a time."""
    targets = screen.row_tensors
    for parts in _chunks(rows, encoder, kernel):
        for index, part in enumerate(parts):
            targets[index][: len(part)] = part
            targets[index] = targets[index][len(part) :]


def _chunks(rows: Tensor, encoder: Encoder, kernel: Any) -> Iterator[list[Tensor]]:
    """Successive pieces of `Screen.row_tensors`, each for whole tiles."""
    for chunk in rows.split(round_up(max(1, _CHUNK_VALUES[rows.device.type] // rows.shape[1]), ROW_TILE)):
        yield kernel.encode(encoder, chunk)


def padded(rounded: Rounded) -> Rounded:
    missing = -len(rounded.scale) % ROW_TILE
    if not missing:
        return rounded
    parts = [getattr(rounded, field.name) for field in fields(rounded)]
    return Rounded(*(torch.cat([part, part.new_zeros((missing, *part.shape[1:]))]) for part in parts))
