"""What pruning costs, token by token and at every K."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.keepset.coverage import STEP
from logitsurgery.surgery.scoring.copies import CopiedValue
from logitsurgery.surgery.scoring.gates import Limits


@dataclass(frozen=True)
class MissedToken:
    id: int
    text: str
    top1_misses: int  # The number of positions at which the token was the reference's first choice.
    lost_mass: float


@dataclass(frozen=True)
class Disagreement:
    """The shares of all positions at which the top token differs, by cause. They add up to 1 - `top1_agreement`."""

    dropped_tokens: float  # The reference's first choice is dropped.
    changed_logits: float  # The first choice is kept, but quantization or another dtype put another token first.


@dataclass(frozen=True)
class AtSize:
    size: int
    top1_agreement: float
    lost_mass: float
    copy_miss_rate: float | None


@dataclass(frozen=True)
class SizeCurves:
    """Entry K of each curve is the figure of a head that keeps the first K tokens of the ranking."""

    ranking: np.ndarray
    mass: np.ndarray  # [V] holds each token's mean probability under the reference.
    agreement: np.ndarray
    lost: np.ndarray
    copy_sizes: np.ndarray  # Each copied value needs at least this K.

    @classmethod
    def measure(
        cls, ranking: np.ndarray, mass: np.ndarray, firsts: np.ndarray, values: Sequence[CopiedValue]
    ) -> "SizeCurves":
        """`firsts` holds, for each token, the share of positions where both heads put it first if it is kept."""
        rank_of = np.argsort(ranking)
        agreement = np.append(0, firsts[ranking].cumsum()).round(12)
        lost = np.append(mass[ranking][::-1].cumsum()[::-1], 0)
        return cls(ranking, mass, agreement, lost, np.array([rank_of[value.tokens].max() + 1 for value in values]))

    def at(self, size: int) -> AtSize:
        copy_miss_rate = float((self.copy_sizes > size).mean()) if len(self.copy_sizes) else None
        return AtSize(size, float(self.agreement[size]), float(self.lost[size]), copy_miss_rate)

    def passes(self, size: int, limits: Limits) -> bool:
        at = self.at(size)
        copies_pass = all(gate.passed for gate in limits.judge_copies(at.copy_miss_rate))
        return at.top1_agreement >= limits.min_agreement and at.lost_mass <= limits.max_lost_mass and copies_pass

    def passing_size(self, above: int, most: int, limits: Limits) -> int | None:
        larger = range(above // STEP * STEP + STEP, most + 1, STEP)
        return next((size for size in larger if self.passes(size, limits)), None)


@dataclass(frozen=True)
class Damage:
    """Pruning's part in the figures."""

    missed_tokens: list[MissedToken]  # The worst come first. They are every first choice, and enough more to pass.
    by_size: list[AtSize]
    passing: AtSize | None  # The smallest larger K that would pass.


def assess(curves: SizeCurves, reference_best: np.ndarray, kept: int, limits: Limits, vocabulary: Vocabulary) -> Damage:
    vocab, most, mass = len(curves.ranking), len(vocabulary.pieces), curves.mass
    sizes = {kept, *(int(size) // STEP * STEP for size in np.geomspace(max(STEP, kept / 4), most, 24))}
    by_size = [curves.at(size) for size in sorted(sizes) if 0 < size <= vocab]

    is_dropped = np.ones(vocab, bool)
    is_dropped[curves.ranking[:kept]] = False
    misses = np.bincount(reference_best[is_dropped[reference_best]], minlength=vocab)
    order = np.lexsort((-mass, -misses))
    order = order[is_dropped[order] & np.isin(order, list(vocabulary.pieces))]
    excess = curves.lost[kept] - limits.max_lost_mass
    needed = int(np.searchsorted(mass[order].cumsum(), excess)) + 1 if excess > 0 else 0
    worst = order[: max(needed, int(np.count_nonzero(misses)))].tolist()
    missed = [MissedToken(token, vocabulary.text(token), int(misses[token]), float(mass[token])) for token in worst]
    passing_size = curves.passing_size(kept, most, limits)
    return Damage(missed, by_size, curves.at(passing_size) if passing_size else None)
