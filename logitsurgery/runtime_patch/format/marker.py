"""The `logitsurgery` block of a checkpoint's config, which turns the runtime patch on."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from logitsurgery.errors import NewerFormat, SurgeryError, check_format_version
from logitsurgery.runtime_patch.format.config import levels, value_of
from logitsurgery.runtime_patch.format.limits import (
    check_vocab,
)

KEY = "logitsurgery"
# Some releases of transformers check no shapes in a quantized checkpoint, and would take row numbers for token ids.
# So such a checkpoint's `transformers_weights` names a file that does not exist.
NO_STOCK_LOAD = "pruned-head-needs-logitsurgery.load_model.safetensors"
# A rescued checkpoint holds the source's own head from version 2 on, and has no settings from version 3 on. A pruned
# checkpoint is version 1.
FORMAT_VERSION = 3
KINDS = ("pruned", "rescue")
# The finite fill is exact in fp16 and bf16, and lies below the -9999 at which servers clamp logprobs.
FILLS = {"-inf": float("-inf"), "finite": -16384.0}


@dataclass(frozen=True)
class RescueSpec:
    """Marks a rescued checkpoint. Only format 1, which stores the kept rows in place of the head, names files."""

    file: str | None = None  # Holds the original bias, if there is one.
    rows_file: str | None = None  # Holds the original [V, H] rows: a tied model's embedding, or else `file`.
    rows_tensor: str | None = None

    @property
    def tied(self) -> bool:
        return self.rows_file != self.file


@dataclass(frozen=True)
class Marker:
    """What was done to a checkpoint. A pruned head has only the rows of `keep_ids`."""

    keep_ids: tuple[int, ...] = field(repr=False)
    full_vocab: int
    head: str = "lm_head"  # The prefix of the names of the head's stored tensors.
    fill: str = "-inf"
    quantization: str | None = None  # The label of the head's quantization scheme. None for a dense head.
    rescue: RescueSpec | None = None
    source: Mapping[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return "rescue" if self.rescue else "pruned"

    @property
    def kept(self) -> int:
        return len(self.keep_ids)

    @property
    def replaces_head(self) -> bool:
        """Whether the stored head has the rows of `keep_ids`, and not the source's."""
        return self.rescue is None or self.rescue.file is not None

    @property
    def stored_tokens(self) -> Sequence[int]:
        """The token of each row of the stored head."""
        return self.keep_ids if self.replaces_head else range(self.full_vocab)

    @property
    def drops_tokens(self) -> bool:
        """Whether there are tokens that the model can no longer emit."""
        return self.rescue is None and self.kept < self.full_vocab

    @cached_property
    def keep_set(self) -> frozenset[int]:
        return frozenset(self.keep_ids)

    def names_head(self, module: str) -> bool:
        """Whether an engine's module of this name is the output head. Some model classes give no name."""
        return module.rpartition(".")[2] in ("", "lm_head", self.head.rpartition(".")[2])

    def to_block(self) -> dict[str, Any]:
        bitmap = bytearray((self.full_vocab + 7) // 8)
        for token in self.keep_ids:
            bitmap[token >> 3] |= 1 << (token & 7)
        return {
            "format_version": 1 if self.replaces_head else FORMAT_VERSION,
            "kind": self.kind,
            "full_vocab": self.full_vocab,
            "kept": self.kept,
            "keep_bitmap": base64.b64encode(zlib.compress(bitmap, 9)).decode(),
            "head": self.head,
            "fill": self.fill,
            "quantization": self.quantization,
            "source": dict(self.source),
        }


def read_marker(config: Any, where: str = "config.json") -> Marker | None:
    """The marker of a config (a dict or a transformers object), or None for an ordinary checkpoint."""
    blocks = [value_of(level, KEY) for level in levels(config) if value_of(level, KEY) is not None]
    if not blocks:
        return None
    what = f"The {KEY} block of {where}"
    if blocks[0] != blocks[-1]:
        raise SurgeryError(f"{what} differs between the top level and text_config. Prune the source model again.")
    block = blocks[0]
    check_format_version(value_of(block, "format_version"), FORMAT_VERSION, what)
    for key, known in (("kind", KINDS), ("fill", tuple(FILLS))):
        if block.get(key) not in known:
            raise NewerFormat(
                f"{what} has {key} {block.get(key)!r}; this release knows {', '.join(known)}. Upgrade logitsurgery."
            )
    try:
        return _parse(block)
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise SurgeryError(f"{what} is damaged ({error!r}). Prune the source model again.") from error


def _parse(block: Mapping[str, Any]) -> Marker:
    full_vocab = block["full_vocab"]
    check_vocab(full_vocab, "It")
    size = (full_vocab + 7) // 8
    bitmap = zlib.decompressobj().decompress(base64.b64decode(block["keep_bitmap"], validate=True), size + 1)
    ids = tuple(8 * index + bit for index, byte in enumerate(bitmap) if byte for bit in range(8) if byte >> bit & 1)
    if len(bitmap) != size or len(ids) != block["kept"] or max(ids, default=0) >= full_vocab:
        raise ValueError(f"its bitmap holds {len(ids)} ids, where it should hold {block['kept']} of {full_vocab}")
    rescue = _parse_rescue(block) if block["kind"] == "rescue" else None
    marker = Marker(
        ids, full_vocab, block["head"], block["fill"], block["quantization"], rescue, dict(block["source"] or {})
    )
    if marker.replaces_head and not ids:
        raise ValueError("it keeps no token")
    return marker


def _parse_rescue(block: Mapping[str, Any]) -> RescueSpec:
    if block["format_version"] > 1:
        return RescueSpec()
    stored = block["rescue"]
    return RescueSpec(str(stored["file"]), str(stored["rows_file"]), stored["rows_tensor"])
