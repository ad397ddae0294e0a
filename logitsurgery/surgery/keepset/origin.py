"""What a keepset remembers of its making, so that `verify` can tell seen text and say which K would pass."""

import base64
import zlib
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.corpus import Corpus
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.keepset.counts import SKETCH, is_held_out

_REREAD = 250_000  # documents


def pack(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(zlib.compress(values.astype(dtype).tobytes())).decode()


def _unpack(text: Any, dtype: str) -> np.ndarray:
    try:
        return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype).astype(np.int64)
    except (ValueError, TypeError, zlib.error) as error:
        raise SurgeryError(f"The keepset's origin is damaged ({error}). Build the keepset again.") from error


def ranking_of(keepset: Keepset, vocab: int) -> np.ndarray:
    """[V] the order in which tokens join as K grows. For a keepset made elsewhere: its ids, then the rest by id."""
    kept = np.array(keepset.keep_ids)
    ranked = _unpack(keepset.origin["ranking"], "<u4") if "ranking" in keepset.origin else kept
    if not np.array_equal(np.sort(ranked[: len(kept)]), kept):  # the ids were edited by hand
        ranked = kept
    return np.append(ranked, np.setdiff1d(np.arange(vocab), ranked))


def sources_of(keepset: Keepset) -> list[dict[str, Any]]:
    return list(keepset.origin.get("sources", ()))


def reopen(source: dict[str, Any], vocabulary: Vocabulary, held_out_only: bool = False) -> Corpus:
    """One of the keepset's sources, to be read as it was then."""
    if source["location"] == "-":
        raise SurgeryError("It came from standard input.")
    options = ReadOptions(
        fields=source["fields"],
        all_roles=source["all_roles"],
        skip_bad_records=True,
        encoding=source["encoding"],
        wanted=partial(is_held_out, share=source["holdout"]) if held_out_only else None,
    )
    return Corpus(source["location"], vocabulary, options=options, names=[source["name"]])


def seen_sources(
    keepset: Keepset, documents: Sequence[Document], locations: set[str], vocabulary: Vocabulary
) -> tuple[list[str], list[str]]:
    """The keepset's sources that counted some of these documents, and a warning for each that may have.

    The documents were read from `locations`.
    """
    seen, warnings = [], []
    for source in sources_of(keepset):
        used = {one.key for one in documents if not is_held_out(one.key, source["holdout"])}
        found = _counted_any(source, used, locations, vocabulary)
        if found:
            seen.append(source["name"])
        elif found is None:
            warnings.append(f"Can't tell whether this text was among what the keepset counted in {source['name']}.")
    return seen, warnings


def _counted_any(source: dict[str, Any], keys: set[int], locations: set[str], vocabulary: Vocabulary) -> bool | None:
    sketch = _unpack(source["document_hashes"], "<i8")
    if not keys.isdisjoint(sketch.tolist()):
        return True
    # The sketch holds every key up to its largest. Where that settles few documents, look at the source itself.
    if len(sketch) < SKETCH or sum(key <= sketch[-1] for key in keys) >= min(20, len(keys)):
        return False
    return source["location"] in locations - {"-"} or _holds_any(source, keys, vocabulary)


def _holds_any(source: dict[str, Any], keys: set[int], vocabulary: Vocabulary) -> bool | None:
    """None if the source is gone, remote, or too long to read through."""
    try:
        corpus = reopen(source, vocabulary)
        if not corpus.paths:
            return None
        first_keys = islice(corpus.each(corpus.sources[0], lambda sample: sample.key), _REREAD)
        if any(key in keys for _, key in first_keys):
            return True
    except SurgeryError:
        return None
    return False if corpus.summaries[source["name"]].finished else None
