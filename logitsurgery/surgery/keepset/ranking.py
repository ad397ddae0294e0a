"""Orders the vocabulary by how likely unseen text is to need each token.

A token's score blends its share of each source with a prior from the tokenizer, which was trained on far more, and
more varied, text than any corpus here. `benchmarks/ranking.py` chose the defaults by leaving domains out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary

_ZIPF_POWER, _ZIPF_OFFSET = 1.6, 1000.0
_LEAST_LEFT = 0.05  # A token keeps this much of its share, however much longer tokens absorb.


@dataclass(frozen=True)
class Smoothing:
    prior: float = 0.3  # The prior has this share of the score.
    spread: float = 0.5  # Document frequency has this weight against plain frequency.
    balance: float = 0.5  # A source weighs as its size to this power, so with 0 all weigh the same.


@dataclass(frozen=True)
class Evidence:
    tokens: np.ndarray  # [V] occurrences
    spread: np.ndarray  # [V] documents that hold the token
    weight: float = 1.0


def tokenizer_prior(vocabulary: Vocabulary) -> np.ndarray:
    """[V] each token's likely share of the tokenizer's own training text."""
    model, prior = vocabulary.definition["model"], np.zeros(vocabulary.size)
    ids = np.array(list(vocabulary.pieces))
    # Zipf's law over the ids, which tokenizers give out roughly by frequency.
    prior[ids] = (np.arange(len(ids)) + _ZIPF_OFFSET) ** -_ZIPF_POWER
    if model["type"] == "BPE":
        # A merge takes its occurrences away from its two parts. An early token that lives on only inside longer
        # ones is therefore much rarer than its id suggests.
        by_piece, absorbed, made = model["vocab"], np.zeros(vocabulary.size), set()
        for merge in model["merges"]:
            left, right = merge.split(" ") if isinstance(merge, str) else merge
            whole = by_piece.get(left + right, vocabulary.size)
            if whole < vocabulary.size and whole not in made:
                made.add(whole)
                for part in filter(whole.__gt__, (by_piece.get(left, whole), by_piece.get(right, whole))):
                    absorbed[part] += prior[whole]
        prior = np.maximum(prior - absorbed, _LEAST_LEFT * prior)
    return prior / prior.sum()


def scores(sources: Sequence[Evidence], prior: np.ndarray, smoothing: Smoothing) -> np.ndarray:
    sources = [source for source in sources if source.weight and source.tokens.any()]
    sizes = np.array([source.tokens.sum() for source in sources], float)
    weights = np.array([source.weight for source in sources]) * sizes**smoothing.balance
    seen = np.zeros_like(prior)
    for source, weight in zip(sources, weights / weights.sum(), strict=True):
        seen += weight * (1 - smoothing.spread) * source.tokens / source.tokens.sum()
        seen += weight * smoothing.spread * source.spread / source.spread.sum()
    return (1 - smoothing.prior) * seen + smoothing.prior * prior


def rank(token_scores: np.ndarray, token_ids: Sequence[int], pinned: set[int]) -> np.ndarray:
    """The tokens, pinned ones first, then by falling score, then by id. Its first K are the keepset of size K."""
    ids = np.array(token_ids)
    return ids[np.lexsort((ids, -token_scores[ids], ~np.isin(ids, list(pinned))))]
