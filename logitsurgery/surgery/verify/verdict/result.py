"""What `verify` returns. Its fields are the keys of `verify --json`."""

from dataclasses import dataclass, field

from logitsurgery.surgery.inference.served_head import ServedHead
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.scoring.copying import CopyMiss
from logitsurgery.surgery.scoring.damage import AtSize, Disagreement, MissedToken
from logitsurgery.surgery.scoring.figures import Figures
from logitsurgery.surgery.scoring.gates import Gate
from logitsurgery.surgery.scoring.tested import Tested
from logitsurgery.surgery.verify.checks.findings import Problem
from logitsurgery.surgery.verify.verdict.greedy import GreedyPair


@dataclass(frozen=True, kw_only=True)
class VerifyResult(Figures, Readable):
    passed: bool
    inconclusive: bool = False  # It did not pass, but only because a source has too little text to tell.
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
    copied_values: int = 0  # The number of values that the built-in answers and the user's copy from their prompts.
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
