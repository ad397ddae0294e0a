"""Finds the output head among a checkpoint's tensors, from their names and shapes and from transformers' classes."""

import copy
import logging
from dataclasses import dataclass
from typing import Any

import torch

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.tensors import DENSE, Stored

# The usual names, for models that transformers has no class for, or whose stored names it translates.
HEAD_NAMES = ("lm_head", "embed_out", "output_layer", "output", "head")
EMBEDDING_NAMES = ("embed_tokens", "wte", "embed_in", "word_embeddings", "tok_embeddings", "embeddings", "shared")
_WEIGHT_NAMES = ("weight", "weight_packed", "qweight")


@dataclass(frozen=True)
class Layout:
    head: str  # The head's tensors have this prefix, or will get it if the model is tied.
    tensors: dict[str, Stored]  # The key is the suffix. A tied model's `weight` is its embedding.
    embedding: str | None  # The embedding's stored name, if the head's rows are read from it.
    hidden_size: int

    @property
    def tied(self) -> bool:
        return self.embedding is not None

    def owns(self, name: str) -> bool:
        return name.startswith(f"{self.head}.")


def skeleton(checkpoint: Checkpoint) -> Any:
    """The model without weights, or None if transformers can't build it."""
    from logitsurgery.runtime_patch.engines.transformers.load import model_class

    if checkpoint.hf_config is None:
        return None
    try:
        with torch.device("meta"):
            build = model_class(checkpoint.hf_config, str(checkpoint.folder), checkpoint.trust_remote_code)
            return build(copy.deepcopy(checkpoint.hf_config))
    except Exception as error:  # An optional package may be missing. The layout then comes from the files alone.
        logging.getLogger(__name__).debug("no skeleton for %s: %r", checkpoint.name, error)
        return None


@dataclass(frozen=True)
class _Modules:
    """The head's and the embedding's modules, from transformers' class for the model, or else from the config."""

    head: str | None
    embedding: str | None
    tied: bool
    hidden_size: int


def _modules(checkpoint: Checkpoint) -> _Modules:
    # transformers and vLLM read the flags of different levels. If no head is stored, either flag is enough.
    flagged = bool(checkpoint.config.get("tie_word_embeddings") or checkpoint.setting("tie_word_embeddings"))
    model = skeleton(checkpoint)
    if model is None:
        hidden_size = checkpoint.setting("hidden_size", "n_embd", "d_model")
        if type(hidden_size) is not int:
            raise SurgeryError(f"{checkpoint.name}/config.json gives no hidden_size.")
        return _Modules(None, None, flagged, hidden_size)
    check_linear_head(checkpoint, model)
    head = model.get_output_embeddings()
    names, embedding = {module: name for name, module in model.named_modules()}, model.get_input_embeddings()
    tied = flagged or head.weight is getattr(embedding, "weight", None)
    return _Modules(names[head], names[embedding], tied, head.in_features)


def refuse_encoder_decoder(checkpoint: Checkpoint) -> None:
    if checkpoint.is_encoder_decoder:
        raise SurgeryError(
            f"{checkpoint.name} is an encoder-decoder model, not a decoder. It can only be rescued, with "
            "logitsurgery.rescue or load_model. inspect, bench and verify --rescue take it too."
        )


def check_linear_head(checkpoint: Checkpoint, model: Any) -> None:
    if not isinstance(model.get_output_embeddings(), torch.nn.Linear):
        raise SurgeryError(_no_linear_head(checkpoint, model))


def _no_linear_head(checkpoint: Checkpoint, model: Any) -> str:
    for name, module in model.named_modules():
        is_language_model = name and hasattr(module, "get_output_embeddings") and not model.config.is_encoder_decoder
        if is_language_model and isinstance(module.get_output_embeddings(), torch.nn.Linear):
            return (
                f"The language model of {checkpoint.name} is its part `{name}`, and its class in transformers "
                "does not expose that part's head, so a changed checkpoint could be neither loaded nor verified. "
                f"Save `{name}` as a model of its own, or serve this one with LOGITSURGERY_RESCUE=1."
            )
    return f"{checkpoint.name} is a {type(model).__name__}, not a decoder with one linear head."


