"""The keepset, and its own JSON format."""

import re
from dataclasses import dataclass, field
from typing import Any

from logitsurgery.errors import SurgeryError, check_format_version

FORMAT_VERSION = 1


def whole_number(value: Any) -> Any:
    """300.0 and "300" are how scripts often save 300. Anything else is left for the caller to refuse."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value):
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


@dataclass(frozen=True)
class Keepset:
    keep_ids: tuple[int, ...]  # The ids are in ascending order.
    full_vocab: int | None  # A bare list of ids does not give it.
    fingerprint: str | None = None  # The tokenizer's fingerprint.
    pinned: dict[str, list[int]] = field(default_factory=dict)  # The ids kept whatever their counts, by reason.
    origin: dict[str, Any] = field(default_factory=dict)  # The model, the sources and how they were read.

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "full_vocab": self.full_vocab,
            "tokenizer_fingerprint": self.fingerprint,
            "keep_ids": list(self.keep_ids),
            "pinned": self.pinned,
            "origin": self.origin,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], name: str) -> "Keepset":
        """Our format or PCK-04's, which is ours without the optional keys. The ids are checked by the caller."""
        if "format_version" in stored:
            check_format_version(stored["format_version"], FORMAT_VERSION, name)
        ids = stored.get("keep_ids", stored.get("kept_ids"))
        vocab = whole_number(stored.get("full_vocab") or stored.get("vocab_size"))
        if not isinstance(ids, list):
            raise SurgeryError(f"{name} is no keepset: it has no list called keep_ids or kept_ids.")
        if vocab is not None and type(vocab) is not int:
            raise SurgeryError(f"{name} gives the vocabulary size as {vocab!r}, which is no whole number.")
        pinned, origin = _object(stored.get("pinned")), _object(stored.get("origin"))
        return cls(tuple(map(whole_number, ids)), vocab, stored.get("tokenizer_fingerprint"), pinned, origin)


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
