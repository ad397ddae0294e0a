"""`verify --report`: one HTML page with no script and no outside file."""

import math
from pathlib import Path
from typing import Any

import jinja2

from logitsurgery.surgery.io.printable import printable
from logitsurgery.surgery.io.storage import staged_file
from logitsurgery.surgery.verify.report import display
from logitsurgery.surgery.verify.verdict.result import VerifyResult

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 700, 16, 230  # the plot's frame


def write_report(result: VerifyResult, path: Path) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["repr"] = repr
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    page = template.render(result=result, show=display, plot=_plot(result))
    with staged_file(path) as partial:
        partial.write_text(printable(page), encoding="utf-8")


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
