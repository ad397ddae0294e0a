"""The trim map, which a trimmed model stores about its source: the old id of each token. Engines ignore the map."""

from dataclasses import dataclass
from typing import Any

from logitsurgery.errors import SurgeryError, check_format_version
from logitsurgery.runtime_patch.format.limits import check_vocab, load_json
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint
from logitsurgery.surgery.io.storage import read_json_object

FORMAT_VERSION = 1
FILE = "trim_map.json"  # A folder has this file.
FIELD = "logitsurgery.trim_map"  # A GGUF file has this field, which holds the same JSON.


@dataclass(frozen=True)
class TrimMap:
    source_ids: list[int]  # Entry i is the source's id for the token i. The entries ascend.
    source_vocab: int
    source_fingerprint: str  # The fingerprint of the source's tokenizer.
    source: dict[str, Any]  # The source model, named as in a marker's `source`.
    corpora: list[dict[str, Any]]  # In older files, the `origin.sources` of the keepset.
    note: str | None  # In newer files, the private note that holds the corpora.

    @property
    def origin(self) -> dict[str, Any]:
        """The part of the keepset's `origin` that is needed to find its corpus."""
        return {"sources": self.corpora, "note": self.note}

    def to_json(self) -> dict[str, Any]:
        return {"format": "trim_map", "format_version": FORMAT_VERSION, **vars(self)}


def read_trim_map(checkpoint: Checkpoint) -> TrimMap | None:
    """The model's trim map, or None if the model was not trimmed."""
    what = f"The trim map of {checkpoint.name}"
    try:
        if isinstance(checkpoint, GgufCheckpoint) and FIELD in checkpoint.gguf.fields:
            stored = load_json(checkpoint.gguf.value(FIELD), what)
        elif FILE in checkpoint.files:
            stored = read_json_object(checkpoint.folder / FILE)
        else:
            return None
        check_format_version(stored.get("format_version"), FORMAT_VERSION, what)
        ids, vocab = stored["source_ids"], stored["source_vocab"]
        if {*map(type, [*ids, vocab])} != {int} or ids != sorted(set(ids)) or not 0 <= ids[0] <= ids[-1] < vocab:
            raise ValueError("its source_ids must ascend, and lie below source_vocab")
        check_vocab(vocab, what)
        corpora = [dict(corpus) for corpus in stored["corpora"]]
        return TrimMap(ids, vocab, stored["source_fingerprint"], dict(stored["source"]), corpora, stored.get("note"))
    except SurgeryError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise SurgeryError(f"{what} is damaged ({error!r}). Trim the source model again.") from error
