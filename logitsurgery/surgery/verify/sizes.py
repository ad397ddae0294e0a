"""What pruning costs, token by token and at every K."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.keepset.coverage import STEP
from logitsurgery.surgery.verify.copies import CopiedValue, Copies
from logitsurgery.surgery.verify.figures import of_exact_rows
from logitsurgery.surgery.verify.gates import HEAD_GATES, GateOptions, Quality, judge
from logitsurgery.surgery.verify.texts import Text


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
    """Entry K of each curve is the figure of a head that keeps the first K tokens of the ranking.

    The arrays of shape [S, ...] have a row for each source that the gates judge.
    """

    ranking: np.ndarray
    positions: dict[str, int]  # By source.
    mass: np.ndarray  # [S, V] holds each token's mean probability under the reference.
    agreement: np.ndarray  # [S, V + 1]
    lost: np.ndarray  # [S, V + 1]
    values: Sequence[CopiedValue]
    value_sizes: list[float]  # Each copied value needs at least this K. Infinity means that no K is enough.
    margins: np.ndarray | float = 0  # [S]: a recorded or served list puts the gated lost mass this far above `lost`.

    @classmethod
    def measure(
        cls, ranking: np.ndarray, text: Text, mass: np.ndarray, firsts: np.ndarray, values: Sequence[CopiedValue]
    ) -> "SizeCurves":
        """`mass` is summed per source. `firsts` [N] is the token that both models rank first once kept, or -1."""
        positions = {name: int(mask.sum()) for name, mask in text.gated_sources.items()}
        counts, rank_of = np.array(list(positions.values()))[:, None], np.argsort(ranking)
        wins = [
            np.bincount(firsts[mask & (firsts >= 0)], minlength=len(ranking)) for mask in text.gated_sources.values()
        ]
        agreement = np.pad(np.array(wins)[:, ranking].cumsum(1), ((0, 0), (1, 0))) / counts
        lost = np.pad(mass[:, ranking[::-1]].cumsum(1)[:, ::-1], ((0, 0), (0, 1))) / counts
        sizes = [float(rank_of[value.tokens].max() + 1) for value in values]
        return cls(ranking, positions, mass / counts, agreement, lost, values, sizes)

    def overall(self, by_source: np.ndarray) -> np.ndarray:
        """The mean over all positions."""
        return np.average(by_source, axis=0, weights=list(self.positions.values()))

    def at(self, size: int) -> AtSize:
        agreement, lost = (float(self.overall(curve[:, size])) for curve in (self.agreement, self.lost))
        return AtSize(size, round(agreement, 12), lost, self.copies(size).miss_rate)

    def copies(self, size: int) -> Copies:
        return Copies(
            self.values, [one for one, least in zip(self.values, self.value_sizes, strict=True) if least > size]
        )

    def quality(self, size: int) -> Quality:
        columns = zip(self.positions.items(), self.agreement[:, size], self.lost[:, size] + self.margins, strict=True)
        by_source = {name: of_exact_rows(count, float(top1), float(lost)) for (name, count), top1, lost in columns}
        at = self.at(size)
        figures = of_exact_rows(sum(self.positions.values()), at.top1_agreement, at.lost_mass)
        return Quality(gates=HEAD_GATES, figures=figures, by_source=by_source, copies=self.copies(size))

    def passes(self, size: int, options: GateOptions) -> bool:
        return all(gate.passed for gate in judge(self.quality(size), options))

    def passing_size(self, above: int, most: int, options: GateOptions) -> int | None:
        larger = [*range(above // STEP * STEP + STEP, most, STEP), most]
        return next((size for size in larger if size > above and self.passes(size, options)), None)


@dataclass(frozen=True)
class PruningLoss:
    """Pruning's part in the figures."""

    missed_tokens: list[MissedToken]  # Worst first: every dropped top-1 token, and enough others to pass.
    by_size: list[AtSize]
    passing: AtSize | None  # The smallest larger K that would pass.


def assess(
    curves: SizeCurves, reference_best: np.ndarray, kept: int, options: GateOptions, vocabulary: Vocabulary
) -> PruningLoss:
    vocab, most, mass = len(curves.ranking), len(vocabulary.pieces), curves.overall(curves.mass)
    sizes = {kept, *(int(size) // STEP * STEP for size in np.geomspace(max(STEP, kept / 4), most, 24))}
    by_size = [curves.at(size) for size in sorted(sizes) if 0 < size <= vocab]

    is_dropped = np.ones(vocab, bool)
    is_dropped[curves.ranking[:kept]] = False
    misses = np.bincount(reference_best[is_dropped[reference_best]], minlength=vocab)
    order = np.lexsort((-mass, -misses))
    order = order[is_dropped[order] & np.isin(order, list(vocabulary.pieces))]
    excess = curves.lost[:, kept] - options.max_lost_mass
    by_source = zip(curves.mass[:, order].cumsum(1), excess, strict=True)
    needed = max((int(np.searchsorted(regained, over)) + 1 for regained, over in by_source if over > 0), default=0)
    worst = order[: max(needed, int(np.count_nonzero(misses)))].tolist()
    missed = [MissedToken(token, vocabulary.text(token), int(misses[token]), float(mass[token])) for token in worst]
    passing_size = curves.passing_size(kept, most, options)
    return PruningLoss(missed, by_size, curves.at(passing_size) if passing_size else None)
