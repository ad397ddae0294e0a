"""Stops other code from taking the row numbers of a pruned head for token ids."""

import dis
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from logitsurgery.errors import SurgeryError

WAY_OUT = "For a smaller model that every tool can use, run `logitsurgery prune --trim` on the source model."
_KNOWN_READERS = ("torch", "transformers", "accelerate", "compressed_tensors", "logitsurgery")
_SLICES_BY_TOKEN = "transformers.pytorch_utils"  # Assisted generation cuts an assistant's head to shared tokens there.
_NO_ROWS = ("device", "dtype", "shape", "size", "ndim", "numel", "requires_grad", "grad", "is_cuda", "is_meta")


class Bypass(threading.local):
    """Whether this thread has hidden states from the body that the head has not been given."""

    states: StorageWeakRef | None = None
    skipped_head = False  # The body has run, and the head has not run since.
    _returns_states = False  # With `output_hidden_states`, the caller has the states even after the head has run.
    _caller: tuple[int, CodeType] | None = None  # The function that ran the body may hold a copy of the states.

    def __reduce__(self) -> tuple[Any, ...]:
        return Bypass, ()

    def note_body(self, _body: nn.Module, _args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active():
            states = output if isinstance(output, Tensor) else output[0]
            self.states = StorageWeakRef(states.untyped_storage())
            self.skipped_head, self._returns_states = True, getattr(output, "hidden_states", None) is not None
            caller = next(filter(_is_foreign, _stack(sys._getframe(1))), None)
            self._caller = (id(caller), caller.f_code) if caller and caller.f_code.co_name != "<module>" else None

    def note_head(self) -> None:
        self.skipped_head, self._caller = False, None
        if not self._returns_states:
            self.states = None

    def has_states(self, reader: FrameType) -> bool:
        is_in_caller = self._caller and any((id(frame), frame.f_code) == self._caller for frame in _stack(reader))
        return bool(is_in_caller) or (self.states is not None and not self.states.expired())


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_foreign(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _KNOWN_READERS


class PrunedLinear(nn.Linear):
    """A fused loss runs the body, multiplies by this weight itself, and looks its labels up in the result."""

    bypass: Bypass

    def forward(self, input: Tensor) -> Tensor:
        return self.scatter.widen(super().forward(input))

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and not torch.compiler.is_compiling():
            self._check_reader(sys._getframe(1))
        return super().__getattr__(name)

    def _check_reader(self, frame: FrameType) -> None:
        reader = str(frame.f_globals.get("__name__"))
        may_multiply = _is_foreign(frame) and self.bypass.has_states(frame) and not _reads_no_rows(frame)
        if reader == _SLICES_BY_TOKEN or may_multiply:
            raise SurgeryError(
                f"{reader} reads the weight of a pruned head in place of calling the head, and its rows are not in the "
                f"order of token ids. Call lm_head(states), or logitsurgery.head_rows. {WAY_OUT}"
            )


def _reads_no_rows(frame: FrameType) -> bool:
    """Whether the code goes on to ask only for the weight's dtype or the like."""
    following = next(step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _NO_ROWS


@torch.no_grad()
def check_replacement(head: Any, states: Tensor, vocab: int) -> None:
    """A module that has taken a pruned head's place must still give one logit for each token."""
    try:
        width = head(states).shape[-1]
        outcome = f"returns {width} logits for {vocab} tokens"
    except Exception as error:  # An adapter for K rows fails to add its output to V logits, for example.
        width, outcome = None, f"fails ({error})"
    if width != vocab:
        raise SurgeryError(
            f"This model's pruned head was replaced by a {type(head).__name__}, which {outcome}. {WAY_OUT}"
        )
