"""Times jobs against each other, in rounds."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise

import torch


def _turns(order: list[str], seconds: float, least: int = 3) -> Iterator[list[str]]:
    """The order of each round: `least` rounds, then more until `seconds` have passed, up to 500."""
    done, end = 0, time.perf_counter() + seconds
    while done < least or (time.perf_counter() < end and done < 500):
        yield order
        done, order = done + 1, order[1:] + order[:1]


def time_in_rounds(
    jobs: Mapping[str, Callable[[], object]], device: torch.device, seconds: float, least: int = 3
) -> dict[str, list[float]]:
    """Each job's seconds in each round. Taking turns spreads drift over all jobs, and evicts each job's cached data."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for order in _turns(list(jobs), seconds, least):
        for name in order:
            wait(device)
            start = time.perf_counter()
            jobs[name]()
            wait(device)
            times[name].append(time.perf_counter() - start)
    return times


def time_as_graphs(jobs: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, list[float]]:
    """`time_in_rounds` with CUDA graphs, which leave out the cost of launching from Python."""
    graphs = {name: torch.cuda.CUDAGraph() for name in jobs}
    for name, graph in graphs.items():
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            jobs[name]()
    times: dict[str, list[float]] = {name: [] for name in jobs}
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(jobs) + 1)]
    for order in _turns(list(jobs), seconds):
        graphs[order[-1]].replay()  # Keep the GPU busy while the round is queued.
        marks[0].record()
        for name, mark in zip(order, marks[1:], strict=True):
            graphs[name].replay()
            mark.record()
        marks[-1].synchronize()
        for name, (before, after) in zip(order, pairwise(marks), strict=True):
            times[name].append(before.elapsed_time(after) / 1e3)
    return times


def quartiles(values: Sequence[float]) -> tuple[float, float]:
    low, _, high = statistics.quantiles(values, n=4, method="inclusive")
    return low, high


def median_ratio(over: Sequence[float], under: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(over, under, strict=True))


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    threads = "1 thread" if torch.get_num_threads() == 1 else f"{torch.get_num_threads()} threads"
    return f"CPU ({torch.backends.cpu.get_cpu_capability()}, {threads}), torch {torch.__version__}"
