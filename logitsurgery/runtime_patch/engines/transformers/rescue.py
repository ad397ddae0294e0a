"""Rescue in transformers. The model keeps its classes and its parameters, and gains a few forward hooks.

The hook before the head runs the screen if the logits' reader is known, and gives the head no states to multiply. The
hook after the head returns the screen's result. The hook before the model notices a new head. Two hooks on the body
tell the model's own call of its head from one that a hook on a layer makes. `generate.py` follows `generate`.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._device import DeviceContext

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.common.steps import or_dense
from logitsurgery.runtime_patch.engines.transformers import contract, generate
from logitsurgery.runtime_patch.engines.transformers.estimates import EstimatesBlock, current_block
from logitsurgery.runtime_patch.engines.transformers.foreign_code import foreign_code_above, is_hooked
from logitsurgery.runtime_patch.engines.transformers.generate import GENERATING, SamplingLoop
from logitsurgery.runtime_patch.engines.transformers.head import Form, body_of
from logitsurgery.runtime_patch.engines.transformers.screened_head import ScreenedHead
from logitsurgery.runtime_patch.heads.choose import decline
from logitsurgery.runtime_patch.heads.counts import StepCounts
from logitsurgery.runtime_patch.heads.plan import Plan
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.heads.settings import RescueSettings

_SCORING = Dense(Reason.CALLER, "it scored a text")
_TRAINING = Dense(Reason.CALLER, "the model is being trained")
_OWN_LOOP = Dense(Reason.CALLER, "a decode loop of your own needs logitsurgery.allow_estimates(top_k=k)", warns=True)
_TRACED = Dense(Reason.SETTING, "autocast, a tracer, a function transform, a torch function mode or a CUDA graph")
_HOOKED = Dense(Reason.FOREIGN_CODE, "a hook on the head, or a patch of its forward method")
_PROMPT = Dense(Reason.CALLER, "it read a prompt, or was called between two steps of generate")
_OTHER_DEVICE = Dense(Reason.SETTING, "generate samples on the device of its inputs, and the head is on another")
_NOT_ALLOWED = Dense(Reason.CALLER)


class ModelRescue:
    """The state of one rescued model. Only the model's hooks refer to the state, which holds no part of the model."""

    def __init__(self, name: str, settings: RescueSettings) -> None:
        self.name, self.settings, self.counts = name, settings, StepCounts(name)
        self.screened: ScreenedHead | None = None
        self._reason: str | None = None
        self._form: Form | None = None
        self._lock, self._thread = threading.RLock(), threading.local()
        self._checked: weakref.WeakSet[EstimatesBlock] = weakref.WeakSet()
        breach = contract.TRANSFORMERS.breach(contract.GENERATE)
        self._unknown_generate = Dense(Reason.SETTING, breach) if breach else None
        self._body: Callable[[], nn.Module | None] = lambda: None  # A weak reference.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model builds a screen of its own, when it is first called."""
        return _for_a_copy, (self.name, self.settings)

    @property
    def reason(self) -> str | None:
        """Why the model serves on its own head, or None while it has a screen."""
        return self.screened.rescue.reason if self.screened else self._reason

    def decline(self, cause: object) -> None:
        self._drop_screen()
        self._reason = decline(self.name, cause)

    def attach(self, model: Any) -> None:
        if breach := contract.TRANSFORMERS.breach(contract.RESCUE):
            self.decline(breach)
            return
        self._follow(model)
        self.watch_generate()
        if rescue_of(model) is None:
            model.register_forward_pre_hook(self._before_model, with_kwargs=True)

    def watch_generate(self) -> None:
        if self._unknown_generate is None:
            generate.attach()

    def detach(self, model: Any) -> None:
        with self._lock:
            self._drop_screen()
            for module in model.modules():
                _remove_hooks(module, self)
            self._reason = "rescue was undone"

    def _drop_screen(self) -> None:
        for module in (self.screened.module() if self.screened else None, self._body()):
            if module is not None:
                _remove_hooks(module, self)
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
            _remove_hooks(head)  # A copy of a rescued head comes with copies of the hooks.
            head.register_forward_pre_hook(self._before_head)
            head.register_forward_hook(self._after_head)
            if (body := body_of(model)) is not None:
                _remove_hooks(body)
                body.register_forward_pre_hook(self._before_body, prepend=True)
                body.register_forward_hook(self._after_body)
                self._body = weakref.ref(body)

    def _before_model(self, model: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or _is_traced():
            return
        self._thread.given = {name for name, value in kwargs.items() if value is not None}
        if not torch.is_grad_enabled() or current_block():
            self._follow(model)
        if (body := self._body()) is not None and len(body._forward_hooks) > 1:
            for hooks, key, _ in _own_hooks(body):  # A user's hooks on the body count as part of it.
                hooks.move_to_end(key, last=hooks is body._forward_hooks)

    def _before_body(self, _body: Any, _args: Any) -> None:
        if not torch.compiler.is_compiling() and isinstance(loop := GENERATING.get(), SamplingLoop):
            loop.body_depth += 1

    def _after_body(self, _body: Any, _args: Any, _output: Any) -> None:
        if not torch.compiler.is_compiling() and isinstance(loop := GENERATING.get(), SamplingLoop):
            loop.body_depth -= 1

    def _before_head(self, head: Any, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        # A compiled graph can't tell what its logits are for, or that the weights have changed, so it stays dense.
        if torch.compiler.is_compiling() or not args:
            return None
        with self._lock:
            screened = self.screened
            if screened is None or screened.rescue.head is None or screened.module() is not head:
                return None
            logits = screened(args[0], self._plan(screened, head, args[0]))
        if logits is None:
            return None
        no_states = args[0].new_empty((0, args[0].shape[-1]))
        no_states.screened_logits = logits
        return (no_states,)

    def _after_head(self, _head: Any, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        logits = getattr(args[0], "screened_logits", None) if args else None
        return None if logits is None else logits.to(output.device)

    def _plan(self, screened: ScreenedHead, head: Any, states: Any) -> Plan | Dense:
        given = vars(self._thread).pop("given", None)  # The names of the model's arguments, if the model is the caller.
        if _is_traced() or type(states) is not Tensor or torch.is_autocast_enabled(states.device.type):
            return _TRACED
        if head.training and torch.is_grad_enabled():
            return _TRAINING
        generating, block = GENERATING.get(), current_block()
        is_one_position = states.ndim == 3 and states.shape[1] == 1 and "labels" not in (given or ())
        if self._unknown_generate:  # Without our hook on `generate`, its calls look like any others.
            return self._unknown_generate
        if isinstance(generating, Dense):
            return generating
        if generating is not None and (generating.tokens is None or generating.body_depth):
            return _PROMPT
        if not is_one_position and (generating or given is not None or states.ndim > 2):
            return _SCORING
        if generating is None and block is None:
            has_cache = given and not given.isdisjoint(("cache", "past_key_values"))
            return _OWN_LOOP if has_cache else _NOT_ALLOWED
        if is_hooked(head):
            return _HOOKED
        if generating is not None:
            return or_dense(_plan_decode_step, screened, generating, states)
        assert block is not None
        if block not in self._checked:
            self._checked.add(block)
            screened.rescue.may_have_changed = True
        return block.plan()


def _for_a_copy(name: str, settings: RescueSettings) -> ModelRescue:
    state = ModelRescue(name, settings)
    state.watch_generate()
    return state


def _plan_decode_step(screened: ScreenedHead, loop: SamplingLoop, states: Tensor) -> Plan | Dense:
    model, tokens, rescue = loop.model, loop.tokens, screened.rescue
    assert tokens is not None
    if screened.model() is not model or len(states) != len(tokens):
        return Dense(Reason.FOREIGN_CODE, f"the model is run by a {type(model).__name__}")
    if dense := foreign_code_above(loop.model, screened.module_name):
        return dense
    if tokens.device != screened.device:
        return _OTHER_DEVICE
    if not loop.has_started:
        loop.has_started = rescue.may_have_changed = True
        loop.on_other_reader = lambda name: rescue.release(f"this release's generate calls {name} on its scores")
    plan = loop.request.plan(tokens, screened.vocab)
    loop.plan = plan if isinstance(plan, Plan) else None
    return plan


def rescue_of(model: nn.Module) -> ModelRescue | None:
    return next((owner for _, _, owner in _own_hooks(model)), None)


def _own_hooks(module: nn.Module) -> Iterator[tuple[Any, int, ModelRescue]]:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if isinstance(owner := getattr(hook, "__self__", None), ModelRescue):
                yield hooks, key, owner


def _remove_hooks(module: nn.Module, owner: ModelRescue | None = None) -> None:
    """Remove rescue's hooks by searching for them. torch's hook handles would not work in a copy of the model."""
    for hooks, key, found in _own_hooks(module):
        if owner in (None, found) or found.screened is None:  # A copy of a head has an owner with no screen.
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)


def _is_traced() -> bool:
    """Whether torch is recording or intercepting operations, and so would miss the native kernel's work."""
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    is_intercepted = torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack() > 0
    # `with torch.device(...)` is a function mode too, but it only places new tensors.
    has_mode = any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())
    is_recorded = torch.jit.is_tracing() or torch.autograd.forward_ad._current_level >= 0
    return is_recorded or is_captured or is_intercepted or has_mode
