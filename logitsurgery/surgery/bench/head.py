"""Times the head alone. It needs only torch: `python -m logitsurgery.surgery.bench.head`."""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from logitsurgery.runtime_patch.heads.reasons import Dense
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.runtime_patch.kernels.cpu_int4 import GROUP
from logitsurgery.surgery.bench.contenders import (
    SAMPLINGS,
    Contenders,
    build_contenders,
    drawing_plan,
    made_up_states,
    random_weight,
    spaced_ids,
)
from logitsurgery.surgery.bench.products import Product
from logitsurgery.surgery.bench.timing import describe, median_ratio, quartiles, time_as_graphs, time_in_rounds

STATES = 512  # The size of the pool of hidden states that the rounds cycle through.


@dataclass(frozen=True)
class HeadTiming:
    kind: str
    batch: int
    median_ms: float  # On CUDA, the times and `speedup` are for CUDA graph replays.
    spread_ms: tuple[float, float]  # The quartiles.
    speedup: float  # The median of the rounds' ratios over the full head.
    speedup_limit: float  # The full head's bytes over the bytes that this head reads.
    gb_per_s: float  # The rate at which weights are read.
    baseline: str  # The dense product that was fastest at this batch size, and so stands for the full head.
    rescored_share: float | None = None  # The mean share of rows that rescue rescored, if it used its screen.
    eager_ms: float | None = None  # On CUDA, the same call launched from Python.
    eager_speedup: float | None = None


@dataclass(frozen=True)
class Agreement:
    """How often a head agrees with the full head, on real states."""

    kind: str
    top1: float  # The share of states with the same best token.
    top20: float  # The share of states with the same 20 best tokens.


def _on_next_states(head: Product, states: Tensor, batch: int) -> Callable[[], object]:
    """A job that runs `head` on the next batch of states. Every head gets the same batch in the same round."""
    repeated = states.repeat(-(-batch // len(states)), 1)
    batches = itertools.cycle(repeated[: len(repeated) // batch * batch].split(batch))
    return lambda: head(next(batches))


def _rescored_share(contenders: Contenders, kind: str, states: Tensor, batch: int) -> float | None:
    head, counts = contenders.rescue.head, []
    if head is None or not kind.startswith("rescue"):
        return None
    call = _on_next_states(contenders.heads[kind], states, batch)
    for _ in range(max(1, min(len(states), 128) // batch)):
        call()
        if head.rescored is None:
            return None
        counts.append(float(head.rescored.float().mean()))
    return statistics.mean(counts) / len(contenders.weight)


def _bytes_read(contenders: Contenders, kind: str, batch: int, rescored_share: float | None) -> float:
    weight, head = contenders.weight, contenders.rescue.head
    if head is not None and rescored_share is not None:
        option = head.option_for(batch, drawing_plan(SAMPLINGS[kind], batch, weight.device))
        return weight.nbytes if isinstance(option, Dense) else option.screen.nbytes + rescored_share * weight.nbytes
    if kind == "index":
        return weight.numel() * 2 / 7
    rows = contenders.kept if kind.startswith("pruned") else len(weight)
    int4_row = -(-weight.shape[1] // GROUP) * (GROUP // 2 + 4)
    return rows * (int4_row if kind.endswith("int4") else weight[0].nbytes)


@torch.inference_mode()
def time_heads(contenders: Contenders, states: Tensor, batches: Sequence[int], seconds: float) -> Iterator[HeadTiming]:
    """`seconds` is for each batch size."""
    device = states.device
    for batch in batches:
        jobs = {kind: _on_next_states(head, states, batch) for kind, head in contenders.heads.items()}
        first = states[torch.arange(batch) % len(states)]
        for head in contenders.heads.values():
            head(first if states.is_cuda else first[:32])  # Warm the head up, and pick the dense products.
        times = eager = time_in_rounds(jobs, device, seconds)
        if states.is_cuda:
            on_device = {kind: partial(head, first) for kind, head in contenders.heads.items() if kind != "index"}
            with torch.cuda.device(device):
                times = time_as_graphs(on_device, seconds)
        for kind, rounds in times.items():
            share, median = _rescored_share(contenders, kind, states, batch), statistics.median(rounds)
            size = _bytes_read(contenders, kind, batch, share)
            yield HeadTiming(
                kind=kind,
                batch=batch,
                median_ms=1e3 * median,
                spread_ms=quartiles([1e3 * one for one in rounds]),
                speedup=median_ratio(times["full"], rounds),
                speedup_limit=contenders.weight.nbytes / size,
                gb_per_s=size / median / 1e9,
                baseline=contenders.dense.name_for(first),
                rescored_share=share,
                eager_ms=1e3 * statistics.median(eager[kind]) if states.is_cuda else None,
                eager_speedup=median_ratio(eager["full"], eager[kind]) if states.is_cuda else None,
            )


@torch.inference_mode()
def measure_agreement(contenders: Contenders, kinds: Sequence[str], states: Tensor) -> list[Agreement]:
    """A token agrees if the full head ranks it as high, so that ties in 16 bits do not count against a head."""
    hits: dict[str, list[Tensor]] = {kind: [] for kind in kinds}
    top = min(20, len(contenders.weight))
    for some in states.split(4):
        full = contenders.dense(some).float()
        best = full.topk(top).values
        best -= torch.finfo(states.dtype).eps * best.abs()
        for kind in kinds:
            chosen = full.gather(1, contenders.top_logits(kind, some, top).topk(top).indices)
            hits[kind].append(torch.stack([chosen[:, 0] >= best[:, 0], (chosen >= best[:, -1:]).all(1)], 1))
    return [Agreement(kind, *torch.cat(found).float().mean(0).tolist()) for kind, found in hits.items()]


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
    weight = random_weight(vocab, hidden_size, torch.bfloat16, device)
    contenders = build_contenders(weight, spaced_ids(vocab, options.size), Transform())
    print(contenders.rescue.head.describe() if contenders.rescue.head else contenders.rescue.reason)
    states = made_up_states(weight, contenders.rescue.head, STATES)
    for one in time_heads(contenders, states, (1, 8, 32, 64, 512), options.seconds):
        eager = f"  eager {one.eager_ms:.3f} ms, {one.eager_speedup:.2f}x" if one.eager_ms else ""
        rescored = f"  rescored {one.rescored_share:.2%}" if one.rescored_share else ""
        speed = f"{one.median_ms:9.3f} ms  {one.speedup:.2f}x of {one.speedup_limit:.2f}x  {one.gb_per_s:.1f} GB/s"
        print(f"M={one.batch:<4}{one.kind:<23}{speed}{eager}{rescored}", flush=True)


if __name__ == "__main__":
    main()
