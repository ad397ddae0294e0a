"""The engine's own head, as a rescued head sees it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from logitsurgery.errors import first_line
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.runtime_patch.kernels.interface import DTYPES

_SAMPLED_ROWS = 64


class NoGain(Exception):
    """Rescue can't help this model, which then serves on its own head. The message completes "..., because"."""


def describe_cause(cause: object) -> str:
    """Word a text, a NoGain or an unexpected error so that it can follow "because"."""
    if isinstance(cause, Exception) and not isinstance(cause, NoGain):
        return f"{type(cause).__name__} was raised ({first_line(cause)})"
    return str(cause)


@dataclass(frozen=True)
class DenseHead:
    """This process's share of the engine's head, which stays in place.

    The screen is built and rescored from its rows.
    """

    weight: Tensor  # [rows, H]. Engines may pad it with rows that belong to no token.
    bias: Tensor | None
    product: Callable[[Tensor], Tensor]  # The engine's own function from [M, H] states to [M, rows] logits.
    transform: Transform
    tokens: range  # The token of each real row.
    multiplies_by_weight: bool = False  # If not, `product` may use a copy that an edit of `weight` does not reach.
    rounds_to: torch.dtype | None = None  # Set if the engine rounds its product to this dtype before it adds the bias.
    # The engine's own function from [N, rows] logits to the sampler's, which shows how it rounds them. The default is
    # `transform`. The function is called once, as the screen is built.
    finish: Callable[[Tensor], Tensor] | None = None

    @property
    def rows(self) -> Tensor:
        return self.weight.detach()[: len(self.tokens)]

    @property
    def real_bias(self) -> Tensor | None:
        return None if self.bias is None else self.bias.detach()[: len(self.tokens)]

    def sampled_rows(self) -> Tensor:
        """The numbers of a few rows from all over the head."""
        places = torch.linspace(0, len(self.tokens) - 1, _SAMPLED_ROWS, dtype=torch.float64, device="cpu")
        return places.long().to(self.weight.device)

    def probe_state(self) -> Tensor:
        """A fixed [1, H] state with which to test the engine's product."""
        columns = torch.arange(self.weight.shape[1], dtype=torch.float32, device=self.weight.device)
        return (columns.square() + 1).sin()[None].to(self.weight.dtype)

    def finals(self, dtype: torch.dtype) -> Tensor | None:
        """The table `Step.finals`, on the host, for logits of `dtype`. None if nothing rounds after the head."""
        transform, device = self.transform, self.weight.device
        if dtype.itemsize != 2 or (transform.scale == 1 and transform.cap is None):
            return None
        allowed = set(self.tokens) - set(transform.banned) or self.tokens
        columns = torch.tensor(sorted(allowed), device=device) - self.tokens.start
        every_value = torch.arange(2**16, device=device).to(torch.int16).view(dtype)
        places = torch.arange(-(-len(every_value) // len(columns)) * len(columns), device=device).view(-1, len(columns))
        logits = every_value.new_zeros((len(places), len(self.weight)))
        logits[:, columns] = every_value[places % len(every_value)]
        return (self.finish or transform)(logits)[:, columns].flatten()[: len(every_value)].float().cpu()

    def checked_dtype(self, sample: Tensor | None = None) -> torch.dtype:
        """The dtype of the engine's logits. Raises NoGain unless they are the plain product with `weight`.

        `sample` holds the numbers of the rows to try. By default they come from all over the head.
        """
        if self.weight.dtype not in DTYPES or (self.bias is not None and self.bias.dtype not in DTYPES):
            raise NoGain(f"its head is stored as {self.weight.dtype}")
        if self.weight.ndim != 2 or not self.weight.is_contiguous() or not self.tokens:
            raise NoGain("its head is not held as plain rows")
        if not self.transform.scale > 0:
            raise NoGain(f"it scales its logits by {self.transform.scale}")
        state, sample = self.probe_state(), self.sampled_rows() if sample is None else sample
        logits = self.product(state)
        expected = self.rows[sample].float() @ state[0].float()
        if self.bias is not None:
            expected += self.bias[sample]
        size = float(expected.nan_to_num(0, 0, 0).abs().median())
        plain = logits.shape == (1, len(self.weight)) and logits.dtype in DTYPES
        if not plain or not torch.allclose(logits[0, sample].float(), expected, 0.02, 0.02 * size, equal_nan=True):
            raise NoGain("its logits are not the plain product with its head's weight")
        return logits.dtype
