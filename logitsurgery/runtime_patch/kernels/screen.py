"""Builds a screen: a copy of a head in two or four bits a weight, with the size of each row's rounding error.

Rows and states are first moved into a basis that leaves their product unchanged. Its 16 *lead* directions are those in
which the rows vary most, and are kept in 8 bits. The *rest* are mixed by a seeded random rotation. That rotation is
what makes a row's rounding error a near-normal variable of known spread, whatever the state.
"""

from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SEED = 0
LEAD = 16
ROW_TILE = 64  # Every kernel works on whole tiles of rows, so a screen is padded to a multiple of this.
COLUMN_TILE = 16
_CHUNK_VALUES = 1 << 20  # A screen is built this many weights at a time, which bounds the memory that it needs.
# The distance between two codes, as a share of the row's RMS. These are the best uniform steps for normal values.
_STEP = {2: 0.996, 4: 0.335}
# Rounding a state to 8 bits adds an error of about this share of the row's RMS.
_STATE_ROUNDING = 0.012
# The 4-bit products return bf16. Its relative error is spread over the six sigmas of the bound.
_BF16_ROUNDING = 2**-8 / 6


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Basis:
    """Moves a state into the screen's basis. D is the number of rest directions, padded with zero rows."""

    lead: Tensor  # [LEAD + 1, H] fp32. The lead directions, and last the head's mean row.
    rest: Tensor  # [D, H] int8
    rest_scale: Tensor  # [D] fp32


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
    scale: Tensor  # [N], as in `Rounded`
    lead_scale: Tensor
    error: Tensor

    def tensors(self) -> list[Tensor]:
        basis = self.basis
        return [basis.lead, basis.rest, basis.rest_scale, self.scale, self.lead_scale, self.error, *self.packed]

    @classmethod
    def of_tensors(cls, tensors: list[Tensor]) -> "Screen":
        return cls(Basis(*tensors[:3]), tuple(tensors[6:]), *tensors[3:6])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())


def screen_bytes(rows: int, hidden_size: int, bits: int = 2) -> int:
    """The size of a screen, worked out from the head's shape alone."""
    rest = round_up(hidden_size - _lead_count(hidden_size), COLUMN_TILE)
    codes = rest // 4 if bits == 2 else round_up(rest, 64) // 64 * 36
    basis = (LEAD + 1) * hidden_size * 4 + rest * (hidden_size + 4)
    return round_up(rows, ROW_TILE) * (codes + LEAD + 8) + basis


