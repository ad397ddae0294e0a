"""Rescue in transformers. The model keeps its classes and its parameters, and gains three forward hooks.

The hook before the head computes the logits from the screen if their reader is known, and gives the head no states to
multiply. The hook after the head returns those logits. The hook before the model notices a new head.
"""

import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.common.foreign_code import package_of
from logitsurgery.runtime_patch.engines.transformers import contract
from logitsurgery.runtime_patch.engines.transformers.callers import Callers
from logitsurgery.runtime_patch.engines.transformers.estimates import Allowance, current_allowance
from logitsurgery.runtime_patch.engines.transformers.head import Form, has_own_forward
from logitsurgery.runtime_patch.engines.transformers.requests import DecodingPlan, decoding_plan, settings_of_processors
from logitsurgery.runtime_patch.engines.transformers.screened_head import ScreenedHead
from logitsurgery.runtime_patch.heads.choose import decline
from logitsurgery.runtime_patch.heads.counts import StepCounts
from logitsurgery.runtime_patch.heads.demand import Demand
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.heads.settings import RescueSettings

_SCORING = Dense(Reason.CALLER, "it scored a text")
_TRAINING = Dense(Reason.CALLER, "the model is being trained")
_OWN_LOOP = Dense(Reason.CALLER, "a decode loop of your own needs logitsurgery.allow_estimates()", warns=True)
_TRACED = Dense(Reason.SETTING, "autocast, a tracer, a function transform or a CUDA graph")
_HOOKED = Dense(Reason.FOREIGN_CODE, "a hook on the head, or a patch of its forward method")
_NOT_ALLOWED, _BATCH = Dense(Reason.CALLER), Dense(Reason.BATCH)


@dataclass
class _Generate:
    """One call of `generate`."""

    criteria: weakref.ref  # transformers makes a new list of stopping criteria for each call.
    settings: object = None  # The plan was made for these settings of the logits processors.
    plan: DecodingPlan | Dense = _NOT_ALLOWED


