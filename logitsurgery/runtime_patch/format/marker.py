"""The `logitsurgery` block of a checkpoint's config, which turns the runtime patch on."""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from logitsurgery.errors import NewerFormat, SurgeryError, check_format_version

KEY = "logitsurgery"
# Some releases of transformers check no shapes in a quantized checkpoint, and would take row numbers for token ids.
# So such a checkpoint's `transformers_weights` names this file, which does not exist.
NO_STOCK_LOAD = "pruned-head-needs-logitsurgery.load_model.safetensors"
FORMAT_VERSION = 1
KINDS = ("pruned", "rescue")
# The finite fill is exact in fp16 and bf16, and lies below the -9999 at which servers clamp logprobs.
FILLS = {"-inf": float("-inf"), "finite": -16384.0}


@dataclass(frozen=True)
class RescueSpec:
    """Where a rescued head's extra tensors lie, and how many dropped rows it rescores."""

    candidates: int
    file: str  # the int4 screen, and the original bias if there is one
    rows_file: str  # holds the original [V, H] rows: a tied model's embedding, or else `file`
    rows_tensor: str

    @property
    def tied(self) -> bool:
        return self.rows_file != self.file


@dataclass(frozen=True)
class Marker:
    """Row i of the stored head scores token `keep_ids[i]`."""

    keep_ids: tuple[int, ...] = field(repr=False)
    full_vocab: int
    head: str = "lm_head"  # the stored tensors' prefix
    fill: str = "-inf"
    quantization: str | None = None  # how the head is stored, if it is not dense
    rescue: RescueSpec | None = None
    source: Mapping[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return "rescue" if self.rescue else "pruned"

    @property
    def kept(self) -> int:
        return len(self.keep_ids)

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
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "full_vocab": self.full_vocab,
            "kept": self.kept,
            "keep_bitmap": base64.b64encode(zlib.compress(bitmap, 9)).decode(),
            "head": self.head,
            "fill": self.fill,
            "quantization": self.quantization,
            "rescue": asdict(self.rescue) if self.rescue else None,
            "source": dict(self.source),
        }


def read_marker(config: Any, where: str = "config.json") -> Marker | None:
    """The marker of a config (a dict or a transformers object), or None for an ordinary checkpoint."""
    levels = (config, _get(config, "text_config"))
    blocks = [block for level in levels if (block := _get(level, KEY)) is not None]
    if not blocks:
        return None
    what = f"The {KEY} block of {where}"
    if blocks[0] != blocks[-1]:
        raise SurgeryError(f"{what} differs between the top level and text_config. Prune the source model again.")
    block = blocks[0]
    check_format_version(_get(block, "format_version"), FORMAT_VERSION, what)
    for key, known in (("kind", KINDS), ("fill", tuple(FILLS))):
        if block.get(key) not in known:
            raise NewerFormat(
                f"{what} has {key} {block.get(key)!r}; this release knows {', '.join(known)}. Upgrade logitsurgery."
            )
    try:
        return _parse(block)
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise SurgeryError(f"{what} is damaged ({error!r}). Prune the source model again.") from error


def _get(config: Any, key: str) -> Any:
    return config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)


def _parse(block: Mapping[str, Any]) -> Marker:
    full_vocab = block["full_vocab"]
    size = (full_vocab + 7) // 8
    bitmap = zlib.decompressobj().decompress(base64.b64decode(block["keep_bitmap"], validate=True), size + 1)
    ids = tuple(8 * index + bit for index, byte in enumerate(bitmap) if byte for bit in range(8) if byte >> bit & 1)
    if len(bitmap) != size or not ids or len(ids) != block["kept"] or ids[-1] >= full_vocab:
        raise ValueError(f"its bitmap holds {len(ids)} ids, where it should hold {block['kept']} of {full_vocab}")
    rescue = None
    if block["kind"] == "rescue":
        spec = block["rescue"]
        rescue = RescueSpec(spec["candidates"], spec["file"], spec["rows_file"], spec["rows_tensor"])
        if rescue.candidates < 1:
            raise ValueError(f"it asks for {rescue.candidates} candidates")
    return Marker(ids, full_vocab, block["head"], block["fill"], block["quantization"], rescue, block["source"])
