"""EAGLE-3 and DFlash drafters, which are not language models: they only propose tokens for a target model to check.

Such a drafter may have a head of K rows. Its tensor `d2t` then gives each row's token as an offset from the row's
number, and `t2d` marks those tokens in the target's vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.tensors import Stored

HEAD, ROW_TO_TOKEN, TOKEN_MASK = "lm_head.weight", "d2t", "t2d"
_KINDS = {"eagle3": "EAGLE-3", "dflash": "DFlash", "dflashdraftmodel": "DFlash"}


@dataclass(frozen=True)
class Drafter:
    kind: str  # "EAGLE-3" or "DFlash".
    head: Stored | None  # None if the drafter uses the target's head.
    target: str | None  # The target model's name, if the drafter's config has it.

    def rows(self, vocab: int) -> int:
        return vocab if self.head is None else self.head.shape[0]


def find_drafter(checkpoint: Checkpoint) -> Drafter | None:
    """The drafter that `checkpoint` holds, or None for an ordinary model. No weight is read."""
    config = checkpoint.config
    names = [
        str(name).lower()
        for name in (config.get("speculators_model_type"), *(config.get("architectures") or ()))
        if name
    ]
    kind = next((_KINDS[name] for name in names if name in _KINDS), None)
    if kind is None and any("eagle3" in name for name in names):
        kind = "EAGLE-3"
    tensors = checkpoint.tensors if checkpoint.stores_weights and (kind or "draft_vocab_size" in config) else {}
    if kind is None and (config.get("speculators_model_type") or ROW_TO_TOKEN in tensors):
        raise SurgeryError(
            f"{checkpoint.name} is a drafter ({', '.join(names) or 'it has a d2t'}), but neither EAGLE-3 nor DFlash. "
            "To shorten its head, serve it with LOGITSURGERY_DRAFT_KEEPSET."
        )
    if kind is None:
        return None
    verifier = (config.get("speculators_config") or {}).get("verifier") or {}
    return Drafter(kind, tensors.get(HEAD), verifier.get("name_or_path"))


def drafter_tokens(checkpoint: Checkpoint, drafter: Drafter) -> Sequence[int]:
    """The token of each row of the drafter's head. Raises unless the head, the maps and the config agree."""
    vocab, tensors, name = checkpoint.vocab_size, checkpoint.tensors, checkpoint.name
    rows = drafter.rows(vocab)
    stated = checkpoint.config.get("draft_vocab_size") or vocab
    if stated != rows:
        raise SurgeryError(f"The head of the drafter {name} has {rows} rows, but its draft_vocab_size is {stated}.")
    if ROW_TO_TOKEN not in tensors:
        if rows != vocab:
            raise SurgeryError(
                f"The drafter {name} has no d2t, so nothing says which tokens its {rows} rows stand for."
            )
        return range(vocab)
    offsets = tensors[ROW_TO_TOKEN].read()
    if offsets.shape != (rows,):
        raise SurgeryError(f"The head of the drafter {name} has {rows} rows, but its d2t has {offsets.numel()}.")
    tokens = (offsets.long() + torch.arange(rows)).tolist()
    if min(tokens) < 0 or max(tokens) >= vocab or len(set(tokens)) < rows:
        raise SurgeryError(f"The d2t of the drafter {name} does not give distinct tokens below {vocab}.")
    if TOKEN_MASK in tensors and tensors[TOKEN_MASK].read().nonzero()[:, 0].tolist() != sorted(tokens):
        raise SurgeryError(f"The d2t and t2d of the drafter {name} disagree. d2t must hold offsets (id minus row).")
    return tokens
