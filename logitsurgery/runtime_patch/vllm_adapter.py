"""The vLLM plugin. Each hook steps aside unless the model is pruned, or something asks to rescue it.

This file decides what to do with a model as it loads. `engine/vllm_pruned.py` serves a pruned head,
`engine/vllm_rescue.py` and `engine/vllm_steps.py` a rescued one, and `engine/vllm_drafters.py` a drafter.
"""

import functools
import inspect
import logging
from collections.abc import Iterator
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engine import vllm_drafters, vllm_limits, vllm_pruned, vllm_rescue, vllm_steps
from logitsurgery.runtime_patch.engine.hooks import Hook, Original, install, missing, setting, wrap
from logitsurgery.runtime_patch.engine.loading import BUILDING, Build
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.marker import Marker, read_marker
from logitsurgery.runtime_patch.format.pck04 import find_marker
from logitsurgery.runtime_patch.heads.choose import decline, plan_head
from logitsurgery.runtime_patch.heads.dense import NoGain
from logitsurgery.runtime_patch.heads.settings import RescueSettings

TESTED = "0.32 to 0.35"
_OTHER_BACKEND = "Serve it with --model-impl transformers."
_LOADER = "vllm.model_executor.model_loader.base_loader:BaseModelLoader"
_HEAD = "vllm.model_executor.layers.vocab_parallel_embedding:ParallelLMHead"
_PROCESSOR = "vllm.model_executor.layers.logits_processor:LogitsProcessor"


def register() -> None:
    """The `vllm.general_plugins` entry point. vLLM may call it more than once in a process."""
    logging.getLogger("logitsurgery").parent = logging.getLogger("vllm")  # Our lines then follow vLLM's settings.
    head_and_states = ("lm_head", "hidden_states", "embedding_bias")
    hooks: list[Hook] = [
        (_LOADER, "load_model", _load_model, ("vllm_config", "model_config")),
        (_LOADER, "create_model", _create_model, ("vllm_config", "model_config")),
        (_HEAD, "__init__", _build_head, ("num_embeddings", "org_num_embeddings", "quant_config", "prefix")),
        (_HEAD, "tie_weights", _tie_weights, ()),
        (_PROCESSOR, "_apply_head", vllm_rescue.apply_head, head_and_states),
        (_PROCESSOR, "forward", vllm_pruned.widen_logits, (*head_and_states, "skip_gather")),
        (_PROCESSOR, "_get_logits", vllm_pruned.refuse_ungathered, ("hidden_states", "lm_head", "skip_gather")),
        (_PROCESSOR, "get_top_tokens", vllm_pruned.top_tokens, head_and_states),
        (_PROCESSOR, "get_top_k_tokens", vllm_rescue.top_k_tokens, ("lm_head", "hidden_states", "k")),
        ("vllm.sampling_params:SamplingParams", "verify", _verify_request, ("model_config",)),
    ]
    moved = missing(hooks)
    if moved:
        wrap("vllm.config:ModelConfig", "__post_init__", functools.partial(_refuse_version, moved))
        return
    install(hooks)
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    for loader in _subclasses(BaseModelLoader):
        if "load_model" in vars(loader):
            wrap(f"{loader.__module__}:{loader.__qualname__}", "load_model", _load_model)


def _subclasses(base: Any) -> Iterator[type]:
    for subclass in base.__subclasses__():
        if subclass.__module__.startswith("vllm."):
            yield subclass
            yield from _subclasses(subclass)


def _refuse_version(moved: list[str], original: Original, model_config: Any, *args: Any, **kwargs: Any) -> None:
    from vllm import __version__

    original(model_config, *args, **kwargs)
    marker = _marker(model_config)
    cause = f"vLLM {__version__} has changed {', '.join(moved)}. This logitsurgery is tested with vLLM {TESTED}"
    if marker and marker.replaces_head:
        raise SurgeryError(
            f"{model_config.model} has a pruned head, and {cause}. Install one of those, or upgrade logitsurgery."
        )
    if plan_head(model_config.model, model_config.hf_config, marker).rescue:
        decline(model_config.model, cause)


def _files(model_config: Any, cache_dir: str | None = None) -> ModelFiles:
    return ModelFiles(model_config.model, model_config.revision, cache_dir, getattr(model_config, "hf_token", None))


def _marker(model_config: Any) -> Marker | None:
    return find_marker(model_config.hf_config, _files(model_config))