class ModelRescue:
    """The state of one rescued model. Only the model's hooks hold it, and it holds no part of the model."""

    def __init__(self, name: str, settings: RescueSettings) -> None:
        self.name, self.settings, self.counts = name, settings, StepCounts(name)
        self.screened: ScreenedHead | None = None
        self._reason: str | None = None
        self._form: Form | None = None
        self._lock, self._thread = threading.RLock(), threading.local()
        self._checked: weakref.WeakSet[Allowance] = weakref.WeakSet()
        engine = contract.TRANSFORMERS
        cause = engine.unknown_release() or engine.breach(contract.GENERATE)
        self._unknown_generate = Dense(Reason.SETTING, cause) if cause else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model builds a screen of its own, when it is first called."""
        return ModelRescue, (self.name, self.settings)

    @property
    def reason(self) -> str | None:
        """Why the model serves on its own head, if it does."""
        return self.screened.rescue.reason if self.screened else self._reason

    def decline(self, cause: object) -> None:
        self._drop_screen()
        self._reason = decline(self.name, cause)

    def attach(self, model: Any) -> None:
        if breach := contract.TRANSFORMERS.breach(contract.RESCUE):
            self.decline(breach)
            return
        self._follow(model)
        if rescue_of(model) is None:
            model.register_forward_pre_hook(self._before_model)

    def detach(self, model: Any) -> None:
        with self._lock:
            self._drop_screen()
            for module in model.modules():
                _remove_hooks(module, self)
            self._reason = "rescue was undone"

    def _drop_screen(self) -> None:
        if self.screened and (old_head := self.screened.module()) is not None:
            _remove_hooks(old_head, self)
        self.screened = None

    def _follow(self, model: Any) -> None:
        """Build the screen anew if the head was replaced, cast, moved or resized, or if its transform may differ."""
        with self._lock:
            form = Form.of(model)
            if form == self._form and (self.screened is None or self.screened.module() is not None):
                return
            self._form, head = form, model.get_output_embeddings()
            try:
                if self.screened and self.screened.suits(model):
                    return
                self._drop_screen()
                self.screened = ScreenedHead(self.name, model, self.settings, self.counts)
            except SurgeryError:
                raise
            except Exception as error:  # The probe runs the whole model, which can raise anything.
                self.decline(error)
                return
            _remove_hooks(head)  # A copy of a rescued head has brought its own.
            head.register_forward_pre_hook(self._before_head)
            head.register_forward_hook(self._after_head)

    def _before_model(self, model: Any, _args: Any) -> None:
        if torch.compiler.is_compiling() or _is_traced() or (torch.is_grad_enabled() and not current_allowance()):
            return
        self._follow(model)

    def _before_head(self, head: Any, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        # A compiled graph can't tell what its logits are for, or that the weights have changed, so it stays dense.
        if torch.compiler.is_compiling() or not args:
            return None
        with self._lock:
            screened = self.screened
            if screened is None or screened.rescue.head is None or screened.module() is not head:
                return None
            logits = screened(args[0], self._demand(screened, head, args[0]))
        if logits is None:
            return None
        no_states = args[0].new_empty((0, args[0].shape[-1]))
        no_states.screened_logits = logits
        return (no_states,)

    def _after_head(self, _head: Any, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        logits = getattr(args[0], "screened_logits", None) if args else None
        return None if logits is None else logits.to(output.device)

    def _demand(self, screened: ScreenedHead, head: Any, states: Any) -> Demand | Dense:
        if _is_traced() or type(states) is not Tensor or torch.is_autocast_enabled(states.device.type):
            return _TRACED
        if head.training and torch.is_grad_enabled():
            return _TRAINING
        callers, allowance = Callers.of_hook(), current_allowance()
        is_one_step = states.ndim == 3 and states.shape[1] == 1 and not callers.has_labels
        is_direct_call = len(callers.modules) == 1 and not callers.is_in_model
        if callers.generation is not None:
            demand = self._demand_of_generate(screened, callers, is_one_step)
        elif not is_one_step and not is_direct_call:
            return _SCORING
        elif allowance is None:
            return _OWN_LOOP if callers.has_cache else _NOT_ALLOWED
        else:
            if allowance not in self._checked:
                self._checked.add(allowance)
                screened.rescue.may_have_changed = True
            demand = allowance.demand(self.settings.exact_top)
        return _HOOKED if isinstance(demand, Demand) and _is_hooked(head) else demand

    def _demand_of_generate(self, screened: ScreenedHead, callers: Callers, is_one_step: bool) -> Demand | Dense:
        if callers.is_prefill:
            self._thread.generate = None
        loop = self._unknown_generate or callers.decode_step(screened.model())
        if isinstance(loop, Dense) or not is_one_step:
            return loop if isinstance(loop, Dense) else _SCORING
        try:
            call = getattr(self._thread, "generate", None)
            if call is None or call.criteria() is not loop["stopping_criteria"]:
                call = self._thread.generate = _Generate(weakref.ref(loop["stopping_criteria"]))
                screened.rescue.may_have_changed = True
            if (settings := settings_of_processors(loop["logits_processor"])) != call.settings:
                call.plan, call.settings = decoding_plan(loop, self.settings.exact_top, screened.vocab), settings
            if isinstance(call.plan, Dense):
                return call.plan
            return call.plan.demand(loop["input_ids"]) if screened.gains(len(loop["input_ids"]), call.plan) else _BATCH
        except Exception as error:  # If a processor is at fault, it raises again on the real logits.
            return Dense(Reason.ERROR, type(error).__name__)


def rescue_of(model: nn.Module) -> ModelRescue | None:
    return next((owner for _, _, owner in _own_hooks(model)), None)


def _own_hooks(module: nn.Module) -> Iterator[tuple[dict[int, Any], int, ModelRescue]]:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if isinstance(owner := getattr(hook, "__self__", None), ModelRescue):
                yield hooks, key, owner


def _remove_hooks(module: nn.Module, owner: ModelRescue | None = None) -> None:
    """The handles that torch gave out would be of no use in a copy of the model."""
    for hooks, key, found in _own_hooks(module):
        if owner in (None, found) or found.screened is None:  # A copy of a head has an owner with no screen.
            del hooks[key]


def _is_hooked(head: nn.Module) -> bool:
    """Other code may change the states or the product, or read any logit."""
    others = (head._backward_hooks, head._backward_pre_hooks, nn.modules.module._has_any_global_hook())
    is_patched = has_own_forward(head) or package_of(nn.Linear.forward) != "torch"
    return len(head._forward_pre_hooks) != 1 or len(head._forward_hooks) != 1 or any(others) or is_patched


def _is_traced() -> bool:
    """Whether torch records or intercepts its operations. The native kernel would be left out."""
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    is_intercepted = torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack() > 0
    return torch.jit.is_tracing() or is_captured or is_intercepted or torch.autograd.forward_ad._current_level >= 0
