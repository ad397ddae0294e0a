"""How figures are shown, in the terminal and in the report alike."""

import math
from collections.abc import Sequence

from logitsurgery.surgery.verify.evidence import Tested
from logitsurgery.surgery.verify.figures import Figures
from logitsurgery.surgery.verify.gates import RULES, Gate

COLUMNS = {
    "top1_agreement": "top-1 agreement",
    "lost_mass": "lost mass",
    "target_miss_rate": "target misses",
    "kl_kept": "KL kept",
}
TRIMMED_COLUMNS = {
    "reference_bits_per_byte": "bits/byte, source",
    "bits_per_byte": "trimmed",
    "bits_growth": "growth",
    "token_growth": "tokens",
    "cut_alike": "cut alike",
    "top1_agreement": "top-1 agreement there",
    "shattered": "shattered",
}
_KINDS = {
    "rescue": "a rescued head",
    "full": "an unchanged head",
    "server": "a server",
    "drafter": "a drafter",
    "trimmed": "a trimmed model",
}


def columns(gates: Sequence[Gate]) -> dict[str, str]:
    return TRIMMED_COLUMNS if any(gate.figure == "shattered" for gate in gates) else COLUMNS


def gate_title(gate: Gate) -> str:
    return RULES[gate.figure].title + (f" (worst in {gate.source})" if gate.source else "")


def gate_value(gate: Gate, figures: Figures) -> str:
    """`figures` are those of the gate's source, and hold the gated figure's bounds."""
    return figure(figures, gate.figure) if gate.figure in figures.bounds else number(gate.figure, gate.value)


def number(name: str, value: float | None) -> str:
    if value is None:
        return "unknown"
    if name == "kl_kept":
        return f"{value:.4f}"
    if name in ("inexact_positions", "rows_rescored"):
        return f"{value:,.0f}"
    if name == "added_bits":
        return f"{value:+.2f}"
    if name.endswith("_growth"):
        return f"{value:+.1%}"
    return f"{value:.2%}" if name in (*RULES, "target_miss_rate", "cut_alike") else f"{value:.4g}"


def figure(figures: Figures, name: str) -> str:
    """The figure, or its bounds where they can be told apart."""
    value = getattr(figures, name)
    low, high = figures.bounds.get(name, (value, value))
    if low is None or number(name, low) == number(name, high):
        return number(name, value)
    return f"at least {number(name, low)}" if high is None else f"{number(name, low)} to {number(name, high)}"


def interval(figures: Figures, name: str) -> str:
    """Rates are rounded outwards. An interval too narrow to show is left out."""
    low, high = figures.intervals.get(name, (None, None))
    if low is None:
        return ""
    if high is not None and name in ("top1_agreement", "target_miss_rate"):
        low, high = math.floor(low * 1e4) / 1e4, math.ceil(high * 1e4) / 1e4
    ends = number(name, low), number(name, high)
    return "" if ends[0] == ends[1] else f"{ends[0]} to {ends[1]}"


def facts(tested: Tested) -> dict[str, str]:
    """What was tested, by the title of each fact that is known."""
    drops_rows = tested.rows != tested.full_vocab
    head = _KINDS.get(tested.kind, "a pruned head" if drops_rows else "a head with all its rows")
    if tested.quantization:
        head += f", quantized to {tested.quantization}" + (" with calibration" if tested.calibrated else "")
    known = {"Tested": head}
    if tested.rows is not None:
        known["Rows (K)"] = f"{tested.rows:,} of {tested.full_vocab:,}"
    if tested.dtype:
        known["Run in"] = tested.dtype
    known["Source revision"] = tested.revision or "none recorded"
    if tested.estimated_speedup is not None:
        known["Gain"] = f"{tested.estimated_speedup:.2f}x in decoding one sequence, estimated from the bytes read"
    return known | {"Made by": f"logitsurgery {tested.version} on {tested.date}"}
