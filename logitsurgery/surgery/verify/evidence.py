"""The result of examining a candidate, in the same form for every kind of candidate."""

from dataclasses import dataclass, field
from datetime import date

from logitsurgery import __version__
from logitsurgery.surgery.checkpoint.step_cost import StepCost
from logitsurgery.surgery.inference.served_head import ServedHead
from logitsurgery.surgery.verify.copies import CopyMiss
from logitsurgery.surgery.verify.figures import Figures
from logitsurgery.surgery.verify.gates import Quality
from logitsurgery.surgery.verify.sizes import Disagreement, PruningLoss


@dataclass(frozen=True)
class Problem:
    """Something that fails the candidate whatever its figures."""

    cause: str
    message: str


@dataclass(frozen=True)
class Findings:
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of_problem(cls, cause: str, message: str) -> "Findings":
        return cls([Problem(cause, message)])

    def __add__(self, other: "Findings") -> "Findings":
        return Findings([*self.problems, *other.problems], [*self.warnings, *other.warnings])


@dataclass(frozen=True, kw_only=True)
class Tested:
    """What was tested, as a report states it. None means unknown, or that it does not apply."""

    kind: str  # "pruned", "trimmed", "rescue", "full", "server" or "drafter".
    rows: int | None = None  # The number of tokens that the head can emit.
    full_vocab: int | None = None
    quantization: str | None = None
    group_size: int | None = None
    calibrated: bool | None = None
    dtype: str | None = None  # The dtype in which the figures were computed.
    revision: str | None = None  # The Hub commit of the original model.
    estimated_speedup: float | None = None  # For one sequence, going by the bytes that a step reads.
    version: str = __version__
    date: str = field(default_factory=lambda: date.today().isoformat())


@dataclass(frozen=True)
class GreedyPair:
    """Where two greedy answers first differ, and why."""

    prompt: str
    shared: str  # The start that both answers have.
    reference: str  # The rest of each answer.
    candidate: str
    parted_at: int | None  # The index of the first token that differs. None if the answers are identical.
    why: str | None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The paths and flags that advice puts into its commands."""

    original: str | None = None  # The model to make new checkpoints from. Without it, advice has no commands.
    keepset: str | None = None  # The path of the candidate's keepset, if the candidate drops tokens.
    cost: StepCost | None = None
    prune_flags: tuple[str, ...] = ()  # Every advised `prune` needs these flags.
    fill: str = "-inf"


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """All that was found out about a candidate. Fields that `VerifyResult` has too are documented there."""

    candidate: str
    reference: str
    tested: Tested
    findings: Findings
    quality: Quality
    kept: int | None = None
    served_head: ServedHead | None = None
    by_source: dict[str, Figures] = field(default_factory=dict)  # Gated or not, the built-in prompts included.
    copy_misses: list[CopyMiss] = field(default_factory=list)
    unavailable: dict[str, str] = field(default_factory=dict)
    greedy: list[GreedyPair] = field(default_factory=list)
    disagreement: Disagreement | None = None
    pruning_loss: PruningLoss | None = None
    recipe: Recipe = field(default_factory=Recipe)
    remarks: tuple[str, ...] = ()  # Advice that does not depend on the gates.


def is_head_sound(findings: Findings) -> bool:
    """If the head is wrong, the figures describe that fault, and advice on keepsets or schemes would mislead."""
    return all(problem.cause == "dropped stop token" for problem in findings.problems)
