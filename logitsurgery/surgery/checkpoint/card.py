"""The section that `prune` puts at the top of a checkpoint's model card."""

import re

from logitsurgery.surgery.checkpoint.folder import Checkpoint

CARD = "README.md"
_START, _END = "<!-- logitsurgery -->", "<!-- /logitsurgery -->"
_EARLIER_SECTION = re.compile(rf"{_START}.*?{_END}\s*", re.DOTALL)


def card_with_section(checkpoint: Checkpoint, section: str, base_model: str | None) -> bytes:
    """The card of `checkpoint` below `section`, which replaces one from an earlier run. `base_model` is a Hub id."""
    from huggingface_hub import ModelCard
    from yaml import YAMLError

    path = checkpoint.folder / CARD
    # Bytes that are not UTF-8 pass through unchanged.
    original = path.read_bytes().decode("utf-8-sig", "surrogateescape") if path.is_file() else ""
    try:
        card = ModelCard(original, ignore_metadata_errors=True) if original.lstrip().startswith("---") else None
    except (ValueError, TypeError, YAMLError):  # Metadata that the Hub can't read either is kept as text.
        card = None
    if card is None:
        card = ModelCard("---\n{}\n---\n")
        card.text = original
    card.text = f"{_START}\n{section}\n{_END}\n\n{_EARLIER_SECTION.sub('', card.text)}"
    tags = card.data.get("tags") or []
    card.data.tags = list(dict.fromkeys([*tags, "logitsurgery"]))
    if base_model:
        card.data.base_model = base_model
    return str(card).encode("utf-8", "surrogateescape")