def find_layout(checkpoint: Checkpoint, tensors: dict[str, Stored] | None = None) -> Layout:
    tensors = checkpoint.tensors if tensors is None else tensors
    modules, marker = _modules(checkpoint), checkpoint.marker
    head_prefix = (
        marker.head if marker and marker.replaces_head else _find(checkpoint, tensors, modules.head, HEAD_NAMES)
    )
    stored = _under(tensors, head_prefix) if head_prefix else {}
    embedding_prefix = _find(checkpoint, tensors, modules.embedding, EMBEDDING_NAMES) if modules.tied else None
    embedding = f"{embedding_prefix}.weight"
    rows = tensors.get(embedding)
    if head_prefix and stored.keys() & _WEIGHT_NAMES:
        # Engines use a stored head even if the config says tied. The head is a mere copy only if the bytes agree.
        is_copy = checkpoint.has_weights and rows and "weight" in stored and same_bytes(rows, stored["weight"])
        return Layout(head_prefix, stored, embedding if is_copy else None, modules.hidden_size)
    if not modules.tied:
        raise SurgeryError(
            f"{checkpoint.name} stores no output head ({head_prefix or modules.head or 'lm_head'}.weight), and its "
            "config does not tie one to the embedding. Use a checkpoint that was saved with its head."
        )
    if not embedding_prefix or rows is None or rows.dtype not in DENSE or len(_under(tensors, embedding_prefix)) > 1:
        raise SurgeryError(f"The head of {checkpoint.name} is tied to an embedding that is missing or quantized.")
    head_prefix = _name_for_new_head(modules.head or "lm_head", embedding_prefix)
    return Layout(head_prefix, {**_under(tensors, head_prefix), "weight": rows}, embedding, modules.hidden_size)


def same_bytes(first: Stored, second: Stored) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return all(a == b for a, b in zip(first.chunks(), second.chunks(), strict=True))


def _under(tensors: dict[str, Stored], prefix: str) -> dict[str, Stored]:
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


def _find(checkpoint: Checkpoint, tensors: dict[str, Stored], module: str | None, usual: tuple[str, ...]) -> str | None:
    """The prefix of a module's stored tensors. Checkpoints nest a module differently, but keep its last name."""
    prefixes = {name.rpartition(".")[0] for name in tensors if name.rpartition(".")[2] in _WEIGHT_NAMES}
    if module in prefixes:
        return module
    for leaf in (*([module.rpartition(".")[2]] if module else []), *usual):
        found = sorted(prefix for prefix in prefixes if prefix.rpartition(".")[2] == leaf)
        # Names in a numbered layer, or under `mtp`, belong to attention blocks and to drafters.
        found = [prefix for prefix in found if not any(part.isdigit() or part == "mtp" for part in prefix.split("."))]
        if len(found) > 1 or leaf in ("output", "head", "embeddings"):
            found = [prefix for prefix in found if _rows(tensors, prefix) == checkpoint.vocab_size]
        if len(found) > 1:
            raise SurgeryError(
                f"{checkpoint.name} stores both {found[0]} and {found[1]}; can't tell which one decodes."
            )
        if found:
            return found[0]
    return None


def _rows(tensors: dict[str, Stored], prefix: str) -> int:
    names = (f"{prefix}.{suffix}" for suffix in _WEIGHT_NAMES)
    return next(tensors[name].shape[0] for name in names if name in tensors)


def _name_for_new_head(module: str, embedding: str) -> str:
    """The name under which to store an untied head. A language model stored as `X.model.*` gets `X.lm_head`."""
    outer, nested, _ = embedding.partition(".model.")
    return f"{outer}.{module.rpartition('.')[2]}" if nested and outer != "model" else module
