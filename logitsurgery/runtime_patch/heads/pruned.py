"""A pruned head's arithmetic: K logits in, V logits out. Fixed shapes and no host sync, so CUDA graphs can hold it."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.marker import FILLS, Marker

LOG = logging.getLogger("logitsurgery")


def write_columns(out: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    """`out[..., ids] = values`, for distinct ids. On the CPU, `scatter_` is several times slower in 16-bit types."""
    values = values.to(out.dtype)
    return out.index_copy_(-1, ids, values) if out.is_cpu else out.scatter_(-1, ids.expand(values.shape), values)


def announce(name: str, marker: Marker, head: nn.Module) -> None:
    LOG.info(
        "logitsurgery: %s has a pruned head of %d of %d rows, on the engine's own %s kernel. It takes %.1f MB, and is "
        "used at all batch sizes.",
        *(name, marker.kept, marker.full_vocab, marker.quantization or "dense"),
        sum(tensor.nbytes for tensor in head.parameters()) / 1e6,
    )


class Scatter(nn.Module):
    keep_ids: Tensor  # [K]
    dropped: Tensor  # [V] bool

    def __init__(self, marker: Marker, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.kept, self.full_vocab, self.fill = marker.kept, marker.full_vocab, FILLS[marker.fill]
        self.marker = marker
        self._make_buffers(device)

    def _make_buffers(self, device: torch.device | str) -> None:
        keep_ids = torch.tensor(self.marker.keep_ids, dtype=torch.int64, device=device)
        dropped = torch.ones(self.full_vocab, dtype=torch.bool, device=device).index_fill_(0, keep_ids, False)
        self.register_buffer("keep_ids", keep_ids, persistent=False)
        self.register_buffer("dropped", dropped, persistent=False)

    def _apply(self, *args: Any, **kwargs: Any) -> "Scatter":
        """Rebuild the buffers after a move.

        `to_empty` would leave random ids, and no state dict holds the right ones.
        """
        before = self.keep_ids
        super()._apply(*args, **kwargs)
        if self.keep_ids is not before:
            self._make_buffers(self.keep_ids.device)
        return self

    @property
    def drops_tokens(self) -> bool:
        return self.kept < self.full_vocab

    def allow_mixing(self) -> None:
        """Use a finite fill, for an engine that runs custom logits processors. Guidance would turn -inf into NaN."""
        self.fill = FILLS["finite"]

    def forward(self, logits: Tensor, out: Tensor | None = None) -> Tensor:
        """[..., K or more] -> [..., V]. Call it after any soft cap or scale, which would undo the fill.

        Every column is written on every call, because samplers write into what they are given.
        """
        logits = logits[..., : self.kept]  # Engines pad the head with rows of zeros.
        if out is None:
            if not self.drops_tokens:
                return logits
            out = logits.new_empty((*logits.shape[:-1], self.full_vocab))
        return write_columns(out.fill_(self.fill), self.keep_ids.to(out.device), logits)

    def widen(self, logits: Tensor) -> Tensor:
        """[..., K] -> [..., V]. Logits that are V wide already stay as they are, and any other width is refused."""
        return self(logits) if logits.shape[-1] == self.kept else self.check_width(logits)

    def check_width(self, logits: Tensor) -> Tensor:
        if logits.shape[-1] != self.full_vocab:
            raise SurgeryError(
                f"This model returned {logits.shape[-1]} logits for a vocabulary of {self.full_vocab}: its class "
                "reads the head in a way that logitsurgery can't follow. Serve the original checkpoint, or make a "
                "smaller one with `logitsurgery prune --trim`."
            )
        return logits

    def survives(self, logits: Tensor) -> bool:
        """Whether a model's final logits still have the fill at every dropped token.

        If not, the model needs `remask`.
        """
        return bool((self.check_width(logits)[..., self.dropped.to(logits.device)] == self.fill).all())

    def remask(self, logits: Tensor) -> Tensor:
        """Write the fill at the dropped tokens again, for a model that transforms its head's output."""
        self.check_width(logits)
        if not self.drops_tokens:
            return logits
        fill = logits.masked_fill if logits.requires_grad else logits.masked_fill_
        return fill(self.dropped.to(logits.device), self.fill)

    def token_ids(self, rows: Tensor) -> Tensor:
        """Row numbers of the stored head -> token ids."""
        return self.keep_ids[rows.clamp(max=self.kept - 1)]
