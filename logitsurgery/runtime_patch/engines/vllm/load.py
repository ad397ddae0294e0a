"""Registers the plugin, and gives each model that vLLM loads the head that `choose_head` picks."""

import contextlib
import logging
import os
import weakref
from collections.abc import Iterator
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.common.contract import refusal
from logitsurgery.runtime_patch.engines.common.hooks import Original, install, setting, wrap
from logitsurgery.runtime_patch.engines.common.metrics import report_short_head, share_with_workers
from logitsurgery.runtime_patch.engines.common.rescue import register_without_hooks, stepping_aside
from logitsurgery.runtime_patch.engines.common.state import HeadState, state_of
from logitsurgery.runtime_patch.engines.common.stored_head import BUILDING, Build
from logitsurgery.runtime_patch.engines.vllm import contract, drafters, limits, pruned, rescue
from logitsurgery.runtime_patch.engines.vllm.contract import VLLM
from logitsurgery.runtime_patch.format import pck04
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.heads.choose import HeadChoice, choose_head
from logitsurgery.runtime_patch.heads.draft import draft_keepset_path

_OTHER_BACKEND = "Serve it with --model-impl transformers."
_RAY_VARIABLES = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
_FRONT_END_CHOICES: dict[int, HeadChoice] = {}  # By the id of a live ModelConfig, which can't be hashed.


def register() -> None:
    logging.getLogger("logitsurgery").parent = logging.getLogger("vllm")  # Our lines then follow vLLM's settings.
    _pass_variables_to_ray()
    if breach := VLLM.breach(contract.LOADING):
        register_without_hooks(contract.CHECK_CONFIG, _choose, breach)
        return
    # These hooks look for a marker or a switch. The others are installed only once either has been seen.
    install(
        {
            contract.CREATE_ENGINE_CONFIG: _create_engine_config,
            contract.LOAD_MODEL: _load_model,
            contract.BUILD_HEAD: _build_head,
        }
    )
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    for loader in _subclasses(BaseModelLoader):
        if "load_model" in vars(loader):
            wrap(loader, "load_model", _load_model)


