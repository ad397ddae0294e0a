"""A drafter's pruned copy of its head. The target checks each draft, so a dropped token costs only a rejected draft."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logitsurgery.errors import SurgeryError, first_line
from logitsurgery.runtime_patch.format.config import setting
from logitsurgery.runtime_patch.heads.dense import describe_cause
from logitsurgery.runtime_patch.heads.pruned import write_columns

LOG = logging.getLogger("logitsurgery")
VARIABLE = "LOGITSURGERY_DRAFT_KEEPSET"
OVERRIDE = "logitsurgery_draft_keepset"  # The key in the target's config, where an engine's override puts it.

Product = Callable[[Tensor, Tensor | None], Tensor]  # From states and a bias to logits.


def draft_keepset_path(target_config: Any) -> str | None:
    path = setting(target_config, OVERRIDE)
    return (os.environ.get(VARIABLE, "").strip() if path is None else path) or None


def read_draft_keepset(path: str, vocab_sizes: tuple[int, ...], tokenizer: str, **access: Any) -> tuple[int, ...]:
    """The ids of a keepset in any format, checked against a tokenizer.

    A drafter and its target may pad one vocabulary to different sizes, so the keepset may be for either.
    """
    from transformers import AutoTokenizer

    from logitsurgery.runtime_patch.format.keepset_files import read_keepset
    from logitsurgery.runtime_patch.format.tokens import Tokens

    try:
        loaded = AutoTokenizer.from_pretrained(tokenizer, **access)
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file.
        raise SurgeryError(f"Can't check {path} against the tokenizer of {tokenizer}: {first_line(error)}") from error
    errors = []
    for size in dict.fromkeys(vocab_sizes):
        try:
            return read_keepset(os.path.expanduser(str(path)), size, Tokens(loaded, size)).keep_ids
        except SurgeryError as error:
            errors.append(error)
    raise SurgeryError(f"The draft keepset ({VARIABLE}) can't be used. {errors[0]}")


@dataclass(frozen=True)
class DraftSource:
    """This rank's share of the head that a drafter multiplies by."""

    weight: Callable[[], Tensor]  # Returns the engine's current weight.
    tokens: Tensor  # The token of each row of the weight that is not padding.
    product_with: Callable[[Tensor], Product]  # Prepares the engine's own product for a smaller weight.


class DraftRows:
    """A drafter's pruned head. Its logits have the engine's own width, with -inf for dropped tokens."""

    def __init__(self, name: str, keep_ids: tuple[int, ...], source: DraftSource) -> None:
        self.source, self.may_have_changed = source, False
        weight, tokens = source.weight(), source.tokens.cpu()
        self.width = len(weight)
        with torch.inference_mode(False), torch.no_grad():
            self._host_columns = torch.isin(tokens, torch.tensor(keep_ids, device="cpu")).nonzero()[:, 0]
            self.columns = self._host_columns.to(weight.device, copy=True)
            self.rows = weight.detach()[self.columns]
        self.product = source.product_with(self.rows) if len(self.rows) else None
        LOG.info(
            "logitsurgery: the drafter %s has a short head of %d of this rank's %d rows, on the engine's own dense "
            "kernel. It takes %.1f MB, and is used at all batch sizes.",
            *(name, len(self.rows), len(tokens), self.rows.nbytes / 1e6),
        )

    def __call__(self, states: Tensor, bias: Tensor | None) -> Tensor:
        logits = states.new_full((*states.shape[:-1], self.width), -torch.inf, dtype=self.rows.dtype)
        if self.product is None:  # This rank holds no kept row.
            return logits
        kept = self.product(states.to(self.rows.dtype), None if bias is None else bias[self.columns])
        return write_columns(logits, self.columns, kept)

    def catch_up(self) -> None:
        """Copy the rows again if they have changed, in place, since a CUDA graph may hold their address."""
        if not self.may_have_changed:
            return
        self.may_have_changed = False
        try:
            self.columns.copy_(self._host_columns)  # Sleep may have discarded the device's copy.
            rows = self.source.weight().detach()[self.columns]
            if not torch.equal(rows, self.rows):
                self.product = self.source.product_with(self.rows.copy_(rows))
        except Exception as error:  # Stale rows can only lose drafts, so no error here may stop a server.
            LOG.warning("logitsurgery: a drafter's short head keeps its old rows, because %s.", describe_cause(error))
