"""What `verify` returns. Its fields are the keys of `verify --json`."""

from dataclasses import dataclass, field

from logitsurgery.surgery.verify.checks.structure import Problem
from logitsurgery.surgery.verify.verdict.advice import AtSize, MissedToken
from logitsurgery.surgery.verify.verdict.figures import Figures
from logitsurgery.surgery.verify.verdict.gates import Gate
from logitsurgery.surgery.verify.verdict.greedy import GreedyPair


@dataclass(frozen=True, kw_only=True)
class VerifyResult(Figures):
    passed: bool
    candidate: str
    reference: str
    gates: list[Gate]
    problems: list[Problem]
    kept: int | None = None
    by_source: dict[str, Figures] = field(default_factory=dict)
    built_in: dict[str, Figures] = field(
        default_factory=dict
    )  # reported apart, and gated only if there is no other text
    perplexity_flattered: bool = False
    unavailable: dict[str, str] = field(default_factory=dict)  # why a figure is null
    greedy: list[GreedyPair] = field(default_factory=list)
    missed_tokens: list[MissedToken] = field(default_factory=list)
    by_size: list[AtSize] = field(default_factory=list)
    passing_size: int | None = None
    advice: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
