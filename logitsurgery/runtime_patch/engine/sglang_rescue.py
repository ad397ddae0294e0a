"""Rescue in SGLang. The engine's head stays in place, and `LogitsProcessor._compute_lm_head` tries the screen first."""

import functools
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from logitsurgery.runtime_patch.engine import updates
from logitsurgery.runtime_patch.engine.hooks import Original
from logitsurgery.runtime_patch.heads.choose import Rescue
from logitsurgery.runtime_patch.heads.demand import Demand
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.runtime_patch.heads.transform import Transform

# What the logits that are being computed will be used for. Without a demand they come from the dense product.
ASKED: ContextVar[Demand | None] = ContextVar("logitsurgery_asked", default=None)


def find_head(model: Any, vocab: int) -> tuple[Any, Any]:
    """The model's logits processor, and the module whose rows it multiplies by. A tied model has only an embedding."""
    from sglang.srt.layers.logits_processor import LogitsProcessor
    from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead

    name = f"SGLang's {type(model).__name__}"
    processors = [
        module for module in model.modules() if isinstance(module, LogitsProcessor) and module.vocab_size == vocab
    ]
    if not processors or any(type(processor) is not LogitsProcessor for processor in processors):
        raise NoGain(f"{name} computes its logits in a way of its own")
    modules = dict(model.named_modules(remove_duplicate=False))
    for leaf in ("lm_head", "output", "embed_out", "output_layer", "head", "embed_tokens", "wte"):
        for path, module in modules.items():
            rows = getattr(module, "org_vocab_size", None) or getattr(module, "num_embeddings", 0)
            if (
                path.rpartition(".")[2] == leaf
                and rows >= vocab
                and (leaf in ("lm_head", "embed_tokens", "wte") or isinstance(module, ParallelLMHead))
            ):
                return processors, module
    raise NoGain(f"{name} has no head of the usual kind")


def tokens_of(head: Any, vocab: int) -> range:
    """The tokens whose rows this rank holds. Gemma keeps its whole embedding on every rank."""
    shard = getattr(head, "shard_indices", None)
    start, stop = (shard.org_vocab_start_index, shard.org_vocab_end_index) if shard else (0, len(head.weight))
    return range(start, min(stop, vocab))


def is_plain(head: Any) -> bool:
    method = getattr(head, "quant_method", None)
    return method is None or type(method).__name__ in ("UnquantizedEmbeddingMethod", "UnquantizedLinearMethod")


def attach(model: Any, model_config: Any, settings: RescueSettings) -> None:
    """Raises NoGain for a class whose logits can't be followed."""
    processors, head = find_head(model, model_config.vocab_size)
    processor = processors[0]
    if any(
        (one.logit_scale, one.final_logit_softcapping) != (processor.logit_scale, processor.final_logit_softcapping)
        for one in processors
    ):
        raise NoGain("it has several logits processors that differ")
    valid = processor.valid_vocab_size or processor.vocab_size
    scale = 1.0 if processor.logit_scale is None else float(processor.logit_scale)
    transform = Transform(scale, processor.final_logit_softcapping or None, tuple(range(valid, processor.vocab_size)))

    def look() -> DenseHead:
        if not is_plain(head):
            raise NoGain("its head is quantized or packed")
        # A drafter is handed this very tensor, so the screen goes along with it.
        head.weight.logitsurgery_rescue = holder
        product = functools.partial(_dense_product, processor, head)
        return DenseHead(head.weight, None, product, transform, tokens_of(head, processor.vocab_size))

    holder: list[Rescue] = []
    rescue = Rescue(model_config.model_path, look, settings)
    if rescue.head is not None:
        holder.append(rescue)
        model.logitsurgery_rescue = rescue
        updates.follow(rescue, model)


def _dense_product(processor: Any, head: Any, states: Tensor) -> Tensor:
    return type(processor)._compute_lm_head.__wrapped__(processor, states, head)


def was_rescued_at_load(lm_head: Any) -> bool:
    """Whether this head's weight was rescued at load. A head under LoRA never is, since that may lift any token."""
    holder = getattr(getattr(lm_head, "weight", None), "logitsurgery_rescue", None)
    return bool(holder) and not hasattr(lm_head, "apply_lora")


def rescue_on(lm_head: Any) -> Rescue | None:
    """The screen of this head's weight, if it still has one."""
    if not was_rescued_at_load(lm_head):
        return None
    rescue = lm_head.weight.logitsurgery_rescue[0]
    return None if rescue.head is None else rescue


def compute_lm_head(
    original: Original,
    processor: Any,
    hidden_states: Tensor,
    lm_head: Any,
    embedding_bias: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    drafter = getattr(processor, "logitsurgery_drafter", None)
    logits = drafter.short_logits(lm_head, hidden_states, embedding_bias) if drafter else None
    rescue = rescue_on(lm_head)
    if logits is None and rescue is not None and embedding_bias is None:
        logits = rescue(hidden_states, drafter.demand() if drafter else ASKED.get())
    return original(processor, hidden_states, lm_head, embedding_bias, **kwargs) if logits is None else logits
