"""What every kernel is given, and what it must do. M is the number of states, and V the head's rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from logitsurgery.runtime_patch.kernels.screen import Rounded, Screen

# A row is rescored unless its estimate lies this many standard deviations below the k-th best logit. A normal error
# is that large about once in a billion times.
SIGMAS = 6.0
# Seeds are the rows that are rescored first, to find a lower bound on the k-th best logit.
MOST_SEEDS = 2048
# The harm that estimates do to the distribution is added up in this many levels, each twice the one before.
LEVELS = 32

# A token's role in one step is a sum of these flags.
UNRANKED = 1  # The sampler will ban or change this logit, so it can't stand for one of the top k.
EXACT = 2  # Rescore it whatever its estimate.

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Estimates:
    values: Tensor  # [M, V padded to whole tiles] fp32. `certify` overwrites them.
    lengths: Tensor  # [M, 2] fp32. The lengths of each state's rest and of its lead, which scale the rows' errors.


@dataclass(frozen=True)
class Step:
    """One call of the head."""

    states: Tensor  # [M, H], contiguous
    rows: Tensor  # [V, H], the head's own weight, contiguous
    bias: Tensor | None  # [V]
    needs: Tensor  # [M, 3] fp32. Each state's top k, temperature and tolerance, as in `heads.demand.Need`.
    roles: Tensor | None  # [M, V] uint8. The states may share one row of it, through a stride of 0.
    seeds: int  # At least the largest top k, and at most `MOST_SEEDS`.
    scale: float  # The model goes on to compute `cap * tanh(scale * logit / cap)`.
    cap: float  # 0 if there is no cap.
    dtype: torch.dtype  # Of the logits.

    @property
    def groups(self) -> int:
        """Row i belongs to group `i % groups`, and only the best row of a group can be a seed."""
        return max(1024, 1 << (2 * self.seeds - 1).bit_length())

    @property
    def rounding(self) -> float:
        return rounding_of(self.dtype)


def rounding_of(dtype: torch.dtype) -> float:
    """Two logits this close, relative to their size, may come out as a tie, so both must be exact."""
    return max(2 * torch.finfo(dtype).eps, 1e-5)


def new_results(states: Tensor, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Empty tensors for what `Kernel.certify` returns."""
    batch = states.shape[0]
    return states.new_empty((batch, len(rows)), dtype=dtype), states.new_empty((batch,), dtype=torch.int32)


class Kernel:
    """To add a kernel, subclass this and list it in `choose.py`. `reference.py` defines what it must compute."""

    name: str
    device_type: str
    bits: int
    checked_batches: tuple[int, ...] = (3,)  # One batch size for each variant of the kernel's code.
    product_rounding = 1e-5  # The relative error of its product with the codes.

    def unavailable(self) -> str | None:
        """Why this kernel can't run on this machine, if it can't."""
        return None

    def pack(self, rounded: Rounded) -> tuple[Tensor, ...]:
        """Lay out whole tiles of rows. The results of successive calls are joined along their first dimension."""
        raise NotImplementedError

    def arrange(self, *packed: Tensor) -> tuple[Tensor, ...]:
        """Turn the joined results of `pack` into `Screen.packed`."""
        return packed

    def estimate(self, screen: Screen, states: Tensor, bias: Tensor | None) -> Estimates:
        raise NotImplementedError

    def certify(self, screen: Screen, estimates: Estimates, step: Step) -> tuple[Tensor, Tensor]:
        """Returns the [M, V] logits, and for each state the number of rows that were rescored."""
        raise NotImplementedError