def _load_model(original: Original, loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
    # `model_config` is the model being built. For a drafter, `vllm_config` is still the target's.
    files, outer = _files(model_config, loader.load_config.download_dir), BUILDING.get()
    if outer is not None and outer.files.model == files.model:  # One loader has handed over to another.
        return original(loader, vllm_config, model_config, *args, **kwargs)
    marker = find_marker(model_config.hf_config, files)
    settings = plan_head(model_config.model, model_config.hf_config, marker).rescue
    build = Build(marker if marker and marker.replaces_head else None, files, vllm_config.quant_config)
    if build.marker:
        vllm_limits.check_settings(build.marker, vllm_config, model_config)
    with setting(BUILDING, build):
        model = original(loader, vllm_config, model_config, *args, **kwargs)
    build.is_loading = False

    is_drafter = model_config.runner_type == "draft"
    if build.marker:
        # An MTP drafter is read from its target's checkpoint, and is handed the target's head afterwards.
        if model_config.runner_type == "pooling" or (
            is_drafter and model_config.model == vllm_config.model_config.model
        ):
            build.heads = [head for head in build.heads if id(head) in build.loaded]
        elif loader.load_config.load_format != "dummy":
            build.confirm_loaded(model, _OTHER_BACKEND)
        vllm_pruned.attach(build.marker, build, model, model_config)
    if is_drafter:
        vllm_limits.check_drafter(_marker(vllm_config.model_config), vllm_config, model)
        if vllm_drafters.attach(model, vllm_config, model_config).keep_ids:
            return model
    elif model_config.runner_type == "generate":
        vllm_drafters.warn_if_unused(vllm_config)
    if settings and _has_head_to_rescue(vllm_config, model_config):
        _rescue(model, vllm_config, model_config, settings)
    return model


def _has_head_to_rescue(vllm_config: Any, model_config: Any) -> bool:
    """Of the drafters only a separate model keeps the head that it loads. The others use the target's screen."""
    from vllm.distributed import get_pp_group

    if model_config.runner_type == "draft":
        return vllm_config.speculative_config.method == "draft_model"
    return model_config.runner_type == "generate" and get_pp_group().is_last_rank


def _rescue(model: Any, vllm_config: Any, model_config: Any, settings: RescueSettings) -> None:
    try:
        vllm_limits.check_rescue(vllm_config)
        vllm_steps.watch_steps(vllm_config)
        vllm_rescue.attach(model, model_config, settings)
    except NoGain as reason:
        decline(model_config.model, reason)


def _create_model(
    original: Original, loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Refuse before the weights are read, where vLLM's own error would not name the cause."""
    from vllm.distributed import get_pp_group

    model = original(loader, vllm_config, model_config, *args, **kwargs)
    build = BUILDING.get()
    if build and build.marker and model_config.runner_type == "generate":
        vllm_limits.check_model(build.marker, vllm_config.lora_config, model)
        if not build.heads and get_pp_group().is_last_rank:
            raise SurgeryError(f"vLLM's {type(model).__name__} builds no separate head to prune. {_OTHER_BACKEND}")
    return model


def _build_head(original: Original, head: Any, *args: Any, **kwargs: Any) -> None:
    from vllm.config import get_current_vllm_config_or_none

    call = inspect.signature(original).bind(head, *args, **kwargs)
    build = BUILDING.get()
    model_config = getattr(get_current_vllm_config_or_none(), "model_config", None)
    if build:
        build.claim(head, call)
    elif model_config:
        marker = read_marker(model_config.hf_config, model_config.model)
        if marker and marker.replaces_head:
            raise SurgeryError(
                f"The head of {model_config.model} is being built outside vLLM's standard loader, so it can't be "
                "given its token ids. Use the default --load-format, and load a second model with vLLM's get_model."
            )
    original(*call.args, **call.kwargs)


def _tie_weights(original: Original, head: Any, *args: Any, **kwargs: Any) -> Any:
    # Some classes tie whatever the config says, which would score the first K tokens of the embedding.
    return head if hasattr(head, "logitsurgery_is_stored") else original(head, *args, **kwargs)


def _verify_request(original: Original, params: Any, model_config: Any, *args: Any, **kwargs: Any) -> None:
    original(params, model_config, *args, **kwargs)
    if not params.allowed_token_ids:
        return
    if not hasattr(model_config, "_logitsurgery_marker"):
        model_config._logitsurgery_marker = _marker(model_config)
    if vllm_limits.dead_end(model_config._logitsurgery_marker, params.allowed_token_ids):
        from vllm.exceptions import VLLMValidationError

        raise VLLMValidationError(
            "Every id in allowed_token_ids was pruned from this model's head. "
            "Pin them with `logitsurgery build-keepset --keep`, or serve the source model with LOGITSURGERY_RESCUE=1.",
            parameter="allowed_token_ids",
        )
