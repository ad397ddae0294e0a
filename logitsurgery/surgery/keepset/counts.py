"""Token counts by source: making them, merging them, and their file format."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from logitsurgery.errors import SurgeryError, check_format_version
from logitsurgery.runtime_patch.format.limits import (
    load_json,
)
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.corpus import Corpus
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.io.storage import staged_file

FORMAT_VERSION = 1
SKETCH = 2048  # The number of document hashes that are remembered for each source.
USED, HELD_OUT = 0, 1
_ARRAYS = ("tokens", "spread", "documents", "sketch")


def is_held_out(key: int, share: float) -> bool:
    """By content, so that copies of a document fall on one side, on every machine."""
    return key % 10_000 < round(share * 10_000)


@dataclass(frozen=True)
class SourceCounts:
    """The first axis of each array is USED or HELD_OUT."""

    name: str
    reading: dict[str, Any]  # The options with which to read the source again.
    fields: list[str]  # The fields that were read.
    parts: list[dict[str, Any]]  # Each run that was summed has its shard here, and a digest of its counts.
    tokens: np.ndarray  # [2, V] occurrences
    spread: np.ndarray  # [2, V] documents that hold the token
    documents: np.ndarray  # [2]
    sketch: np.ndarray  # The smallest document hashes are an even sample that merges exactly.

    def __add__(self, other: "SourceCounts") -> "SourceCounts":
        if {part["digest"] for part in self.parts} & {part["digest"] for part in other.parts} - {None}:
            raise SurgeryError(f"The same counts of {self.name} were given twice.")
        if self.parts[0]["shard"][1] != other.parts[0]["shard"][1]:
            raise SurgeryError(f"Counts of {self.name} come from different splits (--shard i/n), so they overlap.")
        sums = {name: getattr(self, name) + getattr(other, name) for name in ("tokens", "spread", "documents")}
        fields, sketch = sorted({*self.fields, *other.fields}), np.union1d(self.sketch, other.sketch)[:SKETCH]
        reading = self.reading if self.tokens.any() else other.reading
        return replace(self, reading=reading, fields=fields, parts=self.parts + other.parts, sketch=sketch, **sums)

    @property
    def missing_shards(self) -> list[int]:
        return sorted(set(range(self.parts[0]["shard"][1])) - {part["shard"][0] for part in self.parts})


@dataclass(frozen=True)
class Counts:
    fingerprint: str
    holdout: float
    sources: list[SourceCounts]


def count(corpus: Corpus, holdout: float, max_tokens: int | None = None, shard: tuple[int, int] = (0, 1)) -> Counts:
    """`shard` says which part of a larger job this corpus is."""
    vocab = corpus.vocabulary.size
    sources = {
        source.name: SourceCounts(
            source.name,
            {},
            [],
            [],
            np.zeros((2, vocab), np.int64),
            np.zeros((2, vocab), np.int64),
            np.zeros(2, np.int64),
            np.zeros(0, np.int64),
        )
        for source in corpus.sources
    }
    with progress("Counting", "tokens", max_tokens) as advance:
        for batch in _batches(corpus, max_tokens):
            for name in {document.source for document in batch}:
                mine = [document for document in batch if document.source == name]
                sources[name] = _with_documents(sources[name], mine, holdout, advance)
    corpus.check_fields()
    if shard[1] == 1:  # A shard may well be empty.
        corpus.check_read({name for name, one in sources.items() if one.tokens.any()})
    for source, (name, one) in zip(corpus.sources, sources.items(), strict=True):
        digest = hashlib.sha256(one.tokens.tobytes() + bytes(str(shard), "ascii")).hexdigest()[:16]
        part = {"shard": list(shard), "digest": digest if one.tokens.any() else None}
        sources[name] = replace(
            one, reading=corpus.how_to_reread(source), fields=sorted(corpus.summaries[name].fields), parts=[part]
        )
    return Counts(corpus.vocabulary.fingerprint, holdout, list(sources.values()))


def _batches(corpus: Corpus, max_tokens: int | None) -> Iterator[list[Document]]:
    if max_tokens is None:
        return chain.from_iterable(map(corpus.batches, corpus.sources))
    documents = corpus.first_tokens(max_tokens)
    return iter(lambda: list(islice(documents, 512)), [])


def _with_documents(
    counts: SourceCounts, documents: list[Document], holdout: float, advance: Callable[[int], None]
) -> SourceCounts:
    """Adds to the arrays in place."""
    vocab = counts.tokens.shape[1]
    for side in (USED, HELD_OUT):
        ids = [one.counted_ids for one in documents if is_held_out(one.key, holdout) == side]
        lengths = np.array(list(map(len, ids)), np.int64)
        flat = np.fromiter(chain.from_iterable(ids), np.int64, int(lengths.sum()))
        owner = np.repeat(np.arange(len(ids)), lengths)
        pairs = np.sort(owner * vocab + flat)
        counts.tokens[side] += np.bincount(flat, minlength=vocab)
        counts.spread[side] += np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % vocab, minlength=vocab)
        counts.documents[side] += np.count_nonzero(lengths)
        advance(len(flat))
    keys = np.array([document.key for document in documents], np.int64)
    return replace(counts, sketch=np.union1d(counts.sketch, keys)[:SKETCH])


def merge(all_counts: Iterable[Counts]) -> Counts:
    first, *others = all_counts
    sources: dict[str, SourceCounts] = {}
    for counts in (first, *others):
        if counts.holdout != first.holdout:
            raise SurgeryError(f"Counts made with --holdout {first.holdout} and {counts.holdout} can't be merged.")
        for one in counts.sources:
            sources[one.name] = sources[one.name] + one if one.name in sources else one
    return replace(first, sources=list(sources.values()))


def write_counts(counts: Counts, path: Path) -> None:
    described = [{key: getattr(one, key) for key in ("name", "reading", "fields", "parts")} for one in counts.sources]
    header = {
        "format": "counts",
        "format_version": FORMAT_VERSION,
        "tokenizer_fingerprint": counts.fingerprint,
        "holdout": counts.holdout,
        "sources": described,
    }
    arrays = {f"{index}.{key}": getattr(one, key) for index, one in enumerate(counts.sources) for key in _ARRAYS}
    with staged_file(path) as partial:
        partial.write_bytes(save(arrays, {"logitsurgery": json.dumps(header)}))


def read_counts(path: Path, vocabulary: Vocabulary) -> Counts:
    try:
        with safe_open(path, "numpy") as file:
            header = load_json(file.metadata()["logitsurgery"], path)
            if header["format"] != "counts":
                raise SurgeryError(f"{path} holds a {header['format']}, not counts.")
            check_format_version(header["format_version"], FORMAT_VERSION, str(path))
            sources = [
                SourceCounts(**described, **{key: file.get_tensor(f"{index}.{key}") for key in _ARRAYS})
                for index, described in enumerate(header["sources"])
            ]
            counts = Counts(header["tokenizer_fingerprint"], header["holdout"], sources)
    except SurgeryError:
        raise
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise SurgeryError(f"Can't read {path} as counts from `build-keepset --save-counts`: {error}") from error
    if counts.fingerprint != vocabulary.fingerprint or any(one.tokens.shape != (2, vocabulary.size) for one in sources):
        raise SurgeryError(f"{path} was counted for another tokenizer or vocabulary size. Count again for this model.")
    return counts
