"""How `compare`'s table is shown, in the terminal and in the page that `--report` writes."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from logitsurgery.surgery.io.pages import write_page
from logitsurgery.surgery.options.fields import PathLike
from logitsurgery.surgery.verify.compare.result import ComparedHead, CompareResult
from logitsurgery.surgery.verify.display import facts, number

HEADER = (
    "Head",
    "top-1",
    "lost mass",
    "KL kept",
    "bits/byte",
    "tokens",
    "copy misses",
    "head speed",
    "decoding",
    "memory",
    "size",
    "verdict",
)
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 620, 16, 300  # The edges of the plot's frame.
_LINE_HEIGHT, _LETTER_WIDTH, _DOT = 14, 8, 7
Box = tuple[float, float, float, float]  # The left, top, right and bottom edges.
_TRIMMED_NOTE = (
    "A trimmed model cuts text into more tokens. So its top-1 covers the tokens that are cut alike, its copy misses "
    "come from free answers, and its gates are on the rise in bits per byte and in tokens."
)


def cells(head: ComparedHead) -> list[str]:
    figures = ("top1_agreement", "lost_mass", "kl_kept", "bits_growth", "token_growth", "copy_miss_rate")
    blank = ("lost_mass", "kl_kept") if head.kind == "trimmed" else ("bits_growth", "token_growth")
    speed = f"{head.head_speedup:.2f}x" if head.measured else f"est. {head.head_speedup:.2f}x"
    return [
        head.name,
        *("" if name in blank else number(name, getattr(head, name)) for name in figures),
        speed,
        f"{head.decode_speedup:.2f}x",
        f"{head.added_bytes / 1e6:+,.1f} MB",
        f"{head.stored_bytes / 1e6:,.1f} MB",
        head.verdict,
    ]


def notes(result: CompareResult) -> list[str]:
    """The notes under the table, on how each figure was measured or estimated."""
    return [
        f"Quality is over {result.positions:,} positions. Copy misses are the share of names and other values that a "
        "head can't copy from a prompt as the original does. Quantized heads are not calibrated.",
        f"Head speed is for one sequence, against the fastest dense product ({result.baseline}) on {result.hardware}. "
        'Where it says "est.", the head could not be timed here, and the figure is the most that its bytes allow.',
        f"Decoding is an estimate of text per second: the head is {result.head_share:.0%} of the bytes that a step "
        "reads. Memory is the change from the original model, and size is the checkpoint's.",
        *([_TRIMMED_NOTE] if any(head.kind == "trimmed" for head in result.heads) else []),
    ]


def write_comparison(result: CompareResult, path: Path, private: Iterable[PathLike]) -> None:
    """`private` are paths that the command was given. The page hides their directories."""
    shown = {title: fact for title, fact in facts(result.tested).items() if title != "Tested"}
    values = {"header": HEADER, "cells": cells, "notes": notes(result), "facts": shown, "plot": _plot(result)}
    write_page(
        Path(__file__).with_name("report.html"),
        path,
        [*filter(os.path.isabs, [result.model]), *private],
        result=result,
        **values,
    )


def _plot(result: CompareResult) -> dict[str, Any]:
    """Coordinates for agreement against the gain in decoding."""
    heads = [(head, head.top1_agreement or 0) for head in result.heads]
    gate = result.heads[0].gates[0].limit or 0
    floor = math.floor(20 * min(0.95, gate, *(agreement for _, agreement in heads))) / 20
    speeds = [head.decode_speedup for head in result.heads]
    slowest, fastest = math.floor(20 * min(speeds)) / 20, math.floor(20 * max(speeds) + 1) / 20

    def x(speedup: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (speedup - slowest) / (fastest - slowest), 1)

    def y(agreement: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (agreement - floor) / (1 - floor), 1)

    points: list[dict[str, Any]] = [{"head": head, "x": x(head.decode_speedup), "y": y(value)} for head, value in heads]
    taken = [(one["x"] - _DOT, one["y"] - _DOT, one["x"] + _DOT, one["y"] + _DOT) for one in points]
    for point in sorted(points, key=lambda point: point["y"]):
        taken.append(_place_label(point["x"], point["y"], len(point["head"].name), taken))
        point["label_x"], point["label_y"] = taken[-1][0], taken[-1][3] - 3
    steps = [step / 5 for step in range(6)]
    speedups = [slowest + (fastest - slowest) * step for step in steps]
    levels = [floor + (1 - floor) * step for step in steps]
    return {
        "frame": (_LEFT, _RIGHT, _BOTTOM),
        "points": points,
        "gate": y(gate),
        "x_ticks": [(x(speedup), f"{speedup:.2f}x") for speedup in speedups],
        "y_ticks": [(y(level), f"{level:.0%}") for level in levels],
    }


def _place_label(x: float, y: float, letters: int, taken: list[Box]) -> Box:
    """The place nearest to a dot, on its right or left, that lies inside the frame and covers no dot or label."""
    width = letters * _LETTER_WIDTH
    lefts = [left for left in (x + _DOT + 2, x - _DOT - 2 - width) if left >= _LEFT]
    tops = sorted(range(_TOP - _DOT, _BOTTOM - _DOT + 1), key=lambda top: abs(top + _LINE_HEIGHT / 2 - y))
    boxes = [(left, top, left + width, top + _LINE_HEIGHT) for top in tops for left in lefts]

    def is_free(box: Box) -> bool:
        return all(box[0] >= one[2] or box[2] <= one[0] or box[1] >= one[3] or box[3] <= one[1] for one in taken)

    return next(filter(is_free, boxes), boxes[0])
