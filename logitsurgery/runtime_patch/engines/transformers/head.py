"""Finds a transformers model's head, and what the model does to the head's output."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from logitsurgery.runtime_patch.engines.common.foreign_code import package_of
from logitsurgery.runtime_patch.engines.common.rescue import decline_any
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain
from logitsurgery.runtime_patch.heads.transform import PROBES, Transform, fit_transform, probe_values

_MAY_CHANGE_LOGITS = re.compile(r"logit|softcap|vocab_size|width|multiplier|scale")


def logits_bias(model: Any) -> Tensor | None:
    """The [V] bias that BART and Marian add after their head, or None."""
    bias = getattr(model, "final_logits_bias", None)
    return None if bias is None else bias.detach()[0]


def decoder_inputs(model: Any, ids: Tensor) -> dict[str, Any]:
    """Arguments that run only the decoder on these tokens. An encoder's output is taken to be zero."""
    from transformers.modeling_outputs import BaseModelOutput

    if not model.config.is_encoder_decoder:
        return {"input_ids": ids}
    encoded = torch.zeros((len(ids), 2, model.config.hidden_size), dtype=model.dtype, device=ids.device)
    return {"decoder_input_ids": ids, "encoder_outputs": BaseModelOutput(encoded)}


@torch.no_grad()
def logits_after_head(model: Any, head_output: Callable[[Tensor], Tensor], shape: tuple[int, int]) -> Tensor | None:
    """The model's logits for ids of `shape`, with the head's output replaced.

    None unless the head runs exactly once.
    """
    head, calls, device = model.get_output_embeddings(), [], model.get_input_embeddings().weight.device
    ids = torch.zeros(shape, dtype=torch.int64, device="cpu" if device.type == "meta" else device)

    def replace_output(_head: Any, _inputs: Any, logits: Tensor) -> Tensor:
        calls.append(logits.shape)
        return head_output(logits)

    # Dropout in a model that is being trained would draw from the user's random numbers.
    with head.register_forward_hook(replace_output), torch.random.fork_rng([ids.device] if ids.is_cuda else []):
        logits = model.forward(**decoder_inputs(model, ids), use_cache=False, return_dict=True).logits
    return logits if len(calls) == 1 else None


def measure_transform(model: Any) -> Transform | None:
    """What the model does to its head's output, or None if that is more than `logits_bias`, a scale and a soft cap."""
    head, bias, widths = model.get_output_embeddings(), logits_bias(model), []

    def known_values(logits: Tensor) -> Tensor:
        widths.append(logits.shape[-1])
        values = probe_values(torch.arange(logits.shape[-1], device=logits.device))[None]
        if bias is not None:
            return values.double() - bias.to(values.device)
        return head.scatter.remask(values) if hasattr(head, "scatter") else values

    logits = logits_after_head(model, known_values, (1, PROBES))
    if logits is None or logits.shape[:2] != (1, PROBES):
        return None
    # Tokens that the model cuts off the end of its logits count as banned.
    return fit_transform(F.pad(logits[0], (0, max(0, widths[0] - logits.shape[-1])), value=-torch.inf))


def measure_vocab(model: Any) -> int:
    """The width of the model's logits.

    Raises NoGain unless the model passes on an empty output, which is what the head returns once it has drawn a token.
    """
    logits = logits_after_head(model, lambda output: output[:0], (1, 1))
    if logits is None or logits.shape[:2] != (0, 1):
        raise NoGain("it does more to its logits than to pass them on")
    return logits.shape[2]


@dataclass(frozen=True)
class Form:
    """Everything but the weights' values that a screen and a transform depend on. Holds no tensor and no module."""

    head: int  # The module's id.
    weight: tuple[Any, ...]
    code: tuple[int, ...]
    settings: tuple[tuple[str, float], ...]

    @classmethod
    def of(cls, model: Any) -> "Form":
        head = model.get_output_embeddings()
        owners = (model, model.config, model.config.get_text_config())
        numbers = [item for owner in owners for item in vars(owner).items() if type(item[1]) in (int, float)]
        return cls(
            head=id(head),
            weight=form_of_weight(head),
            code=(id(type(model).forward), id(vars(model).get("forward"))),
            settings=tuple(item for item in numbers if _MAY_CHANGE_LOGITS.search(item[0])),
        )


def form_of_weight(head: Any) -> tuple[Any, ...]:
    weight = getattr(head, "_parameters", {}).get("weight")
    return () if weight is None else (type(head), type(weight), weight.device, weight.dtype, weight.shape)


def has_own_forward(module: nn.Module) -> bool:
    """Whether `forward` was patched on this object. accelerate's patch, which only moves tensors, does not count."""
    if "forward" not in vars(module):
        return False
    hook, inner = getattr(module, "_hf_hook", None), getattr(module, "_old_forward", None)
    only_moves = type(hook).__name__ == "AlignDevicesHook" and package_of(hook) == "accelerate"
    is_wrapped = package_of(getattr(module.forward, "func", None)) == "accelerate"
    return not (only_moves and is_wrapped and getattr(inner, "__func__", None) is type(module).forward)


def check_plain(head: Any) -> None:
    """Raises NoGain unless the head is a linear layer that holds its own rows."""
    weight = getattr(head, "_parameters", {}).get("weight")
    decline_any(
        (hasattr(head, "scatter"), "its head is already pruned or quantized"),
        (type(head) is not nn.Linear, f"its head is a {type(head).__name__}, and no plain linear layer"),
        (type(weight) is not nn.Parameter or hasattr(head, "quantization_scheme"), "its head is quantized or sharded"),
        (weight is not None and weight.is_meta, "its head is offloaded"),
    )


def dense_head(model: Any, head: Any, transform: Transform, vocab: int) -> DenseHead:
    """Describe the model's head for rescue.

    With a `logits_bias`, the product includes that bias, in fp32 so that it can be subtracted again without loss.
    """
    weight, bias, tokens, later_bias = head.weight, head.bias, range(min(vocab, len(head.weight))), logits_bias(model)

    def finish(values: Tensor) -> Tensor:
        logits = logits_after_head(model, lambda _: values[:, None], (len(values), 1))
        assert logits is not None
        return logits[:, 0].to(values.device)

    if later_bias is None:
        linear = functools.partial(F.linear, weight=weight, bias=bias)
        return DenseHead(weight, bias, linear, transform, tokens, True, finish=finish)
    decline_any((bias is not None, "it has a bias both in its head and after it"))

    def product(states: Tensor) -> Tensor:
        return F.linear(states, weight).float() + later_bias

    return DenseHead(weight, later_bias, product, transform, tokens, True, rounds_to=weight.dtype)


def body_of(model: Any) -> nn.Module | None:
    """The module that runs the decoder's layers, if one does so without the head."""
    head = model.get_output_embeddings()
    return next((part for part in (model.get_decoder(), model.base_model) if head not in set(part.modules())), None)
