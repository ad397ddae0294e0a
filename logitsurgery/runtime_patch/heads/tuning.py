"""Times a head's screens against the dense product at load, to find which is fastest at each batch size."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from logitsurgery.runtime_patch.heads.demand import TOLERANCE
from logitsurgery.runtime_patch.kernels.choose import run
from logitsurgery.runtime_patch.kernels.interface import EXACT, Kernel, Step
from logitsurgery.runtime_patch.kernels.screen import Screen

BATCHES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
_ALWAYS_TIMED = 8  # Batches up to this size are timed however long that takes.
_SECONDS = 10.0  # After this long no larger batch is timed, and those take the dense product.
_PATIENT_ROUNDS = 40
_DENSE = (-1, -1)  # The dense product's job. Every other job is named by its table and its option.
_MARGIN = 0.85  # Real text varies, so a screen must win by more than noise.
# For the full contract on real models, a 2-bit screen rescored about 3,000 rows a state, and a 4-bit one about 800.
_RESCORED = {2: 3000, 4: 800}


@dataclass(frozen=True)
class Option:
    kernel: Kernel
    screen: Screen


# For each batch size that was timed, in rising order, the fastest option. Larger batches take the dense product.
Table = list[tuple[int, Option]]


def peaked_states(template: Step, batch: int, mean: Tensor) -> Tensor:
    """[batch, H] states that each favour one token, as real states do. `mean` is the head's mean row."""
    rows = template.rows
    sample = rows[:: max(1, len(rows) // 1024)].float().nan_to_num(0, 0, 0) - mean
    # Rows that are long, but no outliers, give the clearest peak.
    by_length = sample.norm(dim=1).argsort()[len(sample) * 6 // 10 : len(sample) * 9 // 10 + 1]
    chosen = sample[by_length[torch.arange(batch, device=rows.device) % len(by_length)]]
    peak = min(30.0, template.cap or math.inf) / template.scale
    states = chosen * (peak / chosen.square().sum(1, keepdim=True)).nan_to_num(0, 0, 0)
    return states.clamp(-1e4, 1e4).to(rows.dtype)


def tune(options: Sequence[Option], product: Callable[[Tensor], Tensor], template: Step) -> tuple[Table, Table]:
    """Returns one table for steps that need only their best token, and one for all other steps."""
    tables: tuple[Table, Table] = ([], [])
    winning, end = [True, True], time.perf_counter() + _SECONDS
    for batch in BATCHES:
        if not any(winning) or (batch > _ALWAYS_TIMED and time.perf_counter() > end):
            break
        states = template.states[:batch]
        jobs: dict[tuple[int, int], Callable[[], object]] = {_DENSE: partial(product, states)}
        for which in (which for which in (0, 1) if winning[which]):
            for index, option in enumerate(options):
                step = _typical_step(replace(template, states=states), option.kernel.bits, is_full=bool(which))
                jobs[which, index] = partial(run, option.kernel, option.screen, step)
        seconds = _best_times(jobs, states.device, rounds=5 if batch <= _ALWAYS_TIMED else 2)
        if batch == 1 and _any_is_too_slow(seconds):
            # A loss here would last for the life of the process, and a machine is often busy while a model loads.
            seconds = _best_times(jobs, states.device, rounds=_PATIENT_ROUNDS)
        for which in (which for which in (0, 1) if winning[which]):
            fastest, index = min((seconds[which, index], index) for index in range(len(options)))
            winning[which] = fastest <= _MARGIN * seconds[_DENSE]
            if winning[which]:
                tables[which].append((batch, options[index]))
    return tables


def _any_is_too_slow(seconds: dict[tuple[int, int], float]) -> bool:
    return any(taken > _MARGIN * seconds[_DENSE] for job, taken in seconds.items() if job != _DENSE)


def _typical_step(step: Step, bits: int, is_full: bool) -> Step:
    """There are no real states at load. So roles make made-up ones rescore as many rows as real ones do."""
    batch, count, device = len(step.states), len(step.rows), step.states.device
    needs = torch.tensor([[1, 1, TOLERANCE if is_full else math.inf]] * batch, dtype=torch.float32, device=device)
    if not is_full:
        return replace(step, needs=needs, roles=None if step.roles is None else step.roles[:batch])
    generator = torch.Generator("cpu").manual_seed(0)
    picks = torch.randint(
        count, (batch, max(_RESCORED[bits], _RESCORED[bits] * count // 150_000)), generator=generator, device="cpu"
    )
    picks[:, ::3] = picks[0, ::3].clone()  # Common tokens are rescored for every state.
    roles = torch.zeros((batch, count), dtype=torch.uint8, device=device).scatter_(1, picks.to(device), EXACT)
    roles = roles if step.roles is None else roles | step.roles[:1]
    return replace(step, needs=needs, roles=roles, seeds=max(step.seeds, 40))


def _best_times(
    jobs: dict[tuple[int, int], Callable[[], object]], device: torch.device, rounds: int
) -> dict[tuple[int, int], float]:
    """The jobs take turns, which evicts their caches. On a GPU several calls are queued, as in a running engine."""
    calls = 4 if device.type == "cuda" else 1
    best = dict.fromkeys(jobs, math.inf)
    for _ in range(rounds):
        for key, job in jobs.items():
            _wait(device)
            start = time.perf_counter()
            for _ in range(calls):
                job()
            _wait(device)
            best[key] = min(best[key], time.perf_counter() - start)
    return best


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
