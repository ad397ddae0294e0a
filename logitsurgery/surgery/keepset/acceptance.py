"""Estimates what a keepset on a drafter's head costs in accepted tokens."""

from dataclasses import dataclass

from logitsurgery.surgery.keepset.coverage import CoverageAt

DEFAULT_ACCEPTANCE = 0.7


@dataclass(frozen=True)
class Acceptance:
    """Estimates of the tokens that one speculative step yields: its accepted drafts, and the target's own token."""

    source: str
    coverage: float
    with_full_head: float
    with_keepset: float


def tokens_a_step(chance: float, draft_tokens: int) -> float:
    """A draft counts only if those before it were accepted too. Each is taken to have the same chance."""
    return sum(chance**place for place in range(draft_tokens + 1))


def estimate_acceptance(at: CoverageAt, draft_tokens: int, acceptance: float) -> list[Acceptance]:
    """`acceptance` is the chance with the full head. A drafter can't propose a token that its keepset drops."""
    full = tokens_a_step(acceptance, draft_tokens)
    return [
        Acceptance(source, coverage, full, tokens_a_step(acceptance * coverage, draft_tokens))
        for source, coverage in at.by_source.items()
    ]
