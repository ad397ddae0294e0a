"""The one document type. Counting, calibration and verification all take it, so they agree on what counts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.chat import Rendered
from logitsurgery.surgery.corpus.plain import end_of_piece

_LONGEST = 1 << 16  # The tokenizer takes over 100 bytes of memory for each character, so longer texts are cut.


@dataclass(frozen=True)
class Document:
    ids: list[int]
    counted: np.ndarray | None  # True for each id that the model would write. None means all of them.
    source: str
    key: int  # A hash of the record's content.
    text: str | None = None  # The ids were cut from this, or are a window of those that were.

    @property
    def counted_ids(self) -> Sequence[int]:
        return self.ids if self.counted is None else np.asarray(self.ids)[self.counted].tolist()

    @property
    def mask(self) -> np.ndarray:
        return np.ones(len(self.ids), bool) if self.counted is None else self.counted

    @cached_property
    def positions(self) -> list[int]:
        """The positions whose logits predict a counted token."""
        return list(np.flatnonzero(self.mask[1:]).tolist())

    @property
    def targets(self) -> list[int]:
        return [self.ids[position + 1] for position in self.positions]

    def windows(self, length: int, start: list[int]) -> Iterator["Document"]:
        """Pieces of at most `length` ids that each begin with `start`, and together predict every counted token."""
        ids, counted = self.ids, self.mask
        if self.counted is not None and ids[: len(start)] == start:
            ids, counted = ids[len(start) :], counted[len(start) :]
        elif self.counted is not None and len(ids) <= length:
            start = []  # A template or a list of ids has already said how the text begins.
        room, at = length - len(start), 0
        counted_at = np.flatnonzero(counted)
        while len(counted_at) and at <= counted_at[-1]:
            first = int(counted_at[np.searchsorted(counted_at, at)])
            # A window that can't begin where the document does gives a quarter of its room to context.
            begin = 0 if first < room and at == 0 else max(0, first - room // 4)
            mask = counted[begin : begin + room].copy()
            mask[: first - begin] = False
            at = begin + int(np.flatnonzero(mask)[-1]) + 1
            mask = np.concatenate([np.zeros(len(start), bool), mask[: at - begin]])
            window = Document(start + ids[begin:at], mask, self.source, self.key, self.text)
            if window.positions:
                yield window

    def first_positions(self, count: int) -> "Document":
        if count >= len(self.positions):
            return self
        end = self.positions[count - 1] + 2
        return replace(self, ids=self.ids[:end], counted=None if self.counted is None else self.counted[:end])


@dataclass(frozen=True)
class Untokenized:
    """Text that waits for its batch. Rendered text has spans; plain text counts whole."""

    content: str | Rendered | Document
    key: int

    def __len__(self) -> int:
        if isinstance(self.content, Rendered):
            return len(self.content.text)
        if isinstance(self.content, Document):
            return len(self.content.ids)
        return len(self.content)

    def pieces(self) -> Iterator["Untokenized"]:
        """Itself, or pieces of it if it is long. A piece in which nothing counts is left out."""
        content = self.content
        if isinstance(content, Document) or len(self) <= _LONGEST:
            yield self
            return
        text, start = content if isinstance(content, str) else content.text, 0
        while start < len(text):
            end = end_of_piece(text, start, _LONGEST)
            if isinstance(content, str):
                yield Untokenized(text[start:end], self.key)
            else:
                inside = [(first, last) for first, last in content.spans if first < end and last > start]
                spans = [(max(first, start) - start, min(last, end) - start) for first, last in inside]
                if spans:
                    yield Untokenized(Rendered(text[start:end], spans), self.key)
            start = end


def tokenize(batch: list[Untokenized], source: str, vocabulary: Vocabulary) -> list[Document]:
    plain = [item.content for item in batch if isinstance(item.content, str)]
    chats = [item.content.text for item in batch if isinstance(item.content, Rendered)]
    fast = iter(vocabulary.backend.encode_batch_fast(plain, add_special_tokens=False))  # It computes no offsets.
    with_offsets = iter(vocabulary.backend.encode_batch(chats, add_special_tokens=False))
    documents = []
    for item in batch:
        if isinstance(item.content, str):
            documents.append(Document(next(fast).ids, None, source, item.key, item.content))
        elif isinstance(item.content, Rendered):
            encoding = next(with_offsets)
            starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            counted = np.zeros(len(starts), bool)
            for start, end in item.content.spans:
                # Some tokenizers trim a token's offsets of its spaces, down to nothing.
                counted |= (ends > start) & ((starts < end) | (ends <= end))
            documents.append(Document(encoding.ids, counted, source, item.key, item.content.text))
        else:
            documents.append(item.content)
    if vocabulary.has_tokens_without_logit:
        return [_with_logits_only(document, vocabulary.size) for document in documents]
    return documents


def _with_logits_only(document: Document, size: int) -> Document:
    """Text can spell a token past the model's `vocab_size`, which the model can't write and may be unable to read."""
    if max(document.ids, default=0) < size:
        return document
    ids = np.array(document.ids)
    counted = None if document.counted is None else document.counted[ids < size]
    return replace(document, ids=ids[ids < size].tolist(), counted=counted)
