"""Estimates what a smaller head gains in decoding one sequence, whose speed is set by the bytes that a step reads."""

from dataclasses import dataclass

from logitsurgery.runtime_patch.kernels.cost import cpu_step_bytes
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.step_bytes import step_bytes
from logitsurgery.surgery.checkpoint.stored_head import StoredHead


@dataclass(frozen=True)
class StepCost:
    """The bytes that the original model reads in a step."""

    body: int
    row: float  # The bytes of one row of the original head.
    vocab: int
    hidden_size: int

    @classmethod
    def of(cls, checkpoint: Checkpoint, head: StoredHead) -> "StepCost":
        """The cost of the original model. If `head` is quantized, the original head is taken to have had 16 bits."""
        hidden_size = head.layout.hidden_size
        row = 2 * hidden_size if head.label else head.nbytes / len(head)
        return cls(
            step_bytes(checkpoint, checkpoint.tensors, head.layout).body, row, checkpoint.vocab_size, hidden_size
        )

    @property
    def head(self) -> float:
        return self.row * self.vocab

    @property
    def rescued_head(self) -> float:
        return cpu_step_bytes(self.vocab, self.hidden_size, self.head / self.vocab, 1)

    def speedup(self, head_bytes: float) -> float:
        """The speed-up of a whole step, given the bytes that the head reads."""
        return (self.body + self.head) / (self.body + head_bytes)
