"""What a keepset remembers of its making, so that `verify` can tell seen text and say which K would pass."""

import base64
import zlib
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.corpus import Corpus
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.keepset.counts import SKETCH, is_held_out
from logitsurgery.surgery.keepset.keepset import Keepset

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


def reopen(source: dict[str, Any], vocabulary: Vocabulary) -> Corpus:
    """One of the keepset's sources, to be read as it was then."""
    if source["location"] == "-":
        raise SurgeryError("It came from standard input.")
    corpus = Corpus(source["location"], vocabulary, source["fields"], source["all_roles"], True, source["encoding"])
    corpus.rename([source["name"]])
    return corpus


def seen_sources(
    keepset: Keepset, documents: Sequence[Document], locations: set[str], vocabulary: Vocabulary, warnings: list[str]
) -> list[str]:
    """The keepset's sources that counted some of these documents, which were read from `locations`."""
    seen = []
    for source in sources_of(keepset):
        sketch = _unpack(source["document_hashes"], "<i8")
        used = {one.key for one in documents if not is_held_out(one.key, source["holdout"])}
        found: bool | None = not used.isdisjoint(sketch.tolist())
        # The sketch holds every hash up to its largest. Where that settles few documents, look at the source itself.
        if not found and used and len(sketch) == SKETCH and sum(key <= sketch[-1] for key in used) < min(20, len(used)):
            found = source["location"] in locations - {"-"} or _holds_any(source, used, vocabulary)
        if found:
            seen.append(source["name"])
        elif found is None:
            warnings.append(f"Can't tell whether this text was among what the keepset counted in {source['name']}.")
    return seen


def _holds_any(source: dict[str, Any], keys: set[int], vocabulary: Vocabulary) -> bool | None:
    """None if the source is gone, remote, or too long to read through."""
    try:
        corpus = reopen(source, vocabulary)
        if not corpus.paths:
            return None
        found = not keys.isdisjoint(islice(corpus.each(corpus.sources[0], lambda sample: sample.key), _REREAD))
    except SurgeryError:
        return None
    return found or (False if corpus.accounts[source["name"]].finished else None)
