"""The screen of a transformers model's head. The head's weight is borrowed for each step, and never kept alive."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.engines.transformers.contract import TRANSFORMERS
from logitsurgery.runtime_patch.engines.transformers.head import (
    check_plain,
    dense_head,
    form_of_weight,
    measure_transform,
    measure_vocab,
)
from logitsurgery.runtime_patch.heads.counts import StepCounts
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain
from logitsurgery.runtime_patch.heads.lifecycle import Rescue
from logitsurgery.runtime_patch.heads.plan import Plan
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.runtime_patch.heads.transform import Transform

_OTHER_FORM = Dense(Reason.STALE, "the head was cast, moved or resized, and the model has not been called since")


class ScreenedHead:
    """Raises NoGain for a head that can't have a screen. Only one thread at a time may call an instance."""

    def __init__(self, name: str, model: Any, settings: RescueSettings, counts: StepCounts) -> None:
        head = model.get_output_embeddings()
        check_plain(head)
        if model.config.to_dict().get("attention_type") == "block_sparse":
            raise NoGain("the short text that probes its head would switch BigBird to full attention for good")
        transform = measure_transform(model)
        if transform is None:
            raise NoGain("it changes its logits after the head by more than a scale and a soft cap")
        self.model, self.module, self.vocab = weakref.ref(model), weakref.ref(head), measure_vocab(model)
        self.module_name = next(name for name, module in model.named_modules() if module is head)
        self.device, self._transform = head.weight.device, transform
        self._form, self._writes = form_of_weight(head), _writes_to(head.weight)
        current_head = partial(_current_head, self.model, self.module, transform, self.vocab)
        self.rescue = Rescue(name, current_head, settings, counts=counts, untested=TRANSFORMERS.untested())
        if self.rescue.head:
            self.rescue.head.give_back()

    def suits(self, model: Any) -> bool:
        """Whether the model still has the same head, and applies the same transform to its output."""
        head = model.get_output_embeddings()
        is_same_head = head is self.module() and form_of_weight(head) == self._form
        return is_same_head and measure_transform(model) == self._transform

    def __call__(self, states: Tensor, plan: Plan | Dense) -> Tensor | None:
        """[..., H] states -> [..., V] logits from `Rescue`. With None, the caller takes the dense product."""
        head: Any = self.module()
        if isinstance(plan, Plan) and form_of_weight(head) != self._form:
            plan = _OTHER_FORM
        if isinstance(plan, Dense) or states.ndim == 0:
            return self.rescue(states, plan)
        if (writes := _writes_to(head.weight)) != self._writes:
            self._writes, self.rescue.may_have_changed = writes, True
        if hasattr(head, "_hf_hook"):  # accelerate's hook, which moves the states, has not run yet.
            states = states.to(head.weight.device)
        with self.rescue.borrowing() as dense:
            logits = self.rescue(states.detach().reshape(-1, states.shape[-1]), plan)
        if logits is None or dense is None:
            return None
        if plan.tokens is not None:
            return states.new_empty((0, 1, logits.shape[1]))
        if dense.rounds_to is not None and dense.bias is not None:  # The model adds this bias itself.
            logits = logits.sub_(dense.bias.nan_to_num(0, 0, 0)).to(dense.rounds_to)
        logits = logits.view(*states.shape[:-1], -1)
        return _WithGradient.apply(logits, states, head.weight, head.bias) if torch.is_grad_enabled() else logits


def _current_head(model: Callable[[], Any], head: Callable[[], Any], transform: Transform, vocab: int) -> DenseHead:
    return dense_head(model(), head(), transform, vocab)


def _writes_to(weight: Tensor) -> tuple[int, int]:
    """The weight's address and version, which most writes change. Unlike checksums, they are free to compare."""
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


class _WithGradient(torch.autograd.Function):
    """Gives screened logits the gradient of the dense product."""

    @staticmethod
    def forward(context: Any, logits: Tensor, states: Tensor, weight: Tensor, _bias: Tensor | None) -> Tensor:
        context.save_for_backward(states, weight)
        return logits.clone()

    @staticmethod
    def backward(context: Any, of_logits: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), (_, _, needs_weight, needs_bias) = context.saved_tensors, context.needs_input_grad
        rows = of_logits.reshape(-1, len(weight))
        of_weight = rows.T @ states.reshape(len(rows), -1) if needs_weight else None
        return None, of_logits @ weight, of_weight, rows.sum(0) if needs_bias else None
