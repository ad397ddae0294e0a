"""Tests and times the rescued head on this machine's GPU, and writes one Markdown file.

It needs no network, and ends in under 8 minutes. Each part runs in processes of its own, so a part that crashes or
runs out of time is reported as such, and the others still run. The exit code is 1 if any part did.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.gpu_timings import kernels_for
from logitsurgery.surgery.bench.timing import describe

CHECKOUT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Part:
    title: str
    commands: list[list[str]]  # Python's arguments. The commands of one part run side by side.
    deadline: float  # In seconds from the start of the report, so that a quick part leaves its time to the next.
    is_markdown: bool = True


def parts_for(device, small):
    timings = ["-m", "benchmarks.gpu_timings", "--device", str(device), *(["--small"] if small else [])]
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    # Most of the tests' time goes into compiling, so each kernel gets a process.
    selections = [("test_kernels.py", kernel.name) for kernel in kernels_for(device)]
    selections.append(("test_arithmetic.py", device.type))
    if small:
        selections = [("test_kernels.py", f"{device.type}- and padded_rows")]
    tests = [[*pytest, f"tests/gpu/{file}", "-k", selection] for file, selection in selections]
    shapes = ["4096x160"] if small else ["151936x2560", "262144x2560"]
    parts = [
        *(Part(f"A head of {one}", [[*timings, "head", one]], 90 * (1 + at)) for at, one in enumerate(shapes)),
        Part("Decoding in transformers", [[*timings, "decoding", shapes[0]]], deadline=260),
        Part("Kernel tests", tests, deadline=450, is_markdown=False),
    ]
    # A small run tests the report itself, on a machine that may be busy.
    return [replace(part, deadline=86400) for part in parts] if small else parts


def run_part(part, start):
    """Returns the part's text, and whether every command succeeded."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    text, succeeded = f"## {part.title}\n\n", True
    with tempfile.TemporaryDirectory() as folder:
        running = []
        for index, command in enumerate(part.commands):
            out, err = Path(folder, f"{index}.out"), Path(folder, f"{index}.err")
            with out.open("w") as stdout, err.open("w") as stderr:
                streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
                process = subprocess.Popen([sys.executable, *command], cwd=CHECKOUT, env=environment, **streams)
            running.append((process, out, err))
        for command, (process, out, err) in zip(part.commands, running, strict=True):
            failure = _wait(process, start + part.deadline)
            output = out.read_text(errors="replace").strip()
            text += f"{output}\n\n" if part.is_markdown else f"`{' '.join(command[-3:])}`\n\n```\n{output}\n```\n\n"
            if failure:
                text += f"**FAILED: {failure}.**\n\n```\n{err.read_text(errors='replace')[-4000:]}\n```\n\n"
                succeeded = False
    return text, succeeded


def _wait(process, deadline):
    """How a process failed, if it did."""
    try:
        code = process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        return "it ran out of time"
    return f"it exited with code {code}" if code else None


def _version(package):
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, which only show that the report runs")
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device. To try the report without one, pass --device cpu --small.")
    if not kernels_for(device):
        parser.error(f"no kernel can run on {describe(device)}")
    outcomes = []
    with options.output.open("w") as report:
        report.write(f"# Rescue on {describe(device)}\n\nWith {_version('triton')} and {_version('transformers')}.\n\n")
        for part in parts_for(device, options.small):
            print(f"{part.title}...", file=sys.stderr)
            text, succeeded = run_part(part, start)
            print(text, end="", file=report, flush=True)
            outcomes.append(succeeded)
        report.write(f"The report took {time.monotonic() - start:.0f} s.\n")
    print(f"Wrote {options.output}." + ("" if all(outcomes) else " A part of it failed."), file=sys.stderr)
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
