"""Finds what a model does to its logits after the head, by passing known values through the model's own code.

Configs name scales and soft caps in many ways, and a wrong guess would spoil the bounds.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_SMALL, _LARGE = 2.0**-10, 2.0**14
PROBES = 3


@dataclass(frozen=True)
class Transform:
    """A model's logit is `cap * tanh(scale * x / cap)`, or with no cap `scale * x`, for the head's output x."""

    scale: float = 1.0
    cap: float | None = None
    banned: tuple[int, ...] = ()  # Tokens that the model itself sets to -inf, or to a number that stands for it.

    def __call__(self, logits: Tensor) -> Tensor:
        """Apply the scale and the soft cap to `logits`, in place."""
        if self.scale != 1:
            logits *= self.scale
        if self.cap is not None:
            logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits


def probe_values(tokens: Tensor) -> Tensor:
    """[PROBES, len(tokens)] fp32 for the head to return: a small value, a large one, and a spread over both signs."""
    spread = (tokens * 37 % 241).float() / 2 - 60
    return torch.stack([torch.full_like(spread, _SMALL), torch.full_like(spread, _LARGE), spread])


def fit_transform(answers: Tensor) -> Transform | None:
    """Fit a `Transform` to `answers`, the model's [PROBES, V] logits for `probe_values`. None if none fits."""
    answers = answers.float().cpu()
    banned = (answers <= -1000).all(0)
    tokens = (~banned).nonzero()[:, 0]
    if not len(tokens):
        return None
    scale, large = answers[0, tokens[0]].item() / _SMALL, answers[1, tokens[0]].item()
    scale = 1.0 if math.isclose(scale, 1, rel_tol=1e-5) else scale
    cap = None if math.isclose(large, scale * _LARGE, rel_tol=1e-2) else abs(large)
    transform = Transform(scale, cap, tuple(banned.nonzero()[:, 0].tolist()))
    fits = torch.allclose(answers[:, tokens], transform(probe_values(tokens)), rtol=1e-2, atol=abs(scale) * _SMALL / 8)
    return transform if fits else None
