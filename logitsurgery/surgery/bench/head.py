"""Times the head alone, scatter included. It needs only torch: `python -m logitsurgery.surgery.bench.head`."""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from logitsurgery.runtime_patch.format.marker import Marker, RescueSpec
from logitsurgery.runtime_patch.heads.pruned import Scatter
from logitsurgery.runtime_patch.int4 import GROUP, Int4Product, Int4Rows, round_up, screen_row_bytes
from logitsurgery.runtime_patch.rescue import Rescue, Screen, dense_from

BATCHES = (1, 8, 64, 512)
CANDIDATES = 32

HeadFunction = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class HeadTiming:
    kind: str
    batch: int
    median_ms: float
    spread_ms: tuple[float, float]  # the quartiles
    speedup: float  # over the full head: the median of the rounds' ratios
    speedup_limit: float  # what the weights' bytes allow
    gb_per_s: float  # of weights read


def spaced_ids(vocab: int, kept: int) -> tuple[int, ...]:
    """Spread over the vocabulary, which is the scatter's worst case."""
    return tuple(index * vocab // kept for index in range(kept))


def build_heads(weight: Tensor, keep_ids: tuple[int, ...], int4: Int4Rows) -> dict[str, HeadFunction]:
    """Each kind of head, [M, H] -> [M, V], from the runtime's own arithmetic. `int4` holds all V rows."""
    (vocab, hidden_size), device = weight.shape, weight.device
    ids = torch.tensor(keep_ids)
    dropped = torch.ones(vocab).index_fill_(0, ids, 0).nonzero()[:, 0]
    short = partial(F.linear, weight=weight[ids.to(device)])
    scatter = Scatter(Marker(keep_ids, vocab), device)
    all_int4, kept_int4 = Int4Product(int4, device), Int4Product(int4[ids], device)
    marker = Marker(keep_ids, vocab, rescue=RescueSpec(CANDIDATES, "", "", ""))
    rescue = Rescue(marker, Screen(int4[dropped], torch.zeros(hidden_size)), weight, device)
    buffers: dict[int, Tensor] = {}

    def into_reused_buffer(hidden: Tensor) -> Tensor:
        """PCK-04's way, as a yardstick. It is unsafe: a sampler's writes stay in the buffer."""
        if len(hidden) > 16 or len(hidden) not in buffers:
            buffers[len(hidden)] = hidden.new_full((len(hidden), vocab), -math.inf)
        return buffers[len(hidden)].scatter_(1, scatter.keep_ids.expand(len(hidden), -1), short(hidden))

    return {
        "full": partial(F.linear, weight=weight),
        "pruned": lambda hidden: scatter(short(hidden)),
        "pruned, reused buffer": into_reused_buffer,
        "int4": lambda hidden: all_int4(hidden)[:, :vocab],
        "pruned int4": lambda hidden: scatter(kept_int4(hidden)),
        "rescue": lambda hidden: rescue(hidden, short),
    }


def _turns(order: list[str], seconds: float, least: int = 3) -> Iterator[list[str]]:
    """The order of each round: `least` rounds, then more until `seconds` have passed, up to 500."""
    done, end = 0, time.perf_counter() + seconds
    while done < least or (time.perf_counter() < end and done < 500):
        yield order
        done, order = done + 1, order[1:] + order[:1]


def time_in_rounds(
    jobs: Mapping[str, Callable[[], object]], device: torch.device, seconds: float, least: int = 3
) -> dict[str, list[float]]:
    """Seconds for each job in each round. Taking turns spreads a machine's drift over all, and evicts their caches."""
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
    """The same for CUDA graphs, which is how engines run a step. Eager calls this short would time Python."""
    graphs = {name: torch.cuda.CUDAGraph() for name in jobs}
    for name, graph in graphs.items():
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            jobs[name]()
    times: dict[str, list[float]] = {name: [] for name in jobs}
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(jobs) + 1)]
    for order in _turns(list(jobs), seconds):
        graphs[order[-1]].replay()  # keeps the GPU busy while the round is queued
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


@torch.inference_mode()
def time_heads(
    vocab: int,
    hidden_size: int,
    kept: int,
    dtype: torch.dtype,
    device: torch.device,
    batches: Sequence[int],
    seconds: float,
) -> Iterator[HeadTiming]:
    """With random weights, since a product's time does not depend on its values. `seconds` is for each batch size."""
    torch.manual_seed(0)
    weight = torch.empty(vocab, hidden_size, dtype=dtype, device=device).uniform_(-0.05, 0.05)
    columns = round_up(hidden_size, GROUP)
    scales = torch.full((vocab, columns // GROUP), 0.1 / 15, dtype=torch.bfloat16)
    int4 = Int4Rows(torch.randint(256, (vocab, columns // 2), dtype=torch.uint8), scales, scales / 2)
    heads = build_heads(weight, spaced_ids(vocab, kept), int4)
    dense_row, int4_row = hidden_size * dtype.itemsize, screen_row_bytes(hidden_size)
    for batch in batches:
        hidden = torch.randn(batch, hidden_size, device=device).to(dtype)
        screened = batch < (dense_from(device, dtype) or math.inf)
        read = {
            "full": vocab * dense_row,
            "int4": vocab * int4_row,
            "pruned int4": kept * int4_row,
            "rescue": kept * dense_row + (vocab - kept) * int4_row if screened else vocab * dense_row,
        }
        for head in heads.values():
            head(hidden if device.type == "cuda" else hidden[:16])  # warm up
        jobs = {kind: partial(head, hidden) for kind, head in heads.items()}
        if device.type == "cuda":
            with torch.cuda.device(device):
                times = time_as_graphs(jobs, seconds)
        else:
            times = time_in_rounds(jobs, device, seconds)
        for kind, rounds in times.items():
            size, median = read.get(kind, kept * dense_row), statistics.median(rounds)
            spread = quartiles([1e3 * one for one in rounds])
            speedup = median_ratio(times["full"], rounds)
            yield HeadTiming(kind, batch, 1e3 * median, spread, speedup, read["full"] / size, size / median / 1e9)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    return (
        f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads), torch {torch.__version__}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="262144x2560", help="V x H")
    parser.add_argument("--size", type=int, default=32768, help="K")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    vocab, hidden_size = map(int, options.shape.split("x"))
    print(f"{options.shape} bf16, K = {options.size} on {describe(device)}")
    for one in time_heads(vocab, hidden_size, options.size, torch.bfloat16, device, BATCHES, options.seconds):
        print(
            f"M={one.batch:<4}{one.kind:<23}{one.median_ms:9.3f} ms ({one.spread_ms[0]:.3f} to {one.spread_ms[1]:.3f})"
            f"  {one.speedup:.2f}x of {one.speedup_limit:.2f}x  {one.gb_per_s:.1f} GB/s",
            flush=True,
        )


if __name__ == "__main__":
    main()