def _create_engine_config(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Look for a marker or a switch in vLLM's front end, before any worker starts."""
    config = original(*args, **kwargs)
    model_config = config.model_config
    with contextlib.suppress(Exception):  # A bad setting or checkpoint is reported when the model loads.
        choice = _choose(model_config, config.load_config.download_dir)
        if choice.stored:
            install({contract.VERIFY_REQUEST: _verify_request})
        if choice.stored or choice.rescue or draft_keepset_path(model_config.hf_config):
            share_with_workers()
            _pass_variables_to_ray()
    return config


def _install_for(choice: HeadChoice, vllm_config: Any) -> None:
    """Install the hooks that this model's head needs. An ordinary model needs none."""
    if choice.stored or choice.rescue or draft_keepset_path(vllm_config.model_config.hf_config):
        install({contract.APPLY_HEAD: rescue.apply_head, contract.GET_TOP_K_TOKENS: _top_k_tokens})
    if choice.stored:
        install(
            {
                contract.CREATE_MODEL: _create_model,
                contract.TIE_WEIGHTS: _tie_weights,
                contract.FORWARD: pruned.widen_logits,
                contract.GET_LOGITS: pruned.refuse_ungathered,
                contract.GET_TOP_TOKENS: pruned.top_tokens,
            }
        )


def _pass_variables_to_ray() -> None:
    """List our environment variables for Ray. vLLM hands its actors only the variables that it knows or is told of."""
    ours = [name for name in os.environ if name.startswith("LOGITSURGERY_") or name == pck04.VARIABLE]
    ours = [name for name in ours if name != "LOGITSURGERY_API_KEY"]  # No worker reads this secret.
    if ours:
        listed = filter(None, os.environ.get(_RAY_VARIABLES, "").split(","))
        os.environ[_RAY_VARIABLES] = ",".join(dict.fromkeys([*listed, *sorted(ours)]))


def _subclasses(base: Any) -> Iterator[type]:
    for subclass in base.__subclasses__():
        if subclass.__module__.startswith("vllm."):
            yield subclass
            yield from _subclasses(subclass)


def _choose(model_config: Any, cache_dir: str | None = None) -> HeadChoice:
    files = ModelFiles(model_config.model, model_config.revision, cache_dir, model_config.hf_token)
    return choose_head(model_config.hf_config, files)


def _load_model(original: Original, loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
    """`model_config` is that of the model being built. For a drafter, `vllm_config` is still the target's."""
    outer = BUILDING.get()
    if outer is not None and outer.state.choice.name == model_config.model:  # One loader has handed over to another.
        return original(loader, vllm_config, model_config, *args, **kwargs)
    state = HeadState(_choose(model_config, loader.load_config.download_dir))
    state.choice.explain()
    _install_for(state.choice, vllm_config)
    if state.choice.stored:
        if breach := VLLM.breach(contract.PRUNED):
            raise refusal(model_config.model, breach)
        limits.check_settings(state, vllm_config, model_config)
    build = Build(state, vllm_config.quant_config)
    with setting(BUILDING, build):
        model = original(loader, vllm_config, model_config, *args, **kwargs)

    is_drafter = model_config.runner_type == "draft"
    if state.choice.stored:
        # An MTP drafter is read from its target's checkpoint, and is handed the target's head afterwards.
        is_mtp = is_drafter and model_config.model == vllm_config.model_config.model
        if is_mtp or model_config.runner_type == "pooling":
            build.heads = [head for head in build.heads if id(head) in build.filled]
        elif loader.load_config.load_format != "dummy":
            build.confirm_filled(model, _OTHER_BACKEND)
        build.finish(model)
        pruned.attach(state, model, model_config)
    if marker := state.choice.pruned:
        report_short_head(marker, is_drafter)
    if is_drafter:
        target = _choose(vllm_config.model_config)
        limits.check_drafter(target, vllm_config, model)
        drafters.attach(state, target, model, vllm_config, model_config)
    elif model_config.runner_type == "generate":
        drafters.warn_if_unused(vllm_config)
    if state.choice.rescue and _has_head_to_rescue(state, vllm_config, model_config):
        with stepping_aside(model_config.model):
            rescue.attach(state, model, vllm_config, model_config)
    return model


def _has_head_to_rescue(state: HeadState, vllm_config: Any, model_config: Any) -> bool:
    """Whether the model needs its own screen. Of drafters only a separate model does: the others use the target's."""
    from vllm.distributed import get_pp_group

    if model_config.runner_type == "draft":
        is_separate = vllm_config.speculative_config.method == "draft_model"
        return is_separate and state.drafter is not None and state.drafter.could_use_screen
    return model_config.runner_type == "generate" and get_pp_group().is_last_rank


def _create_model(
    original: Original, loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Check a pruned model before its weights are read, since vLLM's own error would not name the cause."""
    from vllm.distributed import get_pp_group

    model = original(loader, vllm_config, model_config, *args, **kwargs)
    build = BUILDING.get()
    if build and build.state.choice.stored and model_config.runner_type == "generate":
        if build.state.choice.pruned:
            limits.check_model(build.state.choice.pruned, vllm_config.lora_config, model)
        if not build.heads and get_pp_group().is_last_rank:
            raise SurgeryError(f"vLLM's {type(model).__name__} builds no separate head to prune. {_OTHER_BACKEND}")
    return model


def _build_head(original: Original, head: Any, *args: Any, **kwargs: Any) -> None:
    from vllm.config import get_current_vllm_config_or_none

    if build := BUILDING.get():
        return build.build_head(original, head, *args, **kwargs)
    model_config = getattr(get_current_vllm_config_or_none(), "model_config", None)
    if model_config and _choose(model_config).stored:
        raise SurgeryError(
            f"The head of {model_config.model} is being built outside vLLM's standard loader, so it can't be "
            "given its token ids. Use the default --load-format, and load a second model with vLLM's get_model."
        )
    return original(head, *args, **kwargs)


def _tie_weights(original: Original, head: Any, *args: Any, **kwargs: Any) -> Any:
    """Skip tying for a stored head. Some classes tie whatever the config says, and would use the first K embeddings."""
    state = state_of(head)
    return head if state and state.choice.stored else original(head, *args, **kwargs)


def _top_k_tokens(
    original: Original, processor: Any, lm_head: Any, hidden_states: Any, k: int, *args: Any, **kwargs: Any
) -> Any:
    state = state_of(processor)
    drafter, reads_chances = state.drafter if state else None, bool(kwargs.get("return_log_probs"))
    with drafter.taking_top(k, reads_chances) if drafter else contextlib.nullcontext():
        rows, values = original(processor, lm_head, hidden_states, k, *args, **kwargs)
    return pruned.token_ids(lm_head, rows), values


def _verify_request(original: Original, params: Any, model_config: Any, *args: Any, **kwargs: Any) -> None:
    """Check a request's `allowed_token_ids`. Runs in the front end, which has no model and so no `HeadState`."""
    original(params, model_config, *args, **kwargs)
    if not params.allowed_token_ids:
        return
    key = id(model_config)
    if key not in _FRONT_END_CHOICES:
        _FRONT_END_CHOICES[key] = _choose(model_config)
        weakref.finalize(model_config, _FRONT_END_CHOICES.pop, key)
    limits.check_allowed_tokens(_FRONT_END_CHOICES[key].pruned, params.allowed_token_ids)
