"""How figures are shown, in the terminal and in the report alike."""

from logitsurgery.surgery.verify.verdict.figures import Figures

COLUMNS = {
    "top1_agreement": "top-1 agreement",
    "lost_mass": "lost mass",
    "target_miss_rate": "target misses",
    "kl_kept": "KL kept",
}
GATES = {**COLUMNS, "inexact_positions": "positions with an inexact top k"}


def number(name: str, value: float | None) -> str:
    if value is None:
        return "unknown"
    if name == "kl_kept":
        return f"{value:.4f}"
    if name in ("inexact_positions", "rows_rescored"):
        return f"{value:,.0f}"
    return f"{value:.2%}" if name in COLUMNS else f"{value:.4g}"


def figure(figures: Figures, name: str) -> str:
    """The figure, or its bounds where they can be told apart."""
    value = getattr(figures, name)
    low, high = figures.bounds.get(name, (value, value))
    if low is None or number(name, low) == number(name, high):
        return number(name, value)
    return f"at least {number(name, low)}" if high is None else f"{number(name, low)} to {number(name, high)}"


def interval(figures: Figures, name: str) -> str:
    low, high = figures.intervals.get(name, (None, None))
    return "" if low is None else f"{number(name, low)} to {number(name, high)}"
