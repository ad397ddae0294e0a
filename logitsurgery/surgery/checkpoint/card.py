"""The section that `prune` puts at the top of a checkpoint's model card, and `verify`'s line in it."""

import json
import re
from pathlib import Path

import yaml

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.limits import (
    MAX_TYPED_FILE,
    read_limited,
)
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.io.printable import printable
from logitsurgery.surgery.io.storage import staged_file

CARD = "README.md"
_START, _END = "<!-- logitsurgery -->", "<!-- /logitsurgery -->"
_EARLIER_SECTION = re.compile(rf"{_START}.*?{_END}\s*", re.DOTALL)
_METADATA = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*(\r?\n|\Z)", re.DOTALL | re.MULTILINE)
_VERDICT = "**Whether it was verified.** "
NOT_VERIFIED = f"{_VERDICT}No result is recorded. `logitsurgery verify MODEL --corpus TEXT --update-card` records one."


def _read(path: Path) -> str:
    """The card's text, or "" if there is no file. Bytes that are not UTF-8 pass through unchanged."""
    return read_limited(path, MAX_TYPED_FILE).decode("utf-8-sig", "surrogateescape") if path.is_file() else ""


def card_with_section(checkpoint: Checkpoint, section: str, base_model: str | None) -> bytes:
    """The card of `checkpoint` below `section`, which replaces an earlier section. `base_model` is a Hub id."""
    original = _read(checkpoint.folder / CARD)
    found = _METADATA.match(original)
    metadata, text = (found[1], original[found.end() :]) if found else ("", original)
    metadata = _with_tag(metadata, "logitsurgery")
    if base_model:
        metadata = _with_value(metadata, "base_model", json.dumps(base_model))
    card = f"---\n{metadata}---\n{_START}\n{printable(section)}\n{_END}\n\n{_EARLIER_SECTION.sub('', text)}"
    return card.encode("utf-8", "surrogateescape")


def _entries(metadata: str) -> dict[str, tuple[yaml.Node, yaml.Node]] | None:
    """The YAML nodes of each key and value. None unless `metadata` is a YAML mapping in block style."""
    try:
        root = yaml.compose(metadata, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return None
    if root is None:
        return {}
    is_plain = isinstance(root, yaml.MappingNode) and not root.flow_style and root.start_mark.column == 0
    return {str(key.value): (key, value) for key, value in root.value} if is_plain else None


def _end_of(node: yaml.Node) -> int:
    """The end of a node's own text. A block's `end_mark` would include the comments after the block."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        return _end_of(node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1])
    return node.end_mark.index


def _with_value(metadata: str, name: str, value: str) -> str:
    """Edits the publisher's text in place. Loading and dumping YAML would change `no` to false, and lose comments."""
    entries = _entries(metadata)
    if entries is None:
        return metadata
    if name not in entries:
        return f"{metadata}{name}: {value}\n"
    key, old = entries[name]
    edited = f"{metadata[: key.start_mark.index]}{name}: {value}{metadata[_end_of(old) :]}"
    return edited if (_entries(edited) or {}).keys() == entries.keys() else metadata


def _with_tag(metadata: str, tag: str) -> str:
    _, tags = (_entries(metadata) or {}).get("tags", (None, None))
    nodes = tags.value if isinstance(tags, yaml.SequenceNode) else [tags] if tags and tags.value else []
    if any(node.value == tag for node in nodes):
        return metadata
    if isinstance(tags, yaml.SequenceNode) and not tags.flow_style:
        at = metadata.index("\n", _end_of(tags) - 1) + 1
        return f"{metadata[:at]}{' ' * tags.start_mark.column}- {tag}\n{metadata[at:]}"
    written = [metadata[node.start_mark.index : _end_of(node)] for node in nodes]
    return _with_value(metadata, "tags", f"[{', '.join([*written, tag])}]")


def card_to_update(checkpoint: Checkpoint) -> Path:
    """The card's path. Raises unless `prune` wrote the folder, so that no source model is ever written to."""
    path = checkpoint.folder / CARD
    if checkpoint.revision or not (checkpoint.marker or _END in _read(path)):
        raise SurgeryError(f"--update-card is for a local folder that prune wrote, and {checkpoint.name} is none.")
    return path


def record_verdict(path: Path, verdict: str) -> None:
    card, line = _read(path), printable(f"{_VERDICT}{verdict}")
    if _END not in card:  # An older checkpoint's card has no logitsurgery section.
        metadata = _METADATA.match(card)
        at = metadata.end() if metadata else 0
        card = f"{card[:at]}{_START}\n{_END}\n\n{card[at:]}"
    ours, _, theirs = card.partition(_END)
    ours, replaced = re.subn(rf"(?m)^{re.escape(_VERDICT)}.*", lambda _: line, ours)
    ours += "" if replaced else f"\n{line}\n"
    with staged_file(path) as partial:
        partial.write_bytes(f"{ours}{_END}{theirs}".encode("utf-8", "surrogateescape"))
