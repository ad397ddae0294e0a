"""The CPU's screen: two bits a weight, in two *planes* of one bit each. Defines what the CPU kernel computes.

A step reads the first plane of every row, and the second only for the rows that the first can't rule out. Each reading
has an estimate and an error of its own.
"""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from logitsurgery.runtime_patch.kernels import reference
from logitsurgery.runtime_patch.kernels.basis import Basis
from logitsurgery.runtime_patch.kernels.interface import Reading
from logitsurgery.runtime_patch.kernels.screen import ROW_TILE, Encoder, Screen, round_rest

# A token can be lost to either plane's bound. Widening both by this factor keeps the total chance that of SIGMAS.
SIGMAS_FOR_EACH_PLANE = 1.02
ERROR_STEPS, BROKEN = 400, 255  # An error is stored in steps of 1/ERROR_STEPS of its scale. BROKEN stands for infinity.
STATE_ROUNDING = 0.045  # The errors allow for a state that has lost this share of its length to rounding.
_SUMMED = 32  # The kernel adds up the table entries of this many columns in one byte.
_TILE = 64


@dataclass(frozen=True)
class Planes:
    """N rows in the screen's basis. `scales` and `errors` have a column for the first plane, and one for both."""

    codes: Tensor  # [N, D] uint8 from 0 to 3. The high bit is the first plane.
    lead_codes: Tensor  # [N, LEAD] int8
    lead_scale: Tensor  # [N] bf16
    scales: Tensor  # [N, 2] bf16. A weight is `(high bit - 0.5) * scale`, or `(code - 1.5) * scale`.
    errors: Tensor  # [N, 2] uint8


def round_to_planes(encoder: Encoder, rows: Tensor) -> Planes:
    rest, lead_codes, lead_scale = encoder.split(rows)
    is_broken = ~(rest.sum(1) * 0 + lead_scale).isfinite()
    scales, errors = [], []
    for bits, values in ((1, rest.clone()), (2, rest)):
        codes, scale, error = round_rest(values, bits, STATE_ROUNDING, torch.bfloat16)
        steps = (error / scale.float() * ERROR_STEPS).nan_to_num(0, BROKEN).ceil_().clamp_(max=BROKEN)
        is_broken |= ~(scale + error).isfinite()
        scales.append(scale)
        errors.append(steps.to(torch.uint8))
    return Planes(
        codes,
        lead_codes,
        lead_scale.masked_fill_(is_broken, 0),
        torch.stack(scales, 1).masked_fill_(is_broken[:, None], 0),
        torch.stack(errors, 1).masked_fill_(is_broken[:, None], BROKEN),
    )


def pack(planes: Planes) -> list[Tensor]:
    """`Screen.row_tensors`, padded to whole tiles. The last three are:

    - The first plane, [N / 64, D / 8, 64]. Byte j of a row holds its columns from 8 j on. A tile's rows lie in the
      order 0, 32, 1, 33 and so on, so that the two bytes of each 16-bit lane come apart into runs of rows.
    - The lead codes, [N / 64, LEAD, 64].
    - The second plane, [N, D / 8 + 3]. Bit i of byte j is column i D / 8 + j. The scale and the error come last.
    """
    missing = -len(planes.codes) % ROW_TILE
    parts = (getattr(planes, field.name) for field in fields(planes))
    planes = Planes(*(torch.cat([part, part.new_zeros((missing, *part.shape[1:]))]) for part in parts))
    first = _bytes_of((planes.codes >> 1).unflatten(1, (-1, 8)).unbind(2))
    second = _bytes_of((planes.codes & 1).unflatten(1, (8, -1)).unbind(1))
    return [
        planes.scales[:, 0],
        planes.lead_scale,
        planes.errors[:, 0],
        first.unflatten(0, (-1, 2, _TILE // 2)).permute(0, 3, 2, 1).flatten(2),
        planes.lead_codes.unflatten(0, (-1, _TILE)).transpose(1, 2),
        torch.cat([second, planes.scales[:, 1].clone().view(torch.uint8).view(-1, 2), planes.errors[:, 1:]], 1),
    ]


def _bytes_of(bits: tuple[Tensor, ...]) -> Tensor:
    packed = bits[0].clone()
    for place, bit in enumerate(bits[1:], 1):
        packed |= bit << place
    return packed


def stored_sigmas(screen: Screen, lengths: Tensor, rows: Tensor) -> list[Tensor]:
    """For each of the two passes, the [M, rows] standard deviations that the screen's stored errors give."""
    terms = screen.packed[2][rows, -3:]
    second_scale = terms[:, :2].clone().view(torch.bfloat16)[:, 0]
    readings = ((screen.scale[rows], screen.error[rows]), (second_scale, terms[:, 2]))
    return [_sigma(scale, steps, screen.lead_scale[rows], lengths) for scale, steps in readings]


def _sigma(scale: Tensor, steps: Tensor, lead_scale: Tensor, lengths: Tensor) -> Tensor:
    error = (steps * scale.float() / ERROR_STEPS).masked_fill(steps == BROKEN, torch.inf)
    return reference.sigma_of(error, lead_scale, lengths)


def readings(basis: Basis, planes: Planes, states: Tensor) -> list[Reading]:
    """The estimates from the first plane and from both, without the bias."""
    moved = reference.move(basis, states, _step_of)
    lengths = moved.lengths
    lengths[:, 0] = torch.maximum(lengths[:, 0], moved.step[:, 0] * moved.lost / STATE_ROUNDING)
    found = []
    for at, weights in enumerate(((planes.codes >> 1) - 0.5, planes.codes - 1.5)):
        scale, products = planes.scales[:, at], moved.codes @ weights.float().T
        values = reference.combine(moved, products, planes.lead_codes, scale, planes.lead_scale)
        found.append(Reading(values, _sigma(scale, planes.errors[:, at], planes.lead_scale, lengths)))
    return found


def _step_of(rest: Tensor) -> Tensor:
    """[M, 1] the least step at which a state's table entries add up within a byte, and those bytes within 16 bits.

    The tables hold exact sums of codes. So all of their rounding is the state's, which the errors allow for.
    """
    sizes = rest.abs()
    for_byte = sizes.unflatten(1, (-1, _SUMMED)).sum(2).amax(1) / (254 - _SUMMED / 2)
    for_total = sizes.sum(1) / (65000 - rest.shape[1] / 2)
    return torch.stack([for_byte, for_total, sizes.amax(1) / 127]).amax(0)[:, None]
