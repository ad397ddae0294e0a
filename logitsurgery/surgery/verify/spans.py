"""Aligns a trimmed model's tokenization of a text with its source model's. All ids here are the source's.

Positions no longer match, but both tokenizations spell the same bytes. A *span* is the text between two neighbouring
token boundaries that both share. Both models are scored on the same spans, in bits per byte. Perplexity per token would
mislead, since the trimmed model cuts the text into more tokens.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.verify.figures import Figures, finite, interval_by_document
from logitsurgery.surgery.verify.texts import Text

SHATTERED = 0.25  # A document is shattered if its tokens grow by more than this share, and by 10 or more.
_LEAST_GROWTH = 10
LONGEST_WINDOW = 2 * CONTEXT  # The most tokens that a window may grow to when it is tokenized again.
Encode = Callable[[str], list[int]]


@dataclass(frozen=True)
class Predictions:
    """Each array has one value per position."""

    logprobs: np.ndarray  # The logprob of the text's own next token.
    best: np.ndarray


@dataclass(frozen=True)
class Recut:
    windows: list[Document]
    span_of_source: np.ndarray  # The span of each position of the source's text, or -1 if it is not scored.
    span_of_trimmed: np.ndarray  # The span of each position of `windows`, all of which are scored.
    span_bytes: np.ndarray
    window_tokens: np.ndarray  # [windows, 2]: each window's token count under both tokenizers, scored or not.


def recut(text: Text, vocabulary: Vocabulary, encode: Encode, context: int) -> Recut:
    """`encode` is the trimmed tokenizer. A window that grows past `context` loses its end."""
    encode = lru_cache(64)(encode)
    windows, of_source, of_trimmed, sizes, tokens = [], [], [], [], []
    count = 0
    for window in text.windows:
        one = _recut_window(window, vocabulary, encode, context)
        windows += one.windows
        of_source.append(np.where(one.span_of_source < 0, -1, one.span_of_source + count))
        of_trimmed.append(one.span_of_trimmed + count)
        sizes.append(one.span_bytes)
        tokens.append(one.window_tokens)
        count += len(one.span_bytes)
    return Recut(windows, *map(np.concatenate, (of_source, of_trimmed, sizes, tokens)))


def _recut_window(window: Document, vocabulary: Vocabulary, encode: Encode, context: int) -> Recut:
    start = vocabulary.start if window.ids[: len(vocabulary.start)] == vocabulary.start else []
    old = window.ids[len(start) :]
    new = encode(window.text if window.text is not None else vocabulary.backend.decode(old, skip_special_tokens=False))
    old_edges, new_edges = _edges(old, vocabulary), _edges(new, vocabulary)
    found = vocabulary.spell(new).find(vocabulary.spell(old))
    # A window that was cut short keeps its whole text, so only the new tokens that spell its own bytes count.
    is_inside = (new_edges[:-1] >= found) & (new_edges[:-1] < found + old_edges[-1])
    tokens = np.array([[len(old), is_inside.sum() if found >= 0 else len(old)]])
    # `at_old` and `at_new` index the tokens that follow each shared boundary.
    edges, at_old, at_new = np.intersect1d(old_edges + found, new_edges, return_indices=True)
    if found < 0 or len(edges) < 2:
        nothing = np.zeros(0, np.int64)
        return Recut([], np.full(len(window.positions), -1), nothing, nothing, tokens)
    fits = at_new - at_new[0] <= context - len(start)
    edges, at_old, at_new = edges[fits], at_old[fits], at_new[fits]

    uncounted = np.append(0, np.cumsum(~window.mask[len(start) :]))
    is_scored = np.diff(uncounted[at_old]) == 0
    is_scored[:1] &= bool(start)  # Nothing predicts a window's first token.
    numbers = np.where(is_scored, np.cumsum(is_scored) - 1, -1)
    of_old = np.full(len(window.ids), -1)
    of_old[len(start) + at_old[0] : len(start) + at_old[-1]] = np.repeat(numbers, np.diff(at_old))
    of_new = np.append(np.full(len(start), -1), np.repeat(numbers, np.diff(at_new)))
    trimmed = replace(window, ids=start + new[at_new[0] : at_new[-1]], counted=of_new >= 0)
    of_source = of_old[np.array(window.positions) + 1]
    windows = [trimmed] if is_scored.any() else []
    return Recut(windows, of_source, of_new[of_new >= 0], np.diff(edges)[is_scored], tokens)


def _edges(tokens: list[int], vocabulary: Vocabulary) -> np.ndarray:
    """The byte offset of each token, followed by the offset of the end."""
    return np.cumsum([0, *(len(vocabulary.spell([token])) for token in tokens)])


@dataclass(frozen=True)
class Spans:
    """Each array has one value per span. In arrays with two rows, the source model's row comes first."""

    first: np.ndarray  # The span's first position in the source's text.
    document: np.ndarray
    bytes: np.ndarray
    tokens: np.ndarray  # [2, spans]
    bits: np.ndarray  # [2, spans]
    agrees: np.ndarray  # Both models have the same top token where the span begins.

    @classmethod
    def of(cls, text: Text, cut: Recut, before: Predictions, after: Predictions) -> "Spans":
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


def shattered_positions(text: Text, cut: Recut, spans: Spans) -> np.ndarray:
    """Whether each position's document is shattered (see SHATTERED), counted with or without its prompts."""
    firsts = np.cumsum([0, *(len(window.positions) for window in text.windows[:-1])])
    is_shattered = np.zeros(len(text.document_of), bool)
    for documents, tokens in ((spans.document, spans.tokens), (text.document_of[firsts], cut.window_tokens.T)):
        names, index = np.unique(documents, return_inverse=True)
        before, after = (np.bincount(index, side) for side in tokens)
        grew = after - before > np.maximum(SHATTERED * before, _LEAST_GROWTH - 1)
        is_shattered |= np.isin(text.document_of, names[grew])
    return is_shattered
