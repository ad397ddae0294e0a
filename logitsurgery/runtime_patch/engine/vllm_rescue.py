"""Rescue in vLLM. The engine's head stays in place, and `LogitsProcessor._apply_head` tries the screen first."""

import enum
import functools
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.engine import updates
from logitsurgery.runtime_patch.engine.hooks import Original, setting
from logitsurgery.runtime_patch.heads.choose import Rescue
from logitsurgery.runtime_patch.heads.demand import LARGEST_TOP_K, LOGPROB_TOLERANCE, Demand, Need
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.runtime_patch.heads.transform import PROBES, fit_transform, probe_values


class Phase(enum.Enum):
    """What the head does when no demand is known."""

    OUTSIDE = "The call does not come from an engine's step, so it gets the contract."
    DENSE = "The call comes from a part of a step that may read any logit."
    POSTPONED = "The call comes before the step's masks are known, and will be made again."


ASKED: ContextVar[Demand | Phase] = ContextVar("logitsurgery_asked", default=Phase.OUTSIDE)
_TOP_K: ContextVar[int | None] = ContextVar("logitsurgery_top_k", default=None)  # Set inside `get_top_k_tokens`.
POSTPONED = torch.empty(0)  # It stands in for the logits meanwhile. Nothing can be sampled from it.


@dataclass
class _Probe:
    """The calls of the head during one `compute_logits`, as (vLLM's own method, processor, head, bias)."""

    calls: list[tuple[Original, Any, Any, Tensor | None]] = field(default_factory=list)


_PROBING: ContextVar[_Probe | None] = ContextVar("logitsurgery_probe", default=None)


def attach(model: Any, model_config: Any, settings: RescueSettings) -> None:
    """Raises NoGain for a class whose logits can't be followed."""
    probe, answers = _run_probe(model, model_config)
    original, processor, head, bias = probe.calls[0]
    transform = fit_transform(answers)
    if transform is None:
        raise NoGain(f"vLLM's {type(model).__name__} changes its logits by more than a scale and a soft cap")
    uses_own_bias = bias is not None and bias is getattr(head, "bias", None)

    def look() -> DenseHead:
        if not is_plain(head):
            raise NoGain("its head is quantized")
        current_bias = head.bias if uses_own_bias else bias
        product = functools.partial(_product, original, processor, head, current_bias)
        return DenseHead(head.weight, current_bias, product, transform, tokens_of(head))

    rescue = Rescue(model_config.model, look, settings)
    if rescue.head is None:
        return
    head.logitsurgery_rescue = rescue
    updates.follow(rescue, model)
    if model_config.runner_type == "generate":
        processor.logitsurgery_is_target = True
        model.logitsurgery_rescue = rescue
        model.compute_logits = _postponable(model.compute_logits)


def is_plain(head: Any) -> bool:
    return type(head.quant_method).__name__ in ("UnquantizedEmbeddingMethod", "UnquantizedLinearMethod")


def tokens_of(head: Any) -> range:
    """The tokens whose rows this rank holds."""
    return range(head.shard_indices.org_vocab_start_index, head.shard_indices.org_vocab_end_index)


def _product(original: Original, processor: Any, head: Any, bias: Tensor | None, states: Tensor) -> Tensor:
    return original(processor, head, states, bias)


@torch.no_grad()
def _run_probe(model: Any, model_config: Any) -> tuple[_Probe, Tensor]:
    """Call `compute_logits` with known values in place of the product. That shows which head it uses, and how."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    name, probe = f"vLLM's {type(model).__name__}", _Probe()
    tables = [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)]
    if not tables:
        raise NoGain(f"{name} has no head of the usual kind")
    parameter = next(tables[-1].parameters())
    states = torch.ones((PROBES, model_config.get_hidden_size()), dtype=model_config.dtype, device=parameter.device)
    try:
        with setting(_PROBING, probe):
            answers = model.compute_logits(states)
    except Exception as error:  # A class may need more than hidden states, and can raise anything.
        raise NoGain(f"{name} computes its logits in a way of its own ({error!r})") from error
    if len(probe.calls) != 1 or answers is None or answers.shape != (PROBES, model_config.get_vocab_size()):
        raise NoGain(f"{name} computes its logits in a way of its own")
    return probe, answers


def _postponable(compute_logits: Original) -> Original:
    @functools.wraps(compute_logits)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return POSTPONED if ASKED.get() is Phase.POSTPONED else compute_logits(*args, **kwargs)

    return wrapper


def apply_head(
    original: Original,
    processor: Any,
    lm_head: Any,
    hidden_states: Tensor,
    embedding_bias: Tensor | None,
    **kwargs: Any,
) -> Tensor:
    """Full logits, local argmax, local top-k and LoRA all come through here, before any gather, cap or scale."""
    probe = _PROBING.get()
    if probe is not None:
        probe.calls.append((original, processor, lm_head, embedding_bias))
        columns = torch.arange(lm_head.num_embeddings_per_partition, device=hidden_states.device)
        return probe_values(columns + tokens_of(lm_head).start)
    drafter = getattr(processor, "logitsurgery_drafter", None)
    logits = drafter.short_logits(lm_head, hidden_states, embedding_bias) if drafter else None
    rescue = getattr(lm_head, "logitsurgery_rescue", None)
    if logits is None and rescue and rescue.head and embedding_bias is rescue.head.dense.bias and not kwargs:
        logits = rescue(hidden_states, _demand_on(processor, rescue))
    return original(processor, lm_head, hidden_states, embedding_bias, **kwargs) if logits is None else logits


def _demand_on(processor: Any, rescue: Any) -> Demand | None:
    asked, drafter = ASKED.get(), getattr(processor, "logitsurgery_drafter", None)
    if drafter is not None:
        return drafter.demand(_TOP_K.get())
    if not hasattr(processor, "logitsurgery_is_target"):
        return None
    if asked is not Phase.OUTSIDE:
        return asked if isinstance(asked, Demand) else None
    top_k = _TOP_K.get()
    if top_k is None:
        return rescue.head.contract
    return Demand((Need(top_k, 1.0, LOGPROB_TOLERANCE),)) if top_k <= LARGEST_TOP_K else None


def top_k_tokens(
    original: Original, processor: Any, lm_head: Any, hidden_states: Tensor, k: int, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    with setting(_TOP_K, k):
        rows, values = original(processor, lm_head, hidden_states, k, *args, **kwargs)
    return (lm_head.scatter.token_ids(rows) if hasattr(lm_head, "logitsurgery_marker") else rows), values
