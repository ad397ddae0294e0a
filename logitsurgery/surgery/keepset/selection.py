"""From counts to a keepset: rank the vocabulary, measure what each size covers, and keep the first K."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

import numpy as np

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.keepset import origin
from logitsurgery.surgery.keepset.counts import HELD_OUT, USED, Counts, SourceCounts
from logitsurgery.surgery.keepset.coverage import Curves, tokens_to_tell
from logitsurgery.surgery.keepset.pieces import Pieces
from logitsurgery.surgery.keepset.ranking import Evidence, Smoothing, rank, scores, tokenizer_prior

FEWEST_DOCUMENTS = 20  # A smaller source can't spare any to hold out.


@dataclass(frozen=True)
class Ranked:
    """The vocabulary in the order in which it is kept, with what that order was made from."""

    vocabulary: Vocabulary
    counts: Counts
    weights: Mapping[str, float]  # The key is a source's name.
    pins: Mapping[str, set[int]]  # The key is the reason for pinning.
    pinned: int  # The number of pinned tokens, which come first in `ranking`.
    ranking: np.ndarray
    curves: Curves | None  # None if no document was held out.

    def keepset(self, size: int, model: str) -> Keepset:
        made_from = {
            "model": model,
            "form": origin.describe_form(self.vocabulary),
            "smoothing": asdict(Smoothing()),
            "sources": [self._describe(source) for source in self.counts.sources],
            "ranking": origin.pack(self.ranking, "<u4"),
        }
        pinned = {reason: sorted(tokens) for reason, tokens in self.pins.items() if tokens}
        keep_ids = tuple(np.sort(self.ranking[:size]).tolist())
        return Keepset(keep_ids, self.vocabulary.size, self.vocabulary.fingerprint, pinned, made_from)

    def _describe(self, source: SourceCounts) -> dict[str, object]:
        return {
            "name": source.name,
            **source.reading,
            "weight": self.weights[source.name],
            "tokens": int(source.tokens[USED].sum()),
            "holdout": self.counts.holdout if source.tokens[HELD_OUT].any() else 0,
            "document_hashes": origin.pack(source.sketch, "<i8"),
        }

    def warnings(self, coverage: float | None) -> list[str]:
        """`coverage` is what the user asked for, if anything."""
        warnings = []
        for source in self.counts.sources:
            if source.missing_shards:
                warnings.append(f"The counts of {source.name} lack the shards {source.missing_shards}.")
            if self.counts.holdout and not source.tokens[HELD_OUT].any():
                warnings.append(f"{source.name} is too small to hold documents out, so its coverage is unknown.")
        if self.curves and coverage is not None and self.curves.tokens < tokens_to_tell(coverage):
            needed = f"about {tokens_to_tell(coverage):,.0f}" if coverage < 1 else "endlessly many"
            warnings.append(
                f"The corpus is too small to tell a coverage of {coverage}: that takes {needed} held-out tokens, and "
                f"there are {self.curves.tokens:,}. K is a guess; add text."
            )
        return warnings


@stage("Ranking the tokens")
def rank_vocabulary(
    vocabulary: Vocabulary,
    counts: Counts,
    weights: Mapping[str, float],
    pins: Mapping[str, set[int]],
    pieces: Pieces | None = None,
) -> Ranked:
    """With `pieces`, each token comes after those that lead to it. With no counts, the tokenizer's prior decides."""
    evidence = [Evidence(one.tokens[USED], one.spread[USED], weights[one.name]) for one in counts.sources]
    if evidence and not any(one.weight and one.tokens.any() for one in evidence):
        raise SurgeryError("No source with a weight above 0 gave any tokens.")
    pinned = set().union(*pins.values())
    prior = tokenizer_prior(vocabulary)
    ranking = rank(scores(evidence, prior, Smoothing()) if evidence else prior, list(vocabulary.pieces), pinned)
    if pieces:
        ranking = np.array(pieces.closed(ranking.tolist()))
    held_out = {one.name: one.tokens[HELD_OUT] for one in counts.sources if one.tokens[HELD_OUT].any()}
    curves = Curves.measure(ranking, held_out, dict(weights))
    return Ranked(vocabulary, counts, weights, pins, len(pinned), ranking, curves)


def use_small_sources_whole(counts: Counts) -> Counts:
    """A source of few documents, or of a few repeated ones, can't spare any to hold out."""
    return replace(counts, sources=[one if _can_spare(one) else _all_used(one) for one in counts.sources])


def _can_spare(source: SourceCounts) -> bool:
    used, held_out = source.tokens.sum(1)
    return bool(source.documents.sum() >= FEWEST_DOCUMENTS and 2 * used >= held_out)


def _all_used(source: SourceCounts) -> SourceCounts:
    def moved(array: np.ndarray) -> np.ndarray:
        return np.stack([array.sum(0), np.zeros_like(array[0])])

    return replace(source, tokens=moved(source.tokens), spread=moved(source.spread), documents=moved(source.documents))
