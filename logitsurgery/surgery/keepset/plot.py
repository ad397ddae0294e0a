"""Draws held-out coverage against K."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from logitsurgery.surgery.io.printable import printable
from logitsurgery.surgery.io.storage import staged_file
from logitsurgery.surgery.keepset.coverage import Curves


def plot_coverage(curves: Curves, chosen: int, least: int, path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    sizes = np.unique(np.geomspace(max(least, 1), len(curves.overall) - 1, 300).astype(int))
    for name, curve in curves.by_source.items():
        axes.plot(sizes, 100 * curve[sizes], label=" " + printable(Path(name).name or name).replace("$", r"\$"))
    if len(curves.by_source) > 1:
        axes.plot(sizes, 100 * curves.overall[sizes], "k--", label=" weighted mean")
    axes.axvline(chosen, color="grey", linewidth=1, label=f" K = {chosen:,}: {curves.overall[chosen]:.2%}")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="Rows kept (K)", ylabel="Held-out tokens covered (%)")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with staged_file(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=150)
