"""What every kernel is given, and what it must do. M is the number of states, and V the head's rows.

A step estimates every logit, and then ends in one of two ways. `Kernel.draw` gives each state's token.
`Kernel.certify` gives logits whose top k are exact, for a caller that must run a sampler of its own.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from logitsurgery.runtime_patch.kernels.noise import Noise
from logitsurgery.runtime_patch.kernels.sampling import LARGEST_TOP_K, Sampling
from logitsurgery.runtime_patch.kernels.screen import Encoder, Rounded, Screen, padded

# A logit is taken to lie less than this many standard deviations above its estimate. A normal error is that large
# about once in a billion times.
SIGMAS = 6.0
# Seeds are the rows that are rescored first, to find a lower bound on the k-th best logit. Row i belongs to group
# `i % GROUPS`, and only the best row of a group can be a seed.
MOST_SEEDS, GROUPS = 2 * LARGEST_TOP_K, 1024
_LEAST_SEEDS = 8

# Masks, biases and penalties are found by letting the engine edit a *probe*, whose logits have this value. Any value
# would do, but a round number could make a bias and a penalty cancel out.
PROBE = 1.2837461
# In `certify`, a token's role is a sum of these flags.
UNRANKED = 1  # The sampler will ban or change this logit, so it can't stand for one of the top k.
EXACT = 2  # The token is rescored whatever its estimate.

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SAMPLING_FIELDS = 6  # `Sampling.numbers`, and the state's row of the probe.
NO_TOKEN = -1  # `Kernel.draw` may return NO_TOKEN for a state with a NaN or infinite logit, or no allowed token.


@dataclass(frozen=True)
class Estimates:
    values: Tensor  # [M, V padded to whole tiles] fp32. `certify` may overwrite them.
    lengths: Tensor  # [M, 2] fp32. The lengths of each state's rest and of its lead, which scale the rows' errors.
    workspace: Tensor | None = None  # Whatever else a kernel's `estimate` leaves for the end of the step.


@dataclass(frozen=True)
class Reading:
    """The estimates of some rows from one pass over a screen, for checks. Both fields are [M, rows] fp32."""

    values: Tensor
    sigma: Tensor  # The standard deviation of each estimate's error.


@dataclass(frozen=True)
class Step:
    """One call of the head."""

    states: Tensor  # [M, H], contiguous
    rows: Tensor  # [V, H], the head's own weight, contiguous
    bias: Tensor | None  # [V]
    samplings: tuple[Sampling, ...]  # One for each state, or one for them all.
    scale: float  # The *final* logit, which the sampler is given, is `cap * tanh(scale * logit / cap)`.
    cap: float  # 0 if there is no cap.
    dtype: torch.dtype  # Of the logits.
    padding: int = 0  # The logits end with this many columns of zeros, for the rows that an engine pads its head with.
    banned: Tensor | None = None  # [V padded to whole tiles] uint8: 1 for each token that the model itself bans.
    edited: tuple[int, ...] = ()  # The states that have a mask, a bias or a penalty, in ascending order.
    # [len(edited), V] fp32, as the engine's edits left it. Each row is contiguous. A banned token has -inf, and an
    # untouched token PROBE. Any other value is rescored by `certify`, and is taken for the final logit by `draw`.
    probe: Tensor | None = None
    rounds_to: torch.dtype | None = None  # The model rounds its product to this dtype, and then adds the bias in it.
    finals: Tensor | None = None  # [65536] fp32: the final logit for each 16-bit logit, as the model rounds it.
    draws: bool = False  # Whether the step ends in `Kernel.draw`.
    noise: Noise | None = None  # For `draw`, unless every state is greedy.

    @property
    def seeds(self) -> int:
        top_k = max(sampling.top_k for sampling in self.samplings)
        return min(top_k + _LEAST_SEEDS if self.draws else max(_LEAST_SEEDS, 2 * top_k), MOST_SEEDS)

    @property
    def rounding(self) -> float:
        return rounding_of(self.rounds_to or self.dtype)

    @property
    def is_uniform(self) -> bool:
        """Whether one sampling serves every state, and either all of them or none are edited."""
        return len(self.samplings) == 1 and len(self.edited) in (0, self.states.shape[0])

    def sampling_of(self, state: int) -> Sampling:
        return self.samplings[state % len(self.samplings)]

    def sampling_table(self, pin_memory: bool = False) -> Tensor:
        """[M, SAMPLING_FIELDS] fp32 on the host. A state with no row of the probe has -1 there."""
        shape = (self.states.shape[0], SAMPLING_FIELDS)
        table = torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=pin_memory)
        values = table.numpy()  # Filling this is several times as fast as `torch.tensor`.
        values[:] = [(*sampling.numbers, -1) for sampling in self.samplings]
        if self.edited:
            values[self.edited, -1] = range(len(self.edited))
        return table

    def roles(self) -> Tensor:
        """Each token's flags UNRANKED and EXACT, [M, V] uint8. The native kernels compute them on the fly."""
        roles = self.states.new_zeros((len(self.states), len(self.rows)), dtype=torch.uint8)
        if self.probe is not None:
            roles[list(self.edited)] = roles_in(self.probe)
        return roles if self.banned is None else roles.bitwise_or_(self.banned[: len(self.rows)] * UNRANKED)


