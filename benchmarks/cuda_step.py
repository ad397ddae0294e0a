"""What a CUDA step costs, counted with no card: its launches, allocations, host time, bytes, registers and spills.

The host's time is that of all the Python in a step, and leaves out the CUDA driver's calls. The bytes are worked out
from the shapes, for the share of rows that `kernels/cost.py` gives for real text.
"""

import argparse
import statistics
import time
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

from benchmarks.common import table, target
from benchmarks.stub_card import StubCard, count_step, on_the_cpu, run_step, unchecked
from logitsurgery.runtime_patch.kernels.cost import CUDA_LAUNCHES, cpu_step_bytes, step_traffic, typical_rescored
from logitsurgery.runtime_patch.kernels.sampling import Sampling
from logitsurgery.runtime_patch.kernels.screen import screen_bytes
from logitsurgery.surgery.bench.contenders import drawing_plan, random_weight
from logitsurgery.surgery.checkpoint.gpu_cost import GpuCost
from tests.screens import rescued

MOST_BYTES = {1: 0.18, 8: 0.18, 32: 0.25}  # By the number of states, as a share of the dense head's.
SAMPLING = Sampling(0.7, top_k=20, top_p=0.8)
SEEDS = 28


def host_microseconds(head, states, plan):
    def once():
        start = time.perf_counter()
        run_step(head, states, plan)
        return time.perf_counter() - start

    return 1e6 * statistics.median(once() for _ in range(2000))


def share_of_dense_bytes(weight, bits, batch, rescored):
    """The dense head also writes its logits. The passes of the engine's sampler over those are left out."""
    logits = batch * len(weight) * weight.itemsize
    return (step_traffic(*weight.shape, weight[0].nbytes, bits, batch, rescored)) / (weight.nbytes + logits)


def saved_by_a_first_plane(weight, batch):
    """The microseconds that the CPU's way would save on an H100. Reading the second plane takes one more launch."""
    bytes_now = screen_bytes(*weight.shape)
    saved = bytes_now - cpu_step_bytes(*weight.shape, 0, batch)
    return GpuCost(3350).microseconds(saved, launches=-1)


def measure(card, weight, kernel):
    """One row of figures for each batch size."""
    with on_the_cpu(kernel), unchecked(), patch("logitsurgery.runtime_patch.kernels.screen.fill_screen"):
        head = rescued(weight)
    bits, vocab = head.options[0].kernel.bits, len(weight)
    for batch in MOST_BYTES:
        states = weight[:batch].clone()
        uniform = drawing_plan(SAMPLING, batch, weight.device)
        mixed = replace(uniform, samplings=tuple(Sampling(top_k=1 + state) for state in range(batch)))
        counts = [count_step(card, partial(run_step, head, states, plan)) for plan in (mixed, uniform)]
        registers, spills = zip(*(binary.registers_and_spills() for binary in card.launched), strict=True)
        yield {
            "head": f"{vocab:,} x {weight.shape[1]:,}",
            "kernel": kernel,
            "M": batch,
            "launches": max(one.launches for one in counts),
            "allocations": counts[1].allocations,
            "if requests differ": counts[0].allocations,
            "host us": round(host_microseconds(head, states, uniform)),
            "host us if requests differ": round(host_microseconds(head, states, mixed)),
            "bytes": round(share_of_dense_bytes(weight, bits, batch, typical_rescored(vocab, bits) + SEEDS), 3),
            "bytes with no rescoring": round(share_of_dense_bytes(weight, bits, batch, 0), 3),
            "us that a first plane would save": round(saved_by_a_first_plane(weight, batch)),
            "registers": " ".join(map(str, registers)),
            "spilled bytes": sum(spills),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs="+", default=["151936x2560", "262144x2560"], help="V x H")
    parser.add_argument("--card", type=int, default=90, help="the compute capability to compile for")
    options = parser.parse_args()
    card, rows = StubCard(options.card), []
    for shape in options.shape:
        weight = random_weight(*map(int, shape.split("x")), torch.bfloat16, torch.device("cpu"))
        rows += [row for kernel in ("cuda-2bit", "cuda-int4") for row in measure(card, weight, kernel)]
    table(list(rows[0]), [row.values() for row in rows])
    print("Bytes are a share of the dense head's. Registers are those of", *(one.name for one in card.launched[-5:]))
    limits = {"launches": CUDA_LAUNCHES, "if requests differ": 2, "spilled bytes": 0, "host us": 120}
    for column, limit in {**limits, "host us if requests differ": 120}.items():
        name = "allocations" if column == "if requests differ" else column
        target(name, max(row[column] for row in rows), limit, at_least=False)
    for batch in MOST_BYTES:
        least = [min(row["bytes"] for row in rows if (row["head"], row["M"]) == (one["head"], batch)) for one in rows]
        target(f"bytes of the better screen at M = {batch}", max(least), MOST_BYTES[batch], at_least=False)


if __name__ == "__main__":
    main()