def _lead_count(hidden_size: int) -> int:
    return min(LEAD, hidden_size // 2)


class Encoder:
    """Finds the basis of a head, and rounds rows in it."""

    def __init__(self, rows: Tensor) -> None:
        hidden_size = rows.shape[1]
        self.lead_count = _lead_count(hidden_size)
        self.mean, covariance = _moments(rows)
        directions = _balanced_directions(covariance)
        lead = directions[: self.lead_count].float()
        rest = _rotation(hidden_size - self.lead_count).to(rows.device) @ directions[self.lead_count :]
        rest_scale = (rest.abs().amax(1, keepdim=True) / 127).float()
        rest = (rest / rest_scale).round()
        # Rows go through the inverse of the matrix as it was rounded, so that rounding it costs no accuracy.
        self.inverse = torch.linalg.inv(torch.cat([lead.double(), rest * rest_scale])).float()
        self.padding = -len(rest) % COLUMN_TILE
        self.basis = Basis(
            torch.cat([F.pad(lead, (0, 0, 0, LEAD - len(lead))), self.mean[None]]),
            F.pad(rest, (0, 0, 0, self.padding)).to(torch.int8).contiguous(),
            F.pad(rest_scale[:, 0], (0, self.padding)),
        )

    def round(self, rows: Tensor, bits: int) -> Rounded:
        moved = (rows.float() - self.mean) @ self.inverse
        # A row with a NaN or an infinity gets an infinite error below, so that it is always rescored.
        broken = ~moved.abs().amax(1).isfinite()
        moved.masked_fill_(broken[:, None], 0)
        lead, rest = moved[:, : self.lead_count], moved[:, self.lead_count :]
        codes, scale, error = _round_rest(rest, bits)
        lead = F.pad(lead, (0, LEAD - self.lead_count))
        lead_scale = _bf16_above(lead.abs().amax(1) / 127)
        lead_codes = (lead / lead_scale[:, None]).nan_to_num_(0).round_().clamp_(-127, 127).to(torch.int8)
        error = _bf16_above(error).masked_fill_(broken, torch.inf)
        return Rounded(F.pad(codes, (0, self.padding)), lead_codes, scale, lead_scale, error)


def _moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the covariance of a sample of the rows. They decide only the speed, never a logit."""
    hidden_size = rows.shape[1]
    sample = rows[:: max(1, len(rows) // max(16384, 8 * hidden_size))]
    chunks = sample.split(max(256, _CHUNK_VALUES // hidden_size))
    lengths = torch.cat([chunk.float().nan_to_num(0, 0, 0).norm(dim=1) for chunk in chunks])
    longest = 4 * lengths.quantile(0.9)

    def tamed(chunk: Tensor) -> Tensor:
        """One huge row would otherwise move the mean, and so add to every other row's error."""
        chunk = chunk.float().nan_to_num(0, 0, 0)
        return chunk * (longest / chunk.norm(dim=1, keepdim=True)).nan_to_num(0).clamp(max=1)

    mean = torch.stack([tamed(chunk).sum(0) for chunk in chunks]).sum(0) / len(sample)
    covariance = mean.new_zeros((hidden_size, hidden_size))
    for chunk in chunks:
        centred = tamed(chunk) - mean
        covariance.addmm_(centred.T, centred, alpha=1 / len(sample))
    return mean, covariance


def _balanced_directions(covariance: Tensor) -> Tensor:
    """[H, H] fp64: the principal directions, largest first, each scaled by the fourth root of its variance.

    That shares a direction's size evenly between rows and states, which gives a smaller error than whitening does.
    """
    variances, vectors = torch.linalg.eigh(covariance.double().nan_to_num(0, 0, 0))
    variances = (variances / variances[-1]).nan_to_num(1)
    # Directions in which the rows hardly vary get a floor, or else the inverse would be ill-conditioned.
    variances = variances.clamp(min=(1e-3 * variances.median()).clamp(min=1e-8))
    return (vectors * variances**0.25).T.flip(0)


def _rotation(size: int) -> Tensor:
    """A uniformly random rotation. It is drawn on the CPU, so that every device gets the same one."""
    generator = torch.Generator("cpu").manual_seed(SEED)
    orthogonal, triangular = torch.linalg.qr(
        torch.randn(size, size, generator=generator, device="cpu", dtype=torch.float32)
    )
    return (orthogonal * triangular.diagonal().sign()).double()


def _round_rest(rest: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the codes, the scale and the error of `Rounded`."""
    count, half = rest.shape[1], 2 ** (bits - 1)
    largest = rest.abs().amax(1).clamp(min=torch.finfo(torch.float32).tiny)
    rest = rest / largest[:, None]  # The squares below can now neither overflow nor vanish.
    length = rest.norm(dim=1)
    rms = length / count**0.5
    steps = (rest / (_STEP[bits] * rms).clamp(min=1e-6)[:, None]).floor_().clamp_(-half, half - 1).add_(0.5)
    # This scale makes the error orthogonal to the row, so the estimate is unbiased (Gao and Long's RaBitQ).
    scale = length.square() / torch.linalg.vecdot(steps, rest).clamp(min=1e-6)
    error = rest.addcmul_(steps, scale[:, None], value=-1).norm(dim=1) / max(1, count - 1) ** 0.5
    error = torch.hypot(error, _STATE_ROUNDING * rms)
    if bits == 4:
        error = torch.hypot(error, _BF16_ROUNDING * length)
    return steps.add_(half - 0.5).to(torch.uint8), scale * largest, error * largest


def _bf16_above(values: Tensor) -> Tensor:
    """Rounds up, because a bound must not shrink."""
    return (values * (1 + 2**-8)).bfloat16()


def build_screen(rows: Tensor, encoder: Encoder, kernel: Any) -> Screen:
    """Round all of `rows`, a chunk at a time, into the layout of a `Kernel`."""
    padded_count = round_up(len(rows), ROW_TILE)
    step = round_up(max(1, _CHUNK_VALUES // rows.shape[1]), 8 * ROW_TILE)
    whole: list[Tensor] = []
    for start in range(0, len(rows), step):
        rounded = _padded(encoder.round(rows[start : start + step], kernel.bits))
        count = len(rounded.scale)
        parts = [rounded.scale, rounded.lead_scale, rounded.error, *kernel.pack(rounded)]
        if not whole:
            whole = [part.new_empty((len(part) * padded_count // count, *part.shape[1:])) for part in parts]
        for tensor, part in zip(whole, parts, strict=True):
            first = start * len(part) // count  # A packed part may hold several rows in each of its own.
            tensor[first : first + len(part)] = part
    return Screen(encoder.basis, kernel.arrange(*whole[3:]), *whole[:3])


def _padded(rounded: Rounded) -> Rounded:
    missing = -len(rounded.scale) % ROW_TILE
    if not missing:
        return rounded
    parts = [getattr(rounded, field.name) for field in fields(rounded)]
    return Rounded(*(torch.cat([part, part.new_zeros((missing, *part.shape[1:]))]) for part in parts))
