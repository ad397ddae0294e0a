"""Times a few jobs at load, by the wall clock and, on a GPU, by the device's clock."""

import math
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

Job = Callable[[], object]
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Times:
    """The seconds that one call takes."""

    wall: float  # From the call until its result is ready, which includes the host's work of launching it.
    device: float | None  # The time for which the call occupies a GPU whose queue is never empty. None on a CPU.

    def paid(self, runs_in_graph: bool) -> float:
        """The time that an engine pays: device time inside a CUDA graph, and otherwise wall time, launches included."""
        return self.device if runs_in_graph and self.device is not None else self.wall

    def __str__(self) -> str:
        if self.device is None:
            return f"{1e6 * self.wall:,.0f} us"
        return f"{1e6 * self.device:,.0f} us on the device and {1e6 * self.wall:,.0f} us by the wall clock"


def best_times(jobs: Mapping[Key, Job], filler: Job, device: torch.device, rounds: int) -> dict[Key, Times]:
    """Each job's best time. Jobs take turns, which evicts their caches. `filler` is any job that keeps the GPU busy."""
    wall, on_device = dict.fromkeys(jobs, math.inf), dict[Key, float]()
    for _ in range(rounds):
        for key, job in jobs.items():
            wall[key] = min(wall[key], _wall_seconds(job, device))
            if device.type == "cuda":
                on_device[key] = min(on_device.get(key, math.inf), _device_seconds(job, filler, device))
    return {key: Times(wall[key], on_device.get(key)) for key in jobs}


def _wall_seconds(job: Job, device: torch.device) -> float:
    _wait(device)
    start = time.perf_counter()
    job()
    _wait(device)
    return time.perf_counter() - start


def _device_seconds(job: Job, filler: Job, device: torch.device) -> float:
    """Queue the job between two events, behind so much other work that the device never waits for the host.

    A CUDA graph would do as well, but capturing one is not safe inside the memory pool that an engine loads into. If
    the host can't get ahead, the result includes some of its time.
    """
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for fillers in (2, 8, 32, 128):
        for _ in range(fillers):
            filler()
        start.record(stream)
        job()
        end.record(stream)
        host_was_ahead = not start.query()
        end.synchronize()
        if host_was_ahead:
            break
    return start.elapsed_time(end) / 1e3


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
