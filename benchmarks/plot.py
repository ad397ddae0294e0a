"""Draws speed against agreement, from what `head.py --save` and `quality.py --save` wrote."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

LABELS = {"full": "full head", "pruned": "pruned", "int4": "int4, uncalibrated", "rescue": "rescue"}


def main():
    options = argparse.ArgumentParser(description=__doc__)
    for name in ("timings", "agreement", "output"):
        options.add_argument(name, type=Path)
    options = options.parse_args()
    speedup = {(one["kind"], one["batch"]): one["speedup"] for one in json.loads(options.timings.read_text())}
    agreement = {"full": 1.0, **json.loads(options.agreement.read_text())}
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for kind, label in LABELS.items():
        speeds, level = [speedup[kind, 1], speedup[kind, 8]], 100 * agreement[kind]
        (line,) = axes.plot(speeds, [level] * 2, "o-", markevery=[0])
        axes.plot(speeds[1], level, "s", color=line.get_color(), markerfacecolor="white")
        axes.annotate(label, (sum(speeds) / 2, level), (0, -16), textcoords="offset points", ha="center")
    axes.set_xlabel("Speed-up of a 262,144 x 2,560 head on the CPU (circle: M = 1, square: M = 8)")
    axes.set_ylabel("Top-1 agreement on SmolLM2-135M (%)")
    axes.margins(0.08, 0.14)
    axes.grid(alpha=0.3)
    figure.savefig(options.output, dpi=120)


if __name__ == "__main__":
    main()
