"""What a keepset of each size would cost, measured on the held-out documents."""

import math
from dataclasses import dataclass

import numpy as np

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary

STEP = 128  # Sizes are multiples of this, which suits the engines' kernels.
ANSWER = 256  # A typical answer has this many tokens.


@dataclass(frozen=True)
class CoverageAt:
    size: int
    coverage: float  # The weighted mean over the sources.
    answer_miss_chance: float  # A 256-token answer meets a dropped token this often, if misses are independent.
    by_source: dict[str, float]


@dataclass(frozen=True)
class DroppedToken:
    id: int
    text: str
    count: int


@dataclass(frozen=True)
class Curves:
    """Entry K of each curve is the share of held-out tokens that the first K of the ranking cover."""

    by_source: dict[str, np.ndarray]
    overall: np.ndarray
    tokens: int

    @classmethod
    def measure(
        cls, ranking: np.ndarray, held_out: dict[str, np.ndarray], weights: dict[str, float]
    ) -> "Curves | None":
        curves = {name: np.append(0, tokens[ranking].cumsum()) / tokens.sum() for name, tokens in held_out.items()}
        if not sum(weights[name] for name in curves):
            return None
        overall = np.average(list(curves.values()), axis=0, weights=[weights[name] for name in curves])
        return cls(curves, overall, int(sum(tokens.sum() for tokens in held_out.values())))

    def at(self, size: int) -> CoverageAt:
        coverage = min(1.0, float(self.overall[size]))
        by_source = {name: float(curve[size]) for name, curve in self.by_source.items()}
        return CoverageAt(size, coverage, 1 - coverage**ANSWER, by_source)

    def table(self, chosen: int, least: int) -> list[CoverageAt]:
        most = len(self.overall) - 1
        powers = (2**power for power in range(9, 20))
        return [self.at(size) for size in sorted({chosen, *powers}) if max(least, chosen // 8) <= size <= most]

    def smallest_size(self, coverage: float, least: int) -> int:
        """The smallest multiple of STEP that reaches `coverage`, or else every token."""
        most = len(self.overall) - 1
        sizes = range(math.ceil(least / STEP) * STEP, most + 1, STEP)
        return next((size for size in sizes if self.overall[size] >= coverage - 1e-12), most)


def tokens_to_tell(coverage: float) -> float:
    """Held-out tokens in which 30 misses are expected. With fewer, the miss rate is known to worse than a third."""
    return 30 / (1 - coverage) if coverage < 1 else math.inf


def most_frequent_dropped(tokens: np.ndarray, kept: np.ndarray, vocabulary: Vocabulary) -> list[DroppedToken]:
    dropped = tokens.copy()
    dropped[kept] = 0
    top = np.argsort(-dropped, kind="stable")[:20].tolist()
    return [DroppedToken(token, vocabulary.text(token), int(dropped[token])) for token in top if dropped[token]]
