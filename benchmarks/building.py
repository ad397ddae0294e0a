"""The time and memory that it takes to build a large head's screen on the CPU, and to round new weights into it."""

import argparse
import re
import time
from pathlib import Path

import torch

from benchmarks.common import table, target
from logitsurgery.surgery.bench.contenders import random_weight
from logitsurgery.surgery.bench.timing import describe
from tests.screens import rescued

SECONDS = {(262144, 2560): 30, (32000, 8192): 60}


def resident_gb(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def measure(job):
    """A job's result, its seconds, and the most memory that it added to the process at any time."""
    Path("/proc/self/clear_refs").write_text("5")  # This resets the process's peak.
    before, start = resident_gb("VmRSS"), time.perf_counter()
    result = job()
    return result, time.perf_counter() - start, resident_gb("VmHWM") - before


def measure_shape(shape):
    weight = random_weight(*shape, torch.bfloat16, torch.device("cpu"))
    head, *build = measure(lambda: rescued(weight))  # This includes the kernel's check, and skips the timing.
    weight *= 1.01
    _, *update = measure(lambda: head.refresh(head.dense))
    return *build, head.nbytes / 1e9, *update


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(describe(torch.device("cpu")))
    figures = {shape: measure_shape(shape) for shape in SECONDS}
    rows = [["{:,} x {:,}".format(*shape), *(f"{one:.2f}" for one in row)] for shape, row in figures.items()]
    table(["head", "build, s", "its peak, GB", "the screen, GB", "update, s", "its peak, GB"], rows)
    for shape, limit in SECONDS.items():
        target(f"seconds to build {shape}", figures[shape][0], limit, at_least=False)
    target("GB to build (32000, 8192)", figures[32000, 8192][1], 1, at_least=False)


if __name__ == "__main__":
    main()
