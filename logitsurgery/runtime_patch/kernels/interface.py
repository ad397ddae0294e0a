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

# Roles are found by letting the sampler edit a *probe*, whose logits all have this value. Any value would do, but a
# round number could make a bias and a penalty cancel out.
PROBE = 1.2837461

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Estimates:
    values: Tensor  # [M, V padded to whole tiles] fp32. `certify` overwrites them.
    lengths: Tensor  # [M, 2] fp32. The lengths of each state's rest and of its lead, which scale the rows' errors.
    workspace: Tensor | None = None  # Whatever else a kernel's `estimate` leaves for its `certify`.


@dataclass(frozen=True)
class Step:
    """One call of the head."""

    states: Tensor  # [M, H], contiguous
    rows: Tensor  # [V, H], the head's own weight, contiguous
    bias: Tensor | None  # [V]
    # The top k, temperature and tolerance of `heads.demand.Need`, for each state or once for all.
    needs: tuple[tuple[int, float, float], ...]
    seeds: int  # At least the largest top k, and at most `MOST_SEEDS`.
    scale: float  # The model goes on to compute `cap * tanh(scale * logit / cap)`.
    cap: float  # 0 if there is no cap.
    dtype: torch.dtype  # Of the logits.
    padding: int = 0  # The logits end with this many columns of zeros, for the rows that an engine pads its head with.
    standing: Tensor | None = None  # [V] uint8. The roles that tokens have for every state.
    edited: tuple[int, ...] = ()  # The states that have a mask or a penalty, in ascending order.
    probe: Tensor | None = None  # [len(edited), V] fp32, as the sampler left it. Each row is contiguous.
    rounds_to: torch.dtype | None = None  # A coarser dtype that the logits pass through on their way to the sampler.

    @property
    def groups(self) -> int:
        """Row i belongs to group `i % groups`, and only the best row of a group can be a seed."""
        return max(1024, 1 << (2 * self.seeds - 1).bit_length())

    @property
    def rounding(self) -> float:
        return rounding_of(self.rounds_to or self.dtype)

    @property
    def is_uniform(self) -> bool:
        """Whether one need serves every state, and either all of them or none are edited."""
        return len(self.needs) == 1 and len(self.edited) in (0, self.states.shape[0])

    def requests(self, pin_memory: bool = False) -> Tensor:
        """[M, 4] fp32 on the host: each state's top k, temperature and tolerance, and its row of the probe or -1."""
        needs = self.needs * (self.states.shape[0] // len(self.needs))
        values = [-1.0] * (4 * len(needs))
        values[0::4], values[1::4], values[2::4] = zip(*needs, strict=True)
        for row, state in enumerate(self.edited):
            values[4 * state + 3] = row
        table = torch.empty((len(needs), 4), dtype=torch.float32, device="cpu", pin_memory=pin_memory)
        table.numpy().reshape(-1)[:] = values  # Several times as fast as `torch.tensor`.
        return table

    def roles(self) -> Tensor:
        """[M, V] uint8. The native kernels work these out as they go, and never hold them all."""
        roles = self.states.new_zeros((len(self.states), len(self.rows)), dtype=torch.uint8)
        if self.probe is not None:
            roles[list(self.edited)] = roles_in(self.probe)
        return roles if self.standing is None else roles.bitwise_or_(self.standing)


def roles_in(probe: Tensor) -> Tensor:
    """A banned token is unranked. A token that was changed in any other way is also exact."""
    changed, possible = (probe != PROBE).view(torch.uint8), (probe != -torch.inf).view(torch.uint8)
    return (possible * EXACT).add_(UNRANKED).mul_(changed)


def rounding_of(dtype: torch.dtype) -> float:
    """Two logits this close, relative to their size, may come out as a tie, so both must be exact."""
    return max(2 * torch.finfo(dtype).eps, 1e-5)


def new_results(step: Step) -> tuple[Tensor, Tensor]:
    """Empty tensors for what `Kernel.certify` returns."""
    states, width = step.states, step.rows.shape[0] + step.padding
    batch = states.shape[0]
    return states.new_empty((batch, width), dtype=step.dtype), states.new_empty((batch,), dtype=torch.int32)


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
        """Lay out whole tiles of rows. `Screen.packed` joins the results of successive calls along dimension 0."""
        raise NotImplementedError

    def estimate(self, screen: Screen, step: Step) -> Estimates:
        raise NotImplementedError

    def certify(self, screen: Screen, estimates: Estimates, step: Step) -> tuple[Tensor, Tensor]:
        """Returns the [M, V + padding] logits, and for each state the number of rows that were rescored."""
        raise NotImplementedError
