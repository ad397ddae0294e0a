"""`load_model`: loads any checkpoint in transformers, with a pruned or a rescued head whose output is V wide."""

import copy
import os
from typing import Any

import transformers
from torch import nn

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.common.contract import refusal
from logitsurgery.runtime_patch.engines.transformers import contract
from logitsurgery.runtime_patch.engines.transformers.handle import rescue_with
from logitsurgery.runtime_patch.engines.transformers.pruned import attach_short_head, with_short_head
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.marker import NO_STOCK_LOAD
from logitsurgery.runtime_patch.heads.choose import choose_head

_HUB_OPTIONS = ("revision", "cache_dir", "token", "subfolder")
_TASKS = ("SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM")


def load_model(path: str | os.PathLike[str], *, rescue: bool | None = None, **kwargs: Any) -> Any:
    """Load a checkpoint, changed or not, as a transformers model whose `lm_head` and `logits` are V wide.

    `path` is a folder or a Hub id. `rescue` turns the rescued head on or off, whatever the checkpoint says,
    unless LOGITSURGERY_RESCUE is 0. `kwargs` (`dtype`, `device_map`, ...) go to `from_pretrained`.
    """
    if not isinstance(path, str | os.PathLike):
        raise SurgeryError("load_model takes a folder or a Hub id. For a loaded model, use logitsurgery.rescue(model).")
    hub: dict[str, Any] = {key: kwargs[key] for key in _HUB_OPTIONS if kwargs.get(key) is not None}
    files = ModelFiles(os.fspath(path), **hub)
    kwargs["trust_remote_code"] = bool(kwargs.get("trust_remote_code"))
    access = hub | {key: kwargs[key] for key in ("trust_remote_code", "local_files_only") if key in kwargs}
    config = transformers.AutoConfig.from_pretrained(files.model, **access)
    choice = choose_head(config, files, rescue)
    choice.explain()
    settings, short = choice.rescue, choice.stored
    if short and (breach := contract.TRANSFORMERS.breach(contract.PRUNED)):
        raise refusal(files.model, breach)
    if short and (kwargs.get("ignore_mismatched_sizes") or kwargs.get("tie_word_embeddings")):
        raise SurgeryError("ignore_mismatched_sizes and tie_word_embeddings would replace the pruned head. Omit them.")

    _lift_stock_guard(config, kwargs)
    wants_info = kwargs.pop("output_loading_info", False)
    base = model_class(config, files.model, **access)
    build = with_short_head(base, short, files) if short else base
    model, info = build.from_pretrained(files.model, output_loading_info=True, **kwargs)
    _decompress(model)
    if short:
        attach_short_head(model, choice, info["missing_keys"])
    if settings:
        rescue_with(model, files.model, settings)
    return (model, info) if wants_info else model


def _lift_stock_guard(config: Any, kwargs: dict[str, Any]) -> None:
    """Take out the setting that stops plain transformers from loading a quantized, pruned checkpoint."""
    given = kwargs.get("config")
    if isinstance(given, transformers.PreTrainedConfig):
        if getattr(given, "transformers_weights", None) == NO_STOCK_LOAD:
            kwargs["config"] = copy.deepcopy(given)
            del kwargs["config"].transformers_weights
    elif getattr(config, "transformers_weights", None) == NO_STOCK_LOAD:
        kwargs["transformers_weights"] = None


def _decompress(model: Any) -> None:
    """Decompress quantized weights now. compressed-tensors waits for a forward pass, but `lm_head` may run first."""
    if not hasattr(model, "ct_decompress_hook"):
        return
    model.hf_quantizer.compressor.decompress_model(model)
    dtype = model.get_input_embeddings().weight.dtype
    for module in model.modules():
        if isinstance(module, nn.Linear) and hasattr(module, "quantization_scheme") and module.weight.dtype != dtype:
            weight = module.weight.to(dtype)  # NVFP4 always decompresses to bf16.
            del module.weight  # Otherwise the library would copy into the old tensor.
            module.weight = nn.Parameter(weight, requires_grad=False)


def model_class(config: Any, path: str, trust_remote_code: bool = False, **hub: Any) -> Any:
    """The generating class that the checkpoint was saved from."""
    remote = (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM")
    if remote and trust_remote_code:
        return transformers.dynamic_module_utils.get_class_from_dynamic_module(remote, path, **hub)
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if named is not None and named.can_generate():
            return named
    for task in _TASKS if config.is_encoder_decoder else _TASKS[-2:]:
        mapping = getattr(transformers, f"MODEL_FOR_{task}_MAPPING")
        if type(config) in mapping:
            return mapping[type(config)]
    raise SurgeryError(f"transformers has no language model for {path} (model_type {config.model_type!r}).")
