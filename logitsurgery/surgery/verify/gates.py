"""The gates. The worst source decides each, and a gate that can't be computed does not pass.

To add a gate: compute its figure in `Figures`, give its limit an option, add a row to `RULES`, and name it in
`HEAD_GATES` or `TRIMMED_GATES`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from logitsurgery.surgery.options.measuring import CompareOptions, VerifyOptions
from logitsurgery.surgery.verify.copies import Copies
from logitsurgery.surgery.verify.figures import Figures

BySource = Mapping[str, Figures]
GateOptions = VerifyOptions | CompareOptions
# For a rate of 1% over n positions, two standard errors are about _TWO_ERRORS / sqrt(n) of the rate.
_TWO_ERRORS = 20
# For a head that reads the same tokens as the original, and for a trimmed model.
HEAD_GATES = ("top1_agreement", "lost_mass", "kl_kept", "copy_miss_rate")
TRIMMED_GATES = ("added_bits", "token_growth", "shattered", "copy_miss_rate")


@dataclass(frozen=True)
class Rule:
    title: str
    option: str | None  # The field of the options that holds the limit. With None the limit is 0.
    most: float = math.inf  # The figure can't exceed this value, so such a limit waives the gate.
    is_minimum: bool = False  # The figure is a share that must reach its limit.


RULES = {
    "top1_agreement": Rule("top-1 agreement", "min_agreement", most=1, is_minimum=True),
    "lost_mass": Rule("lost mass", "max_lost_mass", most=1),
    "kl_kept": Rule("KL kept", "max_kl"),
    "inexact_positions": Rule("positions with a wrong token", None),
    "added_bits": Rule("bits added to a byte", "max_added_bits"),
    "token_growth": Rule("growth in tokens", "max_token_growth"),
    "shattered": Rule("text in shattered documents", "max_shattered", most=1),
    "copy_miss_rate": Rule("copied values missed", "max_copy_misses", most=1),
}


@dataclass(frozen=True, kw_only=True)
class Quality:
    """What the gates judge. The defaults are for a candidate that is too broken to score."""

    gates: tuple[str, ...]  # Keys of `RULES`.
    figures: Figures = field(default_factory=Figures)  # Over all gated text.
    by_source: BySource = field(default_factory=dict)  # Only the gated sources.
    copies: Copies = field(default_factory=Copies)
    unscored: tuple[str, ...] = ()  # These sources belong to the workload, and have no text to score.
    is_estimate: bool = True  # The figures are rates, which a short source can't settle.

    def with_dense_logits(self) -> "Quality":
        """For a head whose logits are the dense head's. No value can be lost, and one wrong draw is a failure."""
        gates = tuple(name for name in self.gates if name != "copy_miss_rate")
        draws = () if self.figures.inexact_positions is None else ("inexact_positions",)
        return replace(self, gates=gates + draws, unscored=(), is_estimate=False)


@dataclass(frozen=True)
class Gate:
    figure: str
    limit: float | None  # None means that there is no limit.
    value: float | None
    passed: bool
    source: str | None = None  # The worst source, which `value` is from.
    positions_needed: int | None = None  # Set if that source has too little text to tell.


def is_inconclusive(gates: Sequence[Gate]) -> bool:
    """Whether some gates did not pass, and all of those only for lack of text."""
    not_passed = [gate for gate in gates if not gate.passed]
    return bool(not_passed) and all(gate.positions_needed for gate in not_passed)


def trimmed_gates(options: GateOptions) -> tuple[str, ...]:
    """A trimmed model's gates. Agreement is gated only if the user set a limit: the default assumes equal tokens."""
    agreement = () if options.min_agreement == VerifyOptions.min_agreement else ("top1_agreement",)
    return (*TRIMMED_GATES[:-1], *agreement, TRIMMED_GATES[-1])


def judge(quality: Quality, options: GateOptions) -> list[Gate]:
    gates = []
    for name in quality.gates:
        if name == "copy_miss_rate":
            gates.append(_judge_copies(quality.copies.gated_rates, options.max_copy_misses))
        elif RULES[name].option is None:
            count = getattr(quality.figures, name)
            gates.append(Gate(name, 0, count, count == 0))
        else:
            gates.append(_judge_sources(name, quality, options))
    return gates


def gated_value(figures: Figures, name: str, options: GateOptions) -> float | None:
    """A figure with bounds is judged by the worse bound, or with `--listed-only` by the better."""
    if name in figures.bounds:
        return figures.bounds[name][0 if options.listed_only else 1]
    return getattr(figures, name)


def limit_flags(options: GateOptions) -> list[str]:
    """The flags that ask `verify` for the same limits."""
    flags = []
    for name in (*(rule.option for rule in RULES.values() if rule.option), "min_positions"):
        if getattr(options, name) != getattr(VerifyOptions, name):
            flags += [f"--{name.replace('_', '-')}", str(getattr(options, name))]
    return flags


def _judge_copies(miss_rates: Mapping[str, float], limit: float) -> Gate:
    """`miss_rates` has each source whose answers copy values. If `miss_rates` is empty, nothing was tested."""
    if not miss_rates:
        return Gate("copy_miss_rate", limit, None, passed=limit == 1)
    source = max(miss_rates, key=miss_rates.__getitem__)
    return Gate("copy_miss_rate", limit, miss_rates[source], miss_rates[source] <= limit, source)


def _judge_sources(name: str, quality: Quality, options: GateOptions) -> Gate:
    """The gate of the worst source."""
    rule, enough = RULES[name], options.min_positions if quality.is_estimate else 0
    limit = getattr(options, str(rule.option))

    def harm(value: float | None) -> float:
        """Less is better, and an unknown value is the worst."""
        return math.inf if value is None else round(1 - value, 12) if rule.is_minimum else value

    is_waived, shown_limit = harm(limit) >= rule.most, None if math.isinf(limit) else limit
    gates = []
    for source, figures in quality.by_source.items():
        value = gated_value(figures, name, options)
        passed = is_waived or _is_within(harm(value), harm(limit), figures.positions, enough)
        gates.append(Gate(name, shown_limit, value, bool(passed), source, enough if passed is None else None))
    if not is_waived:
        gates += [Gate(name, shown_limit, None, False, source, enough) for source in quality.unscored]
    # From worst to best: a failure, too little text, a pass.
    return max(
        gates,
        key=lambda gate: (not gate.passed, gate.positions_needed is None, harm(gate.value)),
        default=Gate(name, shown_limit, None, is_waived),
    )


def _is_within(value: float, limit: float, positions: int, enough: int) -> bool | None:
    """None if there is too little text to tell. A short source decides only if it lies well clear of the limit."""
    if positions >= enough:
        return value <= limit
    doubt = _TWO_ERRORS / math.sqrt(max(1, positions))
    if value > limit * (1 + doubt):
        return False
    return True if doubt <= 1 and value <= limit * (1 - doubt) else None
