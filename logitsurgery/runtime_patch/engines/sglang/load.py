"""Registers the plugin, and gives each model that SGLang loads the head that `choose_head` picks."""

import contextlib
import functools
from contextvars import ContextVar
from typing import Any

from logitsurgery.runtime_patch.engines.common.contract import refusal
from logitsurgery.runtime_patch.engines.common.drafters import warn_of_unused_keepset
from logitsurgery.runtime_patch.engines.common.hooks import Original, install, setting
from logitsurgery.runtime_patch.engines.common.metrics import report_short_head
from logitsurgery.runtime_patch.engines.common.rescue import register_without_hooks, require, stepping_aside
from logitsurgery.runtime_patch.engines.common.state import HeadState, state_of
from logitsurgery.runtime_patch.engines.common.stored_head import BUILDING, Build
from logitsurgery.runtime_patch.engines.sglang import contract, drafters, limits, postponing, pruned, rescue, runner
from logitsurgery.runtime_patch.engines.sglang.contract import SGLANG
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.heads.choose import HeadChoice, choose_head
from logitsurgery.runtime_patch.heads.dense import NoGain
from logitsurgery.runtime_patch.heads.draft import draft_keepset_path

# A scheduler loads its target first, and a drafter is not told which model it drafts for.
_TARGET: ContextVar[tuple[HeadState, Any] | None] = ContextVar("logitsurgery_target", default=None)


@functools.cache
def register() -> None:
    if breach := SGLANG.breach(contract.LOADING):
        register_without_hooks(contract.CHECK_CONFIG, _choose, breach)
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # These two hooks must lie beneath all other plugins', which would otherwise see row numbers or hidden states.
    # The registry orders hooks as the plugins load, and applies them after this function has returned.
    install({contract.GET_LOGITS: _get_logits, contract.COMPUTE_LM_HEAD: rescue.compute_lm_head})
    hooks: dict[Any, Original] = {
        contract.LOAD_MODEL: _load_model,
        contract.LOAD_DUMMY_MODEL: _load_model,
        contract.INITIALIZE_MODEL: _initialize_model,
        contract.LOAD_RUNNERS_MODEL: _load_runners_model,
        contract.BUILD_HEAD: _build_head,
        contract.UPDATE_OBSTACLE: pruned.update_obstacle,
    }
    for function, hook in hooks.items():
        HookRegistry.register(f"{function.owner.replace(':', '.')}.{function.name}", hook, HookType.AROUND)


def _choose(model_config: Any, download_dir: str | None = None) -> HeadChoice:
    return choose_head(model_config.hf_config, ModelFiles(model_config.model_path, model_config.revision, download_dir))


def _load_model(original: Original, loader: Any, *, model_config: Any, **kwargs: Any) -> Any:
    build = Build(HeadState(_choose(model_config, loader.load_config.download_dir)))
    with setting(BUILDING, build):
        model = original(loader, model_config=model_config, **kwargs)
    if build.state.choice.stored:
        if loader.load_config.load_format != "dummy":
            build.confirm_filled(model, limits.OTHER_ENGINE)
        build.finish(model)
        build.state.bind(*limits.processors_of(model, build.state.choice.stored.full_vocab))
    return model


def _initialize_model(
    original: Original, model_config: Any, load_config: Any, quant_config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Refuse bad settings before any weight is read. Every SGLang loader builds its model through this hook."""
    build = BUILDING.get()
    state = build.state if build else HeadState(_choose(model_config, load_config.download_dir))
    stored = state.choice.stored
    if stored is None:
        return original(model_config, load_config, quant_config, *args, **kwargs)
    if breach := SGLANG.breach(contract.PRUNED + (contract.NVFP4 if stored.quantization == "nvfp4" else ())):
        raise refusal(state.choice.name, breach)
    limits.check_settings(state, model_config, load_config, standard_loader=build is not None)
    assert build is not None
    build.quant_config = quant_config
    model = original(model_config, load_config, quant_config, *args, **kwargs)
    limits.check_model(build, model_config, model)
    return model


def _build_head(original: Original, head: Any, *args: Any, **kwargs: Any) -> None:
    build = BUILDING.get()
    if build is None:
        return original(head, *args, **kwargs)
    build.build_head(original, head, *args, **kwargs)
    return pruned.restore_quant_config(head)


def _get_logits(original: Original, processor: Any, *args: Any, **kwargs: Any) -> Any:
    state = state_of(processor)
    if state and state.choice.pruned:
        return pruned.get_logits(original, processor, *args, **kwargs)
    if state and isinstance(state.planner, postponing.Planner):
        return postponing.get_logits(state.planner, original, processor, *args, **kwargs)
    return original(processor, *args, **kwargs)


def _load_runners_model(original: Original, model_runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Attach rescue, after whichever loader ran and before any CUDA graph is captured."""
    result = original(model_runner, *args, **kwargs)
    state = attach(model_runner.model, model_runner.model_config, model_runner.is_draft_worker)
    if state.choice.rescue and model_runner.model_config.is_generation and not model_runner.is_draft_worker:
        with contextlib.suppress(NoGain):  # Every rank fails for the same reason, which is already logged.
            require(SGLANG, contract.RESCUE)
            runner.attach(state, model_runner)
    return result


def attach(model: Any, model_config: Any, is_drafter: bool = False) -> HeadState:
    """Rescue a loaded model, or prune a drafter's head, if a marker or a setting asks for either."""
    state = state_of(model) or HeadState(_choose(model_config))
    state.choice.explain()
    if marker := state.choice.pruned:
        report_short_head(marker, is_drafter)
        pruned.attach(state)
    if is_drafter:
        drafters.attach(state, model, model_config, *(_TARGET.get() or (state, model_config)))
    else:
        _TARGET.set((state, model_config))
        if draft_keepset_path(model_config.hf_config) and not drafters.has_draft_head():
            warn_of_unused_keepset()
    if state.choice.rescue and model_config.is_generation and (not is_drafter or drafters.needs_own_screen(state)):
        with stepping_aside(state.choice.name):
            rescue.attach(state, model, model_config, is_drafter)
    return state
