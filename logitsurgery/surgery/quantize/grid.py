"""The values that a scheme can store for a block of rows, and rounding onto them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logitsurgery.surgery.checkpoint.schemes import Scheme

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SHRINKS = (0.95, 0.9, 0.85, 0.8, 0.75, 0.7)


@dataclass(frozen=True)
class Grid:
    scheme: Scheme
    scale: Tensor  # [N, groups] fp32, holding values that the stored dtype has exactly
    zero: Tensor  # [N, groups]
    global_scale: Tensor | None  # Only nvfp4 has a global scale, and then a step is scale / global_scale.

    @property
    def step(self) -> Tensor:
        return self.scale if self.global_scale is None else self.scale / self.global_scale

    def nearest(self, values: Tensor, step: Tensor, zero: Tensor) -> Tensor:
        """The storable value nearest to each of `values`. Written by hand for speed: GPTQ calls it for every column."""
        scaled = values / step
        if self.scheme.type == "int":
            limit = 2 ** (self.scheme.bits - 1)
            return (scaled.add_(zero).round_().clamp_(-limit, limit - 1) - zero) * step
        if self.scheme.bits == 8:
            return scaled.clamp_(-448, 448).to(torch.float8_e4m3fn).float() * step
        levels = torch.tensor(_FP4, device=values.device)
        return levels[torch.bucketize(scaled.abs(), (levels[1:] + levels[:-1]) / 2)] * scaled.sign() * step


def fit_grid(
    weight: Tensor, scheme: Scheme, dtype: torch.dtype, global_scale: Tensor | None, importance: Tensor | None = None
) -> Grid:
    """Fit scales to each group's range. With `importance` ([H]), fit them to the clipped range with the least error."""
    groups = weight.unflatten(1, (-1, scheme.group_size or weight.shape[1]))
    low, high = groups.amin(-1), groups.amax(-1)
    arguments = scheme.to_library().weights
    best = _grid_for(low, high, scheme, arguments, dtype, global_scale)
    if importance is None or scheme.bits > 4:
        return best

    def error(grid: Grid) -> Tensor:
        rounded = grid.nearest(groups, grid.step[..., None], grid.zero[..., None])
        return rounded.sub_(groups).square_().mul_(importance.view(groups.shape[1:])).sum(-1)

    least = error(best)
    for shrink in _SHRINKS:
        grid = _grid_for(low * shrink, high * shrink, scheme, arguments, dtype, global_scale)
        found = error(grid)
        better = found < least
        best = Grid(scheme, grid.scale.where(better, best.scale), grid.zero.where(better, best.zero), global_scale)
        least = torch.minimum(found, least)
    return best


def _grid_for(
    low: Tensor, high: Tensor, scheme: Scheme, arguments: Any, dtype: torch.dtype, global_scale: Tensor | None
) -> Grid:
    from compressed_tensors.quantization.utils import calculate_qparams

    scale, zero = calculate_qparams(low, high, arguments, global_scale)
    if global_scale is None:
        scale = scale.clamp(min=torch.finfo(dtype).tiny).to(dtype)
    return Grid(scheme, scale.float(), zero.float(), global_scale)
