"""Rescue in transformers. The model keeps its own head, whose `forward` uses the screen where that is safe."""

import functools
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from logitsurgery.runtime_patch.engines.common.hooks import setting
from logitsurgery.runtime_patch.engines.common.rescue import UNKNOWN_CALLER
from logitsurgery.runtime_patch.engines.transformers import contract
from logitsurgery.runtime_patch.engines.transformers.requests import DemandUpdater, decoding_plan
from logitsurgery.runtime_patch.heads.choose import decline
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain
from logitsurgery.runtime_patch.heads.lifecycle import Rescue
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.runtime_patch.heads.transform import PROBES, Transform, fit_transform, probe_values

# These say what the current thread is doing, since several threads may share a model.
_IN_GENERATE: ContextVar[DemandUpdater | None] = ContextVar("logitsurgery_generate", default=None)
_SCORING: ContextVar[bool] = ContextVar("logitsurgery_scoring", default=False)


@torch.no_grad()
def measure_transform(model: Any) -> Transform | None:
    """What the model does to its head's output, or None if that is more than a scale and a soft cap."""
    head = model.get_output_embeddings()
    device = model.get_input_embeddings().weight.device
    ids = torch.zeros((1, PROBES), dtype=torch.int64, device="cpu" if device.type == "meta" else device)

    def replace_output(_head: Any, _inputs: Any, logits: Tensor) -> Tensor:
        values = probe_values(torch.arange(logits.shape[-1], device=logits.device))[None]
        return head.scatter.remask(values) if hasattr(head, "scatter") else values

    with head.register_forward_hook(replace_output):
        logits = model(input_ids=ids, use_cache=False, return_dict=True).logits
    if logits.shape[:2] != (1, PROBES):
        return None
    # A model that cuts off its head's last rows has banned them.
    cut_off = max(0, len(head.weight) - logits.shape[-1]) if type(head) is nn.Linear else 0
    return fit_transform(F.pad(logits[0], (0, cut_off), value=-torch.inf))


def _is_hooked(module: nn.Module) -> bool:
    """A forward hook may mask the logits, or read any of them."""
    return bool(module._forward_hooks or nn.modules.module._global_forward_hooks)


class _WatchedParameter(nn.Parameter):
    """A write through `.data` does not raise a plain parameter's version, so it would leave the screen stale."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


class RescuedLinear(nn.Linear):
    """The model's own head, with the same parameters."""

    rescue: Rescue
    transform: Transform
    _seen: tuple[Any, ...]

    def forward(self, input: Tensor) -> Tensor:
        # A compiled graph can't tell what its logits are for, or that the weights have changed, so it stays dense.
        logits = None if torch.compiler.is_compiling() else self._screened(input)
        return super().forward(input) if logits is None else logits

    def _screened(self, states: Tensor) -> Tensor | None:
        learning = torch.is_grad_enabled() and (self.training or states.requires_grad)
        if learning or _SCORING.get():
            # An optimizer's fused step does not raise the version, so the weights are compared before the next use.
            self.rescue.may_have_changed = True
            return None
        if torch.is_autocast_enabled(states.device.type) or states.ndim == 0 or _is_hooked(self):
            return None
        self._follow_weights()
        if self.rescue.head is None:
            return None
        updater = _IN_GENERATE.get()
        demand = self.rescue.head.contract if updater is None else updater.demand
        logits = self.rescue(states.reshape(-1, states.shape[-1]), demand or UNKNOWN_CALLER)
        return None if logits is None else logits.view(*states.shape[:-1], -1)

    def current_head(self) -> DenseHead:
        weight = self.weight
        if type(weight) is nn.Parameter:
            weight.__class__ = _WatchedParameter
        self._seen = self._identity()
        if type(weight) is not _WatchedParameter or weight.is_meta:
            raise NoGain("its head is quantized, offloaded or split over devices")
        product = functools.partial(F.linear, weight=weight, bias=self.bias)
        return DenseHead(weight, self.bias, product, self.transform, range(len(weight)))

    def _identity(self) -> tuple[Any, ...]:
        """The weight's device, dtype and shape, followed by the values that a write to the weight changes."""
        weight, bias = self.weight, self.bias
        version = 0 if weight.is_inference() else weight._version
        return (
            (weight.device, weight.dtype, weight.shape),
            weight.data_ptr(),
            version,
            None if bias is None else bias.data_ptr(),
        )

    def _follow_weights(self) -> None:
        identity = self._identity()
        if identity[0] != self._seen[0]:
            self.rescue.rebuild()
        elif identity != self._seen:
            self.rescue.may_have_changed = True
        self.rescue.catch_up()


