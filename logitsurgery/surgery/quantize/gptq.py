"""GPTQ for an output head: round one column at a time, and let the later columns make up for the error.

Textbook GPTQ weighs every row's error by the same hidden states. But a logit's error matters only where its token
is likely. So each row also pays for its error along the mean hidden state of the positions that predict it:

    error of row i = d' C d + PULL * (d . m_i)^2      d: the row's change, C: mean of h h', m_i: that mean state
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from logitsurgery.surgery.quantize.grid import Grid

DAMPING = 0.01
PULL = 1.0
_BLOCK = 64


@dataclass(frozen=True)
class Calibration:
    order: Tensor  # [H] columns, the most used first
    factor: Tensor  # [H, H] upper Cholesky factor of the inverse of C, in that order
    importance: Tensor  # [H] the cost of a column's rounding error, once later columns have made up for it
    token_states: Tensor  # [K, H] m_i
    positions: int

    @classmethod
    def from_moments(cls, second: Tensor, token_states: Tensor, positions: int) -> "Calibration":
        second = second.double()
        order = second.diagonal().argsort(descending=True, stable=True)
        # The median, because a few huge channels would drown all the others in a damping taken from the mean.
        damping = DAMPING * max(1, 8 * len(second) / positions) * second.diagonal().median().clamp(min=1e-12)
        damped = second[order][:, order] + damping * torch.eye(len(order), device=second.device)
        factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True).float()
        return cls(order, factor, factor.diagonal().pow(-2)[order.argsort()], token_states, positions)


def compensate(weight: Tensor, grid: Grid, calibration: Calibration, token_states: Tensor) -> Tensor:
    """Round [N, H] rows onto `grid` by GPTQ. Tensors are transposed inside, so that a column is contiguous."""
    order, factor = calibration.order, calibration.factor
    columns = weight.T[order].contiguous()  # [H, N]
    group_of = (order // (len(order) // grid.scale.shape[1])).tolist()
    step, zero = grid.step.T.contiguous(), grid.zero.T.contiguous()

    # With z = the errors in the factor's basis, the cost is |z|^2 + PULL * (z . lean)^2. Given the errors so far,
    # the best next error is therefore not zero, but `-gain * drift`.
    lean = factor @ token_states.T[order]  # [H, N]
    gain = PULL * lean / (1 + PULL * lean.square().flip(0).cumsum(0).flip(0))
    drift = torch.zeros_like(lean[0])  # [N], z . lean so far
    for start in range(0, len(order), _BLOCK):
        stop = min(start + _BLOCK, len(order))
        errors = torch.empty_like(columns[start:stop])
        for column in range(start, stop):
            done, pivot, group = column - start, factor[column, column], group_of[column]
            wanted = columns[column] - factor[start:column, column] @ errors[:done]
            columns[column] = grid.nearest(wanted + pivot * gain[column] * drift, step[group], zero[group])
            errors[done] = (wanted - columns[column]) / pivot
            drift += errors[done] * lean[column]
        columns[stop:] -= factor[start:stop, stop:].T @ errors
    return columns[order.argsort()].T.contiguous()
