"""The section that `prune` puts at the top of a checkpoint's model card."""

import re
from contextlib import suppress

from logitsurgery.surgery.checkpoint.folder import Checkpoint

CARD = "README.md"
_START, _END = "<!-- logitsurgery -->", "<!-- /logitsurgery -->"
_EARLIER_SECTION = re.compile(rf"{_START}.*?{_END}\s*", re.DOTALL)


def card_with_section(checkpoint: Checkpoint, section: str, base_model: str | None) -> bytes:
    """The card of `checkpoint` below `section`, which replaces one from an earlier run. `base_model` is a Hub id."""
    from huggingface_hub import RepoCard
    from yaml import YAMLError

    path = checkpoint.folder / CARD
    # Bytes that are not UTF-8 pass through unchanged.
    original = path.read_bytes().decode("utf-8-sig", "surrogateescape") if path.is_file() else ""
    card = RepoCard("---\n{}\n---\n")
    card.text = original
    if original.lstrip().startswith("---"):
        with suppress(ValueError, TypeError, YAMLError):  # Metadata that the Hub can't read either is kept as text.
            # Unlike ModelCard, this class keeps metadata as it is, even if it does not follow the Hub's schema.
            card = RepoCard(original)
    card.text = f"{_START}\n{section}\n{_END}\n\n{_EARLIER_SECTION.sub('', card.text)}"
    tags = card.data.get("tags") or []
    tags = tags if isinstance(tags, list) else [tags]
    card.data["tags"] = list(dict.fromkeys([*tags, "logitsurgery"]))
    if base_model:
        card.data["base_model"] = base_model
    return str(card).encode("utf-8", "surrogateescape")
