"""Times a head's screens against the dense product at load, to find which is fastest at each batch size."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from logitsurgery.runtime_patch.heads.building import Option
from logitsurgery.runtime_patch.heads.stopwatch import Job, Times, best_times
from logitsurgery.runtime_patch.kernels.choose import certify, draw
from logitsurgery.runtime_patch.kernels.cost import typical_rescored
from logitsurgery.runtime_patch.kernels.interface import PROBE, Step
from logitsurgery.runtime_patch.kernels.noise import random_noise
from logitsurgery.runtime_patch.kernels.sampling import Sampling

BATCHES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
_ALWAYS_TIMED = 8  # Batches up to this size are timed even after _SECONDS have passed.
_SECONDS = 10.0  # After this long no larger batch is timed, and larger batches take the dense product.
_PATIENT_ROUNDS = 40
_MARGIN = 0.85  # Real text varies, so a screen must win by more than noise.
_DENSE, _PROBE_ONE, _PROBE_ALL = "dense", "probe one state", "probe every state"  # The timed jobs besides screens.


@dataclass(frozen=True)
class Timing:
    """What was measured at one batch size."""

    dense: Times
    screens: dict[str, Times]  # By the kernel's name.

    def __str__(self) -> str:
        named = {"the dense product": self.dense, **self.screens}
        return "; ".join(f"{name} took {times}" for name, times in named.items())


@dataclass(frozen=True)
class Choice:
    """What serves a step of up to `batch` states, if the step is too large for the previous choice in the table."""

    batch: int
    option: Option | None  # None stands for the dense product.
    # A step that ends in logits runs its masks and penalties on the probe, and the engine runs them again. If more
    # than `most_edited` states have any, the second run costs more than the screen saves.
    most_edited: int
    timing: Timing | None = None


Table = list[Choice]  # In rising order of batch size. Larger batches take the dense product.


def tune(
    options: Sequence[Option], product: Callable[[Tensor], Tensor], template: Step, runs_in_graph: bool
) -> tuple[Table, Table]:
    """Returns one table for steps that certify one token for each state, and one for those that certify a top k."""
    for_token: Table = []
    for_top_k: Table = []
    end = time.perf_counter() + _SECONDS
    for batch in BATCHES:
        if batch > _ALWAYS_TIMED and time.perf_counter() > end:
            break
        jobs = _jobs(options, product, replace(template, states=template.states[:batch]))
        choose = partial(_time_and_choose, batch, options, jobs, template.states.device, runs_in_graph)
        choices = choose(5 if batch <= _ALWAYS_TIMED else 2)
        if batch == 1 and not all(choice.option for choice in choices):
            # Retry, since a loss at one state would last for the whole process, and a machine is often busy at load.
            choices = choose(_PATIENT_ROUNDS)
        elif batch > 1 and (
            (choices[0].option and not for_token[-1].option) or (choices[1].option and not for_top_k[-1].option)
        ):
            choices = choose(5)  # A win that follows a loss may be noise.
        for_token.append(choices[0])
        for_top_k.append(choices[1])
    return for_token, for_top_k


def _time_and_choose(
    batch: int,
    options: Sequence[Option],
    jobs: dict[Hashable, Job],
    device: torch.device,
    runs_in_graph: bool,
    rounds: int,
) -> list[Choice]:
    times = best_times(jobs, jobs[_DENSE], device, rounds)
    return [_choose(batch, options, times, draws, runs_in_graph) for draws in (True, False)]


def _jobs(options: Sequence[Option], product: Callable[[Tensor], Tensor], step: Step) -> dict[Hashable, Job]:
    jobs: dict[Hashable, Job] = {_DENSE: partial(product, step.states)}
    for option in options:
        kernel, screen = option.kernel, option.screen
        jobs[kernel.name, True] = partial(draw, kernel, screen, _typical_draw(step))
        jobs[kernel.name, False] = partial(certify, kernel, screen, _typical_top_k(step, kernel.bits))
    for name, edited in ((_PROBE_ONE, 1), (_PROBE_ALL, len(step.states))):
        jobs[name] = partial(_penalize_probe, edited, len(step.rows), step.states.device)
    return jobs


def _penalize_probe(edited: int, vocab: int, device: torch.device) -> Tensor:
    """Imitate an engine's logits processor for timing, with the passes that a repetition penalty makes."""
    logits = torch.full((edited, vocab), PROBE, dtype=torch.float32, device=device)
    return torch.where(logits < 0, logits * 1.1, logits / 1.1)


def _typical_draw(step: Step) -> Step:
    device = step.states.device
    noise = random_noise(len(step.states), device, torch.Generator(device).manual_seed(0))
    return replace(step, samplings=(Sampling(top_k=20, top_p=0.9),), draws=True, noise=noise)


def _typical_top_k(step: Step, bits: int) -> Step:
    """`step` with random rows marked as edited, so that it rescores as many rows as a real step does."""
    batch, count, device = len(step.states), len(step.rows), step.states.device
    generator = torch.Generator("cpu").manual_seed(0)
    picks = torch.randint(count, (batch, typical_rescored(count, bits, draws=False)), generator=generator, device="cpu")
    picks[:, ::3] = picks[0, ::3].clone()  # Common tokens are rescored for every state.
    probe = torch.full((batch, count), PROBE, dtype=torch.float32, device=device).scatter_(1, picks.to(device), 0)
    return replace(step, edited=tuple(range(batch)), probe=probe)


def _choose(
    batch: int, options: Sequence[Option], times: dict[Hashable, Times], draws: bool, runs_in_graph: bool
) -> Choice:
    paid = {job: taken.paid(runs_in_graph) for job, taken in times.items()}
    timing = Timing(times[_DENSE], {option.kernel.name: times[option.kernel.name, draws] for option in options})
    fastest = min(options, key=lambda option: paid[option.kernel.name, draws])
    saved = _MARGIN * paid[_DENSE] - paid[fastest.kernel.name, draws]
    if saved < 0:
        return Choice(batch, None, 0, timing)
    one, every = paid[_PROBE_ONE], paid[_PROBE_ALL]
    if saved >= every:
        return Choice(batch, fastest, batch, timing)
    # The probe's time is taken to grow in a straight line from one state to all.
    most_edited = 0 if saved < one else 1 + math.floor((saved - one) / (every - one) * (batch - 1))
    return Choice(batch, fastest, most_edited, timing)
