"""Reads the head layer of vLLM or SGLang. SGLang's layers descend from vLLM's, and have the same attributes."""

from typing import Any

_PLAIN_METHODS = {"UnquantizedEmbeddingMethod", "UnquantizedLinearMethod"}


def is_unquantized(head: Any) -> bool:
    """Whether the head holds plain weights. So do vLLM's low-latency subclasses, which only use another kernel."""
    method = getattr(head, "quant_method", None)
    return method is None or any(base.__name__ in _PLAIN_METHODS for base in type(method).__mro__)


def tokens_of(head: Any, vocab: int | None = None) -> range:
    """The tokens whose rows this rank holds. A plain `nn.Embedding`, as in SGLang's Gemma, is whole on every rank."""
    shard = getattr(head, "shard_indices", None)
    start, stop = (shard.org_vocab_start_index, shard.org_vocab_end_index) if shard else (0, len(head.weight))
    return range(start, stop if vocab is None else min(stop, vocab))
