"""What a keepset remembers of its making, so that `verify` can tell seen text and say which K would pass."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from logitsurgery.runtime_patch.errors import SurgeryError
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.keepset.counts import SKETCH, is_held_out
from logitsurgery.surgery.keepset.keepset import Keepset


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


def seen_sources(keepset: Keepset, documents: Sequence[Document], locations: set[str]) -> list[str]:
    """The keepset's sources that counted some of these documents, or that are read from one of these `locations`."""
    seen = []
    for source in sources_of(keepset):
        sketch = _unpack(source["document_hashes"], "<i8")
        used = {one.key for one in documents if not is_held_out(one.key, source["holdout"])}
        # The sketch holds every hash up to its largest, so it decides for those. The file's name has to for the rest.
        undecided = len(sketch) == SKETCH and bool(used) and min(used) > sketch[-1]
        if used.intersection(sketch.tolist()) or (undecided and source["location"] in locations):
            seen.append(source["name"])
    return seen