def attach_rescue(model: Any, name: str, settings: RescueSettings) -> str | None:
    """Returns the reason if the model stays on its own head."""
    if breach := contract.TRANSFORMERS.breach(contract.RESCUE):
        return decline(name, breach)
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or hasattr(head, "quantization_scheme"):
        return decline(name, "its head is quantized, or is no plain linear layer")
    if model.config.is_encoder_decoder:
        return decline(name, "it is an encoder-decoder model")
    try:
        transform = measure_transform(model)
    except Exception as error:  # The probe runs the whole model, which can raise anything.
        return decline(name, error)
    if transform is None:
        return decline(name, "it changes its logits after the head by more than a scale and a soft cap")
    head.__class__ = RescuedLinear
    assert isinstance(head, RescuedLinear)
    head.transform = transform
    head.rescue = Rescue(name, head.current_head, settings)
    if hasattr(head, "_old_forward"):  # accelerate's hook calls the method that it found at load.
        head._old_forward = RescuedLinear.forward.__get__(head)
    original_class: Any = type(model)
    model.__class__ = _rescued_class(original_class)
    if hasattr(model, "_old_forward") and getattr(model._old_forward, "__func__", None) is original_class.forward:
        model._old_forward = type(model).forward.__get__(model)
    return head.rescue.reason


def _is_decode_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a forward pass adds one token to a cache. Anything else may be scoring a text."""
    inputs = args[0] if args else kwargs.get("input_ids")
    inputs = kwargs.get("inputs_embeds") if inputs is None else inputs
    if inputs is None or inputs.shape[1] != 1 or kwargs.get("labels") is not None:
        return False
    if _IN_GENERATE.get() is not None:
        return True
    cache: Any = kwargs.get("cache", kwargs.get("past_key_values"))  # The second is its name in older releases.
    return hasattr(cache, "get_seq_length") and int(cache.get_seq_length()) > 0


@functools.cache
def _rescued_class(base: Any) -> Any:
    """A subclass that tells the head what its logits are for."""

    class Rescued(base):
        @functools.wraps(base.forward)  # `generate` reads the signature.
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return super().forward(*args, **kwargs)
            with setting(_SCORING, _is_hooked(self) or not _is_decode_step(args, kwargs)):
                return super().forward(*args, **kwargs)

        @functools.wraps(base.generate)
        def generate(self, *args: Any, **kwargs: Any) -> Any:
            # Beam search, assisted decoding and custom loops never reach `_sample`, so they stay dense.
            with setting(_IN_GENERATE, DemandUpdater(None)):
                return super().generate(*args, **kwargs)

        @functools.wraps(base._sample)
        def _sample(
            self,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            head = self.get_output_embeddings()
            plan = None
            if isinstance(head, RescuedLinear) and base._sample is _stock_sample():
                plan = decoding_plan(
                    logits_processor, generation_config, head.rescue.settings.exact_top, len(head.weight)
                )
            updater = DemandUpdater(plan)
            criteria = type(stopping_criteria)([*stopping_criteria, updater])
            with setting(_IN_GENERATE, updater):
                return super()._sample(input_ids, logits_processor, criteria, generation_config, *args, **kwargs)

        def __reduce__(self) -> tuple[Any, ...]:
            return _new_rescued, (base,), self.__getstate__()

    # transformers finds weight renames, losses and the saved `architectures` by these.
    Rescued.__name__, Rescued.__qualname__, Rescued.__module__ = base.__name__, base.__qualname__, base.__module__
    return Rescued


def _new_rescued(base: Any) -> Any:
    """Pickle can't find the subclass by its name, so it makes an empty model through this."""
    return object.__new__(_rescued_class(base))


def _stock_sample() -> Any:
    from transformers import GenerationMixin

    return GenerationMixin._sample
