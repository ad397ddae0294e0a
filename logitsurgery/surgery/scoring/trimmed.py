"""A trimmed model's figures. Perplexity per token would mislead, since the text is cut into more tokens."""

import math
from dataclasses import dataclass, replace

import numpy as np
from tokenizers import Tokenizer

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.scoring.copies import BUILT_IN_VALUES, CopiedValue, find_copied_values, words_of
from logitsurgery.surgery.scoring.figures import Figures, finite, interval_by_document
from logitsurgery.surgery.scoring.recut import Recut, recut
from logitsurgery.surgery.scoring.scorers import Predictions, Scorer
from logitsurgery.surgery.scoring.texts import Text
from logitsurgery.surgery.scoring.trimmed_copies import Copier, TrimmedCopies, check_copies
from logitsurgery.surgery.trim.ids import IdMap

SHATTERED = 0.25  # A document is shattered if its tokens grow by more than this share, and by 10 or more.
_LEAST_GROWTH = 10


@dataclass(frozen=True)
class Baseline:
    """What the source model makes of the text."""

    text: Text
    vocabulary: Vocabulary
    predictions: Predictions
    answers: dict[str, str]  # Its free answers, by the built-in prompt that asks it to copy values.
    context: int


@dataclass(frozen=True)
class TrimmedQuality:
    figures: Figures  # For all gated text.
    by_source: dict[str, Figures]
    gated: dict[str, Figures]  # The sources that the gates apply to.
    copies: TrimmedCopies
    unscored_share: float  # The share of positions that could not be lined up, or no longer fit the context.


def score_trimmed(baseline: Baseline, scorer: Scorer, tokenizer: Tokenizer, ids: IdMap, label: str) -> TrimmedQuality:
    """`scorer` and `tokenizer` are the trimmed model's. The scorer takes and gives the source's ids."""

    def encode(text: str) -> list[int]:
        return [
            ids.kept[token] for token in tokenizer.encode(text, add_special_tokens=False).ids if token < len(ids.kept)
        ]

    text, vocabulary = baseline.text, baseline.vocabulary
    cut = recut(text, vocabulary, encode, baseline.context)
    predictions = scorer.run(cut.windows, label)
    spans = _Spans.of(text, cut, baseline.predictions, predictions)
    is_shattered = _shattered_positions(text, cut, spans)

    def summarise(of_positions: np.ndarray) -> Figures:
        figures = spans.summarise(of_positions[spans.first])
        return replace(figures, shattered=float(is_shattered[of_positions].mean())) if figures.positions else figures

    by_source = {name: summarise(text.source_of == at) for at, name in enumerate(text.sources)}
    copier = Copier(scorer.greedy, vocabulary, encode, baseline.context)
    own = [value for value in find_copied_values(text, vocabulary) if _is_written(value, baseline.predictions)]
    is_wrong = predictions.best != [token for window in cut.windows for token in window.targets]
    wrong_spans = [-1, *cut.span_of_trimmed[is_wrong]]
    doubtful = [value for value in own if np.isin(cut.span_of_source[value.positions], wrong_spans).any()]
    return TrimmedQuality(
        figures=summarise(text.gated),
        by_source=by_source,
        gated={name: summarise(mask) for name, mask in text.gated_sources.items()},
        copies=check_copies(copier, words_of(text, vocabulary), baseline.answers, own, doubtful),
        unscored_share=float((cut.span_of_source[text.gated] < 0).mean()),
    )


def _is_written(value: CopiedValue, predictions: Predictions) -> bool:
    """Whether this is a value of the user's that the source would have written just there."""
    return value.source != BUILT_IN_VALUES and predictions.best[value.positions].tolist() == value.tokens


def _shattered_positions(text: Text, cut: Recut, spans: "_Spans") -> np.ndarray:
    """Whether each position's document is shattered, in what the model writes or together with its prompts."""
    firsts = np.cumsum([0, *(len(window.positions) for window in text.windows[:-1])])
    is_shattered = np.zeros(len(text.document_of), bool)
    for documents, tokens in ((spans.document, spans.tokens), (text.document_of[firsts], cut.window_tokens.T)):
        names, index = np.unique(documents, return_inverse=True)
        before, after = (np.bincount(index, side) for side in tokens)
        grew = after - before > np.maximum(SHATTERED * before, _LEAST_GROWTH - 1)
        is_shattered |= np.isin(text.document_of, names[grew])
    return is_shattered


@dataclass(frozen=True)
class _Spans:
    """One value a span. Where there are two rows, the source's comes first."""

    first: np.ndarray  # The span's first position in the source's text.
    document: np.ndarray
    bytes: np.ndarray
    tokens: np.ndarray  # [2, spans]
    bits: np.ndarray  # [2, spans]
    agrees: np.ndarray  # Both put the same token first where the span begins.

    @classmethod
    def of(cls, text: Text, cut: Recut, before: Predictions, after: Predictions) -> "_Spans":
        scored = np.flatnonzero(cut.span_of_source >= 0)
        sides = ((cut.span_of_source[scored], before.logprobs[scored]), (cut.span_of_trimmed, after.logprobs))
        first, first_after = (np.unique(spans, return_index=True)[1] for spans, _ in sides)
        first = scored[first]
        return cls(
            first=first,
            document=text.document_of[first],
            bytes=cut.span_bytes,
            tokens=np.array([np.bincount(spans) for spans, _ in sides]),
            bits=np.array([np.bincount(spans, -logprobs / math.log(2)) for spans, logprobs in sides]),
            agrees=before.best[first] == after.best[first_after],
        )

    def summarise(self, which: np.ndarray) -> Figures:
        if not which.any():
            return Figures()
        tokens, bits, documents = self.tokens[:, which], self.bits[:, which], self.document[which]
        alike, size = (tokens == 1).all(0), self.bytes[which].sum()
        with np.errstate(all="ignore"):
            growths = {"bits_growth": (bits[1] - bits[0]) / bits[0].mean()}
        growths["token_growth"] = (tokens[1] - tokens[0]) / tokens[0].mean()
        figures = Figures(
            positions=int(tokens[0].sum()),
            documents=len(np.unique(documents)),
            top1_agreement=float(self.agrees[which][alike].mean()) if alike.any() else None,
            reference_bits_per_byte=finite(bits[0].sum() / size),
            bits_per_byte=finite(bits[1].sum() / size),
            added_bits=finite((bits[1] - bits[0]).sum() / size),
            bits_growth=finite(growths["bits_growth"].mean()),
            token_growth=float(growths["token_growth"].mean()),
            cut_alike=float(alike.sum() / tokens[0].sum()),
        )
        intervals = {name: interval_by_document(values, documents, -1, math.inf) for name, values in growths.items()}
        return replace(figures, intervals=intervals)
