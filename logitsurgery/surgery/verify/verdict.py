"""Turns evidence into what `verify` returns. The fields of `VerifyResult` are the keys of `verify --json`."""

import math
from dataclasses import dataclass, field

from logitsurgery.surgery.inference.served_head import ServedHead
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.verify.advice import advise
from logitsurgery.surgery.verify.copies import CopyMiss
from logitsurgery.surgery.verify.evidence import Evidence, GreedyPair, Problem, Tested
from logitsurgery.surgery.verify.figures import Figures
from logitsurgery.surgery.verify.gates import Gate, is_inconclusive, judge
from logitsurgery.surgery.verify.sizes import AtSize, Disagreement, MissedToken
from logitsurgery.surgery.verify.texts import BUILT_IN

_FLATTERED = (
    "Perplexity fell, but only because the dropped tokens' probability was shared out among the kept ones. "
    "Renormalising flatters it; it is no sign of quality."
)


@dataclass(frozen=True, kw_only=True)
class VerifyResult(Figures, Readable):
    passed: bool
    inconclusive: bool = False  # No pass, but only because a source has too little text to tell.
    candidate: str
    reference: str
    tested: Tested
    gates: list[Gate]
    problems: list[Problem]
    kept: int | None = None
    served_head: ServedHead | None = None  # What a server's metrics showed.
    by_source: dict[str, Figures] = field(default_factory=dict)
    # The built-in prompts are reported apart, and gated only if there is no other text.
    built_in: dict[str, Figures] = field(default_factory=dict)
    copied_values: int = 0  # The number of values that built-in and user answers copy from their prompts.
    copy_miss_rate: float | None = None
    copy_misses: list[CopyMiss] = field(default_factory=list)  # Examples of missed values.
    perplexity_flattered: bool = False
    unavailable: dict[str, str] = field(default_factory=dict)  # Why a figure is null.
    greedy: list[GreedyPair] = field(default_factory=list)
    missed_tokens: list[MissedToken] = field(default_factory=list)
    by_size: list[AtSize] = field(default_factory=list)
    disagreement: Disagreement | None = None
    passing_size: int | None = None  # The number of unquantized rows that would pass.
    advice: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def figures_of(self, gate: Gate) -> Figures:
        return self.by_source.get(gate.source or "", self)

    @property
    def verdict(self) -> str:
        if self.inconclusive:
            needed = max(gate.positions_needed or 0 for gate in self.gates)
            return f"INCONCLUSIVE: too little text to tell. It takes {needed:,} positions of each source"
        if not self.passed:
            return "FAILED"
        if not self.copy_miss_rate:
            return "PASSED"
        missed = round(self.copy_miss_rate * self.copied_values)
        return f"PASSED, but it can't write {missed} of {self.copied_values} copied values as the original does"

    def __str__(self) -> str:
        return f"{self.verdict}\n{super().__str__()}"


def reach_verdict(evidence: Evidence, options: VerifyOptions) -> VerifyResult:
    figures, copies, loss = evidence.quality.figures, evidence.quality.copies, evidence.pruning_loss
    gates, problems, each = judge(evidence.quality, options), evidence.findings.problems, evidence.by_source
    is_flattered = bool(figures.lost_mass and (figures.perplexity or math.inf) < (figures.reference_perplexity or 0))
    return VerifyResult(
        **vars(figures),
        passed=not problems and all(gate.passed for gate in gates),
        inconclusive=not problems and is_inconclusive(gates),
        candidate=evidence.candidate,
        reference=evidence.reference,
        tested=evidence.tested,
        gates=gates,
        problems=problems,
        kept=evidence.kept,
        served_head=evidence.served_head,
        by_source={name: one for name, one in each.items() if not name.startswith(BUILT_IN)},
        built_in={name.removeprefix(BUILT_IN): one for name, one in each.items() if name.startswith(BUILT_IN)},
        copied_values=len(copies.values),
        copy_miss_rate=copies.miss_rate,
        copy_misses=evidence.copy_misses,
        perplexity_flattered=is_flattered,
        unavailable=evidence.unavailable,
        greedy=evidence.greedy,
        missed_tokens=loss.missed_tokens if loss else [],
        by_size=loss.by_size if loss else [],
        disagreement=evidence.disagreement,
        passing_size=loss.passing.size if loss and loss.passing else None,
        advice=[*advise(evidence, gates), *evidence.remarks],
        warnings=[*evidence.findings.warnings, *([_FLATTERED] if is_flattered else [])],
    )
