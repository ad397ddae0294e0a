"""A verdict as one HTML page with no script and no outside file, or as one line for a model card."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from logitsurgery.surgery.io.pages import write_page
from logitsurgery.surgery.options.fields import PathLike
from logitsurgery.surgery.verify import display
from logitsurgery.surgery.verify.gates import RULES
from logitsurgery.surgery.verify.verdict import VerifyResult

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 700, 16, 230  # The edges of the plot's frame.


def write_report(result: VerifyResult, path: Path, corpora: Iterable[PathLike], models: Iterable[str | None]) -> None:
    """`corpora` and `models` are what the command was given or found. The page hides their directories."""
    local = [name for name in (result.candidate, result.reference, *models) if name and os.path.exists(name)]
    paths = [*local, *result.by_source, *(gate.source for gate in result.gates if gate.source), *corpora]
    write_page(Path(__file__).with_name("report.html"), path, paths, result=result, show=display, plot=_plot(result))


def _plot(result: VerifyResult) -> dict[str, Any] | None:
    """Coordinates for agreement against K, which is on a log scale."""
    points = result.by_size
    if len(points) < 2:
        return None
    gate = result.gates[0].limit or 0
    floor = math.floor(20 * min(0.95, gate, *(point.top1_agreement for point in points))) / 20
    first, last = points[0].size, points[-1].size

    def x(size: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * math.log(size / first) / math.log(last / first), 1)

    def y(agreement: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (agreement - floor) / (1 - floor), 1)

    levels = (floor + (1 - floor) * step / 5 for step in range(6))
    return {
        "frame": (_LEFT, _RIGHT, _BOTTOM),
        "line": " ".join(f"{x(point.size)},{y(point.top1_agreement)}" for point in points),
        "here": [(x(point.size), y(point.top1_agreement)) for point in points if point.size == result.kept],
        "gate": y(gate),
        "x_ticks": [(x(2**power), f"{2**power:,}") for power in range(20) if first <= 2**power <= last],
        "y_ticks": [(y(level), f"{level:.0%}") for level in levels],
    }


def summary_line(result: VerifyResult) -> str:
    """The verdict as one line for a model card. The line holds no path."""
    tested, sources = result.tested, len(result.by_source)
    text = f"{sources} source{'s' * (sources > 1)} of text" if sources else "the built-in prompts alone"
    gates = [
        f"{RULES[gate.figure].title} {display.number(gate.figure, gate.value)} "
        + ("(no limit)" if gate.limit is None else f"(limit {display.number(gate.figure, gate.limit)})")
        for gate in result.gates
    ]
    problems = "".join(f" Problem: {cause}." for cause in dict.fromkeys(problem.cause for problem in result.problems))
    return (
        f"{result.verdict}. logitsurgery {tested.version} scored {result.positions:,} positions of {text} on "
        f"{tested.date}: {', '.join(gates)}.{problems} That says nothing of other kinds of text."
    )
