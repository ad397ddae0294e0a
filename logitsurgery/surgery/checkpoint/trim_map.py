"""What a trimmed model stores about its source: the old id of each token. Engines ignore this map."""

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
    source_ids: list[int]  # Entry i is the source's id for the token i. The ids ascend.
    source_vocab: int
    source_fingerprint: str  # The fingerprint of the source's tokenizer.
    source: dict[str, Any]  # The source model, named as in a marker's `source`.
    origin: dict[str, Any]  # Finds the keepset's corpus: the `note` or the `sources` of a keepset's origin.

    def to_json(self) -> dict[str, Any]:
        """The corpus's sources are private, so only the name of their note is written."""
        public = {name: value for name, value in vars(self).items() if name != "origin"}
        return {"format": "trim_map", "format_version": FORMAT_VERSION, **public, "note": self.origin.get("note")}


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
        # An older map has no note, and lists the corpus's sources as `corpora`.
        origin = {"note": stored.get("note"), "sources": [dict(source) for source in stored.get("corpora", ())]}
        return TrimMap(ids, vocab, stored["source_fingerprint"], dict(stored["source"]), origin)
    except SurgeryError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise SurgeryError(f"{what} is damaged ({error!r}). Trim the source model again.") from error
