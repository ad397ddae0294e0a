"""The gates. The worst source decides each. One that can't be computed does not pass."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields

from logitsurgery.surgery.options.shared import Gates
from logitsurgery.surgery.scoring.figures import Figures

BySource = Mapping[str, Figures]
# Two standard errors of a rate of 1%, as a share of that rate, are this divided by the root of the positions.
_TWO_ERRORS = 20


@dataclass(frozen=True)
class Gate:
    figure: str
    limit: float | None  # None means that there is no limit.
    value: float | None
    passed: bool
    source: str | None = None  # The worst source, which `value` is from.
    positions_needed: int | None = None  # Set if that source has too little text to tell.


def is_inconclusive(gates: Sequence[Gate]) -> bool:
    """Whether only more text stands between these gates and a verdict."""
    not_passed = [gate for gate in gates if not gate.passed]
    return bool(not_passed) and all(gate.positions_needed for gate in not_passed)


@dataclass(frozen=True, kw_only=True)
class Limits(Gates):
    listed_only: bool = False  # The gates take what the listed tokens show, which is the better bound.
    unscored: tuple[str, ...] = ()  # These sources belong to the workload, and have no text to score.

    def flags(self) -> list[str]:
        """The flags that ask `verify` for these limits on a checkpoint."""
        flags = []
        for name in (field.name for field in fields(Gates)):
            if getattr(self, name) != getattr(Limits, name):
                flags += [f"--{name.replace('_', '-')}", str(getattr(self, name))]
        return flags

    def bound(self, figures: Figures, name: str) -> float | None:
        """The end of a figure's bounds that its gate judges."""
        return figures.bounds.get(name, (None, None))[0 if self.listed_only else 1]

    def judge(self, by_source: BySource) -> list[Gate]:
        """For a model that reads the same tokens as the original."""
        return [
            self._agreement(by_source),
            self._at_most("lost_mass", self.max_lost_mass, by_source, self.bound, most=1),
            self._at_most("kl_kept", self.max_kl, by_source, self.bound),
        ]

    def judge_trimmed(self, by_source: BySource) -> list[Gate]:
        gates = [
            self._at_most("added_bits", self.max_added_bits, by_source, getattr),
            self._at_most("token_growth", self.max_token_growth, by_source, getattr),
            self._at_most("shattered", self.max_shattered, by_source, getattr, most=1),
        ]
        if self.min_agreement != Limits.min_agreement:  # The default is for models that read the same tokens.
            gates.append(self._agreement(by_source))
        return gates

    def judge_copies(self, miss_rates: Mapping[str, float]) -> Gate:
        """`miss_rates` has each source whose answers copy values. If it is empty, nothing was tested."""
        limit = self.max_copy_misses
        if not miss_rates:
            return Gate("copy_miss_rate", limit, None, passed=limit == 1)
        source = max(miss_rates, key=miss_rates.__getitem__)
        return Gate("copy_miss_rate", limit, miss_rates[source], miss_rates[source] <= limit, source)

    def _agreement(self, by_source: BySource) -> Gate:
        def disagreement(figures: Figures, _name: str) -> float | None:
            return None if figures.top1_agreement is None else round(1 - figures.top1_agreement, 12)

        gate = self._at_most("top1_agreement", round(1 - self.min_agreement, 12), by_source, disagreement, most=1)
        agreement = by_source[gate.source].top1_agreement if gate.source and gate.source in by_source else None
        return Gate(gate.figure, self.min_agreement, agreement, gate.passed, gate.source, gate.positions_needed)

    def _at_most(
        self,
        name: str,
        limit: float,
        by_source: BySource,
        value_of: Callable[[Figures, str], float | None],
        most: float = math.inf,
    ) -> Gate:
        """The gate of the worst source. The figure can't exceed `most`, so such a limit waives the gate."""
        shown_limit = None if math.isinf(limit) else limit
        gates = []
        for source, figures in by_source.items():
            value = value_of(figures, name)
            passed = True if limit >= most else self._is_within(value, limit, figures.positions)
            gates.append(
                Gate(name, shown_limit, value, bool(passed), source, None if passed is not None else self.min_positions)
            )
        if limit < most:
            gates += [Gate(name, shown_limit, None, False, source, self.min_positions) for source in self.unscored]
        return max(gates, key=_badness, default=Gate(name, shown_limit, None, limit >= most))

    def _is_within(self, value: float | None, limit: float, positions: int) -> bool | None:
        """None if there is too little text to tell. A short source decides only if it lies well clear of the limit."""
        if value is None:
            return False
        if positions >= self.min_positions:
            return value <= limit
        doubt = _TWO_ERRORS / math.sqrt(max(1, positions))
        if value > limit * (1 + doubt):
            return False
        return True if doubt <= 1 and value <= limit * (1 - doubt) else None


def judge_draws(inexact_positions: int) -> Gate:
    """For a rescued head, which may draw no wrong token on any text."""
    return Gate("inexact_positions", 0, inexact_positions, inexact_positions == 0)


def _badness(gate: Gate) -> tuple[bool, bool, float]:
    """A failure is worse than too little text, and that is worse than a pass."""
    return not gate.passed, gate.positions_needed is None, math.inf if gate.value is None else gate.value
