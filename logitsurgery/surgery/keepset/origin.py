"""A keepset's `origin`: its ranking and its corpus, by which `verify` finds held-out text and a K that would pass."""

import base64
import hashlib
import json
import os
import zlib
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.runtime_patch.format.keepset_files import files_read, read_keepset
from logitsurgery.runtime_patch.format.limits import (
    MAX_VOCAB,
)
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint
from logitsurgery.surgery.checkpoint.gguf_tokenizer import SPACE
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.corpus import Corpus
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.io.notes import path_at, place_of, read_note, write_note
from logitsurgery.surgery.io.paths import relative_to, shareable
from logitsurgery.surgery.keepset.counts import SKETCH, is_held_out
from logitsurgery.surgery.options.fields import PathLike

_REREAD = 250_000  # At most this many documents of a source are read again.


def pack(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(zlib.compress(values.astype(dtype).tobytes())).decode()


def _unpack(text: Any, dtype: str) -> np.ndarray:
    try:
        unpacker = zlib.decompressobj()
        content = unpacker.decompress(base64.b64decode(text), 8 * MAX_VOCAB)
        if not unpacker.eof:
            raise ValueError("a list is cut short, or is longer than any vocabulary")
        return np.frombuffer(content, dtype).astype(np.int64)
    except (ValueError, TypeError, zlib.error) as error:
        raise SurgeryError(f"The keepset's origin is damaged ({error}). Build the keepset again.") from error


def ranking_of(keepset: Keepset, vocab: int) -> np.ndarray:
    """[V] the order in which tokens join as K grows. For a keepset made elsewhere: its ids, then the rest by id."""
    kept = np.array(keepset.keep_ids)
    ranked = _unpack(keepset.origin["ranking"], "<u4") if "ranking" in keepset.origin else kept
    if not np.array_equal(np.sort(ranked[: len(kept)]), kept):  # The ids were edited by hand.
        ranked = kept
    return np.append(ranked, np.setdiff1d(np.arange(vocab), ranked))


def sources_of(keepset: Keepset) -> list[dict[str, Any]]:
    return list(keepset.origin.get("sources", ()))


def resized(keepset: Keepset, size: int, vocab: int) -> Keepset:
    """The first `size` tokens of the keepset's ranking."""
    least = len(set().union(*keepset.pinned.values())) if "ranking" in keepset.origin else len(keepset.keep_ids)
    if not max(1, least) <= size <= vocab:
        raise SurgeryError(f"--size {size} must lie between {max(1, least)} and {vocab} for this keepset.")
    return replace(keepset, keep_ids=tuple(sorted(ranking_of(keepset, vocab)[:size].tolist())))


def folder_of(path: PathLike) -> Path:
    """The folder to which the locations in the keepset at `path` are relative."""
    return Path(os.path.realpath(files_read(path)[0])).parent


def describe_form(vocabulary: Vocabulary, count: int | None = None) -> dict[str, Any]:
    """What a model's folder and its GGUF file share: the first `count` tokens, by default up to the last ordinary one.

    The converter may pad or cut the end of a vocabulary, and spells the spaces in added tokens differently.
    """
    if count is None:
        count = max(vocabulary.pieces.keys() - vocabulary.tokenizer.added_tokens_decoder.keys()) + 1
    pieces = [piece.replace(SPACE, " ") for token, piece in vocabulary.pieces.items() if token < count]
    name = "gguf" if isinstance(vocabulary.checkpoint, GgufCheckpoint) else "folder"
    return {"name": name, "tokens": count, "digest": hashlib.sha256(json.dumps(pieces).encode()).hexdigest()}


def read_for(path: PathLike, vocab: int, vocabulary: Vocabulary) -> Keepset:
    """Read a keepset that was built for this model, as a Hugging Face folder or as a GGUF file."""
    try:
        return read_keepset(path, vocab, vocabulary)
    except SurgeryError as refusal:
        try:
            keepset = read_keepset(path)
            theirs = keepset.origin["form"]
            ours = describe_form(vocabulary, theirs["tokens"])
        except (SurgeryError, KeyError, TypeError):
            raise refusal from None
        if ours["name"] == theirs.get("name") or ours["digest"] != theirs.get("digest"):
            raise
    tokens = list(vocabulary.pieces)
    ranking = ranking_of(keepset, keepset.full_vocab or vocab)
    return Keepset(
        tuple(np.intersect1d(keepset.keep_ids, tokens).tolist()),
        vocab,
        vocabulary.fingerprint,
        {reason: np.intersect1d(ids, tokens).tolist() for reason, ids in keepset.pinned.items()},
        {
            **keepset.origin,
            "ranking": pack(ranking[np.isin(ranking, tokens)], "<u4"),
            "form": describe_form(vocabulary),
        },
    )


def read_with_sources(path: PathLike, vocab: int, vocabulary: Vocabulary) -> Keepset:
    """Read a keepset whose sources can then be opened from any working directory."""
    keepset = read_for(path, vocab, vocabulary)
    return replace(keepset, origin=anchored(keepset.origin, folder_of(path)))


def anchored(origin: dict[str, Any], folder: Path) -> dict[str, Any]:
    """An origin that was stored in `folder`, with each local source at an absolute `location`.

    The inverse of `portable` and of `for_sharing`. An older keepset has absolute locations already.
    """
    sources = [dict(source) for source in read_note(origin.get("note")).get("sources") or origin.get("sources", ())]
    for source in sources:
        if isinstance(source.get("path"), str):
            source["location"] = path_at(source, folder)
            del source["path"]
    return {**origin, "sources": sources} if sources else origin


def note_of_sources(origin: dict[str, Any], folder: Path) -> str | None:
    """Puts the sources of an origin from `anchored` into a private note for a file in `folder`, and names the note."""
    sources = [
        {**source, **place_of(source["location"], folder)} if os.path.isabs(str(source.get("location"))) else source
        for source in origin.get("sources", ())
    ]
    return write_note({"sources": sources}) if sources else None


def for_sharing(origin: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The public part of an origin from `anchored`, for a checkpoint in `folder`: no path, and no document's hash."""
    public: dict[str, Any] = {key: origin[key] for key in ("form", "smoothing", "ranking") if key in origin}
    note = note_of_sources(origin, folder)
    return {**public, "note": note} if note else public


def portable(origin: dict[str, Any], folder: Path) -> dict[str, Any]:
    """An origin for a keepset file in `folder`, with no absolute path, so that the project can be moved.

    A local source gets a `path` relative to `folder` in place of its `location`.
    """
    stored, sources = dict(origin), [dict(source) for source in origin.get("sources", ())]
    if isinstance(origin.get("model"), str):
        stored["model"] = shareable(origin["model"])
    names = [shareable(str(source.get("name"))) for source in sources]
    for source, name in zip(sources, names, strict=True):
        if os.path.isabs(str(source.get("location"))):
            source["path"] = relative_to(source.pop("location"), folder)
        if os.path.isabs(str(source.get("name"))):
            source["name"] = name if names.count(name) == 1 else source.get("path", name)
    return {**stored, "sources": sources} if sources else stored


def reopen(source: dict[str, Any], vocabulary: Vocabulary, held_out_only: bool = False) -> Corpus:
    """One of the keepset's sources, with the options that `build-keepset` read it with."""
    if source["location"] == "-":
        raise SurgeryError("It came from standard input.")
    options = ReadOptions(
        fields=source["fields"],
        all_roles=source["all_roles"],
        skip_bad_records=True,
        allow_framing=True,  # `build-keepset` has checked the source for framing.
        encoding=source["encoding"],
        wanted=partial(is_held_out, share=source["holdout"]) if held_out_only else None,
    )
    return Corpus(source["location"], vocabulary, options=options, names=[source["name"]])


@dataclass(frozen=True)
class Overlap:
    sources: list[str]  # The keepset's sources that counted some of the documents.
    documents: int
    is_exact: bool  # False if `documents` is only a lower bound.
    unknown: list[str]  # The sources that can't be read again, and may have counted some of the documents.


def seen_sources(keepset: Keepset, keys: set[int], locations: set[str], vocabulary: Vocabulary) -> Overlap:
    """Which of the documents with these keys, read from `locations`, were counted for the keepset."""
    seen: set[int] = set()
    names, unknown, is_exact = [], [], True
    for source in sources_of(keepset):
        used = {key for key in keys if not is_held_out(key, source["holdout"])}
        found, is_all = _counted(source, used, locations, vocabulary)
        seen |= found
        is_exact = is_exact and is_all
        if found:
            names.append(source["name"])
        elif not is_all:
            unknown.append(source["name"])
    return Overlap(names, len(seen), is_exact, unknown)


def _counted(
    source: dict[str, Any], keys: set[int], locations: set[str], vocabulary: Vocabulary
) -> tuple[set[int], bool]:
    """Those of `keys` that the source holds, and whether that answer is complete."""
    sketch = _unpack(source["document_hashes"], "<i8")
    found = keys.intersection(sketch.tolist())
    if len(sketch) < SKETCH:
        return found, True
    # The sketch lists the source's smallest keys. If enough of `keys` are that small and none is listed, none was seen.
    if not found and sum(key <= sketch[-1] for key in keys) >= min(20, len(keys)):
        return found, True
    reread, is_all = _read_again(source, keys, vocabulary)
    if not is_all and len(locations) == 1 and source["location"] in locations - {"-"}:
        return keys, True
    return found | reread, is_all


def _read_again(source: dict[str, Any], keys: set[int], vocabulary: Vocabulary) -> tuple[set[int], bool]:
    """The answer is partial if the source is gone, remote, or too long to read through."""
    try:
        corpus = reopen(source, vocabulary)
        if not corpus.paths:
            return set(), False
        first_keys = islice(corpus.each(corpus.sources[0], lambda sample: sample.key), _REREAD)
        return keys.intersection(key for _, key in first_keys), corpus.summaries[source["name"]].finished
    except SurgeryError:
        return set(), False