@dataclass(frozen=True)
class Drawn:
    """What `Kernel.draw` returns. Each field is [M]."""

    tokens: Tensor  # int64
    logits: Tensor  # fp32: each token's final logit, after any edit.
    rescored: Tensor  # int32: the number of rows that were rescored.


def roles_in(probe: Tensor) -> Tensor:
    """The flags of each token in a probe: UNRANKED if it is banned, and also EXACT if it was changed otherwise."""
    changed, possible = (probe != PROBE).view(torch.uint8), (probe != -torch.inf).view(torch.uint8)
    return (possible * EXACT).add_(UNRANKED).mul_(changed)


def rounding_of(dtype: torch.dtype) -> float:
    """The relative distance within which two logits of `dtype` may round to a tie, so that both must be exact."""
    return max(2 * torch.finfo(dtype).eps, 1e-5)


def new_logits(step: Step) -> tuple[Tensor, Tensor]:
    """Empty tensors for what `Kernel.certify` returns."""
    states, width = step.states, step.rows.shape[0] + step.padding
    batch = states.shape[0]
    return states.new_empty((batch, width), dtype=step.dtype), states.new_empty((batch,), dtype=torch.int32)


def new_drawn(step: Step) -> Drawn:
    shape = step.states.shape[:1]
    return Drawn(*(step.states.new_empty(shape, dtype=dtype) for dtype in (torch.int64, torch.float32, torch.int32)))


class Kernel:
    """The base of every kernel.

    To add one, subclass it and list it in `choose.py`. `reference.py` defines its results.
    """

    name: str
    device_type: str
    bits: int
    checked_batches: tuple[int, ...] = (3,)  # One batch size for each variant of the kernel's code.
    product_rounding = 1e-5  # The relative error of the kernel's product with the codes.

    def unavailable(self) -> str | None:
        """Why the kernel can't run on this machine, or None."""
        return None

    def cannot_draw(self, sampling: Sampling) -> str | None:
        """Why `draw` can't serve a request with these settings, or None."""
        if sampling.has_top_p_of_all:
            return f"the {self.name} kernel needs a top_k that comes before top_p"
        return f"it has a top_k above {LARGEST_TOP_K}" if sampling.top_k > LARGEST_TOP_K else None

    def encode(self, encoder: Encoder, rows: Tensor) -> list[Tensor]:
        """Quantize `rows` into the next pieces of `Screen.row_tensors`, padded to whole tiles."""
        rounded = padded(encoder.round(rows, self.bits))
        return [rounded.scale, rounded.lead_scale, rounded.error, *self.pack(rounded)]

    def pack(self, rounded: Rounded) -> tuple[Tensor, ...]:
        """Lay out whole tiles of rows. `Screen.packed` joins the results of successive calls along dimension 0."""
        raise NotImplementedError

    def estimate(self, screen: Screen, step: Step) -> Estimates:
        raise NotImplementedError

    def certify(self, screen: Screen, estimates: Estimates, step: Step) -> tuple[Tensor, Tensor]:
        """Returns the [M, V + padding] logits, and for each state the number of rows that were rescored."""
        raise NotImplementedError

    def fill_probe(self, step: Step) -> None:
        """Replace each NaN in `step.probe` by that token's final logit, before the engine edits the probe."""
        raise NotImplementedError

    def draw(self, screen: Screen, step: Step) -> Drawn:
        """Run one whole step: estimate, rescore, and draw each state's token."""
        raise NotImplementedError
