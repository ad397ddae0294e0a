"""The SGLang plugin. Each hook steps aside unless the model is pruned, or something asks to rescue it.

This file decides what to do with a model as it loads, and serves a pruned head. `engine/sglang_rescue.py` and
`engine/sglang_steps.py` serve a rescued one, and `engine/sglang_drafters.py` a drafter.
"""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engine import sglang_drafters, sglang_limits, sglang_rescue, sglang_steps
from logitsurgery.runtime_patch.engine.hooks import Hook, Original, has, install, missing, setting, wrap
from logitsurgery.runtime_patch.engine.loading import BUILDING, Build
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.format.pck04 import find_marker
from logitsurgery.runtime_patch.heads.choose import LOG, decline, plan_head
from logitsurgery.runtime_patch.heads.dense import NoGain
from logitsurgery.runtime_patch.heads.draft import VARIABLE as DRAFT_VARIABLE
from logitsurgery.runtime_patch.heads.draft import draft_keepset_path
from logitsurgery.runtime_patch.heads.pruned import Scatter, announce
from logitsurgery.runtime_patch.heads.settings import find_settings

TESTED = "1.0.1"
_LOADERS = "sglang.srt.model_loader.loader"
_HEAD = "sglang.srt.layers.vocab_parallel_embedding:ParallelLMHead"
_PROCESSOR = "sglang.srt.layers.logits_processor:LogitsProcessor"
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_UPDATE_GUARD = (
    "sglang.srt.model_executor.model_runner_components.weight_updater",
    "_unsupported_derived_weight_cache_error",
)
# A scheduler loads its target first, and a drafter is not told which model it drafts for.
_TARGET: ContextVar[Any] = ContextVar("logitsurgery_target", default=None)


def register() -> None:
    """The `sglang.srt.plugins` entry point. SGLang only logs what a plugin raises, so every refusal lies in a hook."""
    logits_parameters = ("hidden_states", "lm_head", "logits_metadata", "embedding_bias", "use_logits_buffer")
    hooks: list[Hook] = [
        (f"{_LOADERS}:DefaultModelLoader", "load_model", _load_model, ("model_config",)),
        (f"{_LOADERS}:DummyModelLoader", "load_model", _load_model, ("model_config",)),
        (_LOADERS, "_initialize_model", _initialize_model, ("model_config", "load_config", "quant_config")),
        (_RUNNER, "load_model", _load_runners_model, ()),
        (_HEAD, "__init__", _build_head, ("num_embeddings", "org_num_embeddings", "quant_config", "prefix")),
        (_PROCESSOR, "_get_logits", _get_logits, logits_parameters),
        (_PROCESSOR, "_compute_lm_head", sglang_rescue.compute_lm_head, ("hidden_states", "lm_head", "embedding_bias")),
    ]
    moved = missing(hooks) + ([] if has(*_UPDATE_GUARD, ()) else [".".join(_UPDATE_GUARD)])
    if moved:
        wrap("sglang.srt.configs.model_config:ModelConfig", "__init__", functools.partial(_refuse_version, moved))
    else:
        install(hooks)


def _version_cause(moved: str) -> str:
    from sglang import __version__

    return (
        f"SGLang {__version__} has changed what logitsurgery relies on ({moved}). "
        f"This logitsurgery is tested with SGLang {TESTED}"
    )


def _version_error(model: str, moved: str) -> SurgeryError:
    return SurgeryError(
        f"{model} has a pruned head, and {_version_cause(moved)}. Install that, or upgrade logitsurgery."
    )


def _marker(model_config: Any, download_dir: str | None = None) -> Marker | None:
    return find_marker(model_config.hf_config, ModelFiles(model_config.model_path, model_config.revision, download_dir))


def _short_marker(model_config: Any, download_dir: str | None) -> Marker | None:
    """The marker of a checkpoint that stores K rows in place of its head."""
    marker = _marker(model_config, download_dir)
    return marker if marker and marker.replaces_head else None


def _refuse_version(moved: list[str], original: Original, model_config: Any, *args: Any, **kwargs: Any) -> None:
    original(model_config, *args, **kwargs)
    name, marker = model_config.model_path, _marker(model_config)
    if marker and marker.replaces_head:
        raise _version_error(name, ", ".join(moved))
    if plan_head(name, model_config.hf_config, marker).rescue:
        decline(name, _version_cause(", ".join(moved)))


def _load_model(original: Original, loader: Any, *, model_config: Any, **kwargs: Any) -> Any:
    download_dir = loader.load_config.download_dir
    files = ModelFiles(model_config.model_path, model_config.revision, download_dir)
    build = Build(_short_marker(model_config, download_dir), files)
    with setting(BUILDING, build):
        model = original(loader, model_config=model_config, **kwargs)
    build.is_loading = False
    if build.marker:
        if loader.load_config.load_format != "dummy":
            build.confirm_loaded(model, sglang_limits.OTHER_ENGINE)
        _attach_stored_head(build.marker, build, model)
    return model


def _load_runners_model(original: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Rescue attaches here, after whichever loader ran, and before any graph is captured."""
    from sglang.srt.runtime_context import get_parallel, get_spec

    result = original(runner, *args, **kwargs)
    if get_parallel().pp_group.is_last_rank:
        attach(runner.model, runner.model_config, runner.is_draft_worker)
    # With speculation a graph may go on to read the logits itself.
    if get_spec().speculative_algorithm is None and hasattr(runner.model, "logitsurgery_rescue"):
        sglang_steps.allow_postponing(runner.model)
    return result


def attach(model: Any, model_config: Any, is_drafter: bool = False) -> None:
    """Rescue a loaded model, or shorten a drafter's head, if something asks for that."""
    from sglang.srt.runtime_context import get_spec

    name, algorithm = model_config.model_path, get_spec().speculative_algorithm
    settings = plan_head(name, model_config.hf_config, _marker(model_config)).rescue
    if not is_drafter:
        _TARGET.set(model_config)
        if draft_keepset_path(model_config.hf_config) and str(algorithm).upper() in ("NONE", "NGRAM"):
            LOG.warning("logitsurgery: %s has no effect, because no model drafts for this one.", DRAFT_VARIABLE)
    else:
        target = _TARGET.get() or model_config
        keep_ids = sglang_drafters.keep_ids_for(target, model_config)
        if keep_ids or settings or find_settings(target.hf_config, _marker(target)):
            sglang_drafters.attach(model, model_config, keep_ids)
        # Of the drafters only a separate model keeps the head that it loads. The others use the target's screen.
        if keep_ids or str(algorithm).upper() != "STANDALONE":
            return
    if settings is None or not model_config.is_generation:
        return
    try:
        sglang_limits.check_rescue(model, model_config)
        sglang_steps.watch_steps()
        sglang_rescue.attach(model, model_config, settings)
    except NoGain as reason:
        decline(name, reason)
    except (AttributeError, ImportError) as error:
        decline(name, _version_cause(str(error)))


def _initialize_model(
    original: Original, model_config: Any, load_config: Any, quant_config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Every loader builds its model here, so this is where to refuse before any weight is read."""
    build = BUILDING.get()
    marker = build.marker if build else _short_marker(model_config, load_config.download_dir)
    if marker is None:
        return original(model_config, load_config, quant_config, *args, **kwargs)
    _checked(sglang_limits.check_settings, marker, model_config, load_config, build is not None)
    assert build is not None
    build.quant_config = quant_config
    model = original(model_config, load_config, quant_config, *args, **kwargs)
    _checked(sglang_limits.check_model, marker, model_config, model, build)
    return model


def _checked(check: Callable[..., None], marker: Marker, model_config: Any, *args: Any) -> None:
    """If SGLang has renamed a setting, we can't tell whether it is on, so refuse to start."""
    try:
        check(marker, model_config, *args)
    except (AttributeError, ImportError) as error:
        raise _version_error(model_config.model_path, str(error)) from error


def _build_head(original: Original, head: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(head, *args, **kwargs)
    build = BUILDING.get()
    if build:
        build.claim(head, call)
    original(*call.args, **call.kwargs)
    if build and build.marker and build.marker.quantization == "nvfp4" and head in build.heads:
        # The scheme leaves its own config on the head for the Marlin repack, and the constructor then overwrites it.
        from sglang.srt.layers.quantization.compressed_tensors.schemes import compressed_tensors_w4a16_nvfp4 as scheme

        head.quant_config = scheme._Nvfp4MarlinQuantConfig()


def _attach_stored_head(marker: Marker, build: Build, model: Any) -> None:
    model.logitsurgery_no_updates = sglang_limits.NoUpdates(marker)
    if marker.rescue:
        return
    for processor in sglang_limits.processors(marker, model):
        processor.logitsurgery_marker = marker
    for head in build.heads:
        head.scatter = Scatter(marker, next(head.parameters()).device)
        announce(build.files.model, marker, head)


def _get_logits(
    original: Original,
    processor: Any,
    hidden_states: Tensor,
    lm_head: Any,
    logits_metadata: Any,
    embedding_bias: Tensor | None = None,
    use_logits_buffer: bool = True,
    **kwargs: Any,
) -> Tensor:
    marker = getattr(lm_head, "logitsurgery_marker", None)
    if marker is None:
        if hasattr(processor, "logitsurgery_marker"):
            raise SurgeryError(
                f"This model scores with a {type(lm_head).__name__}, and not with its stored head. "
                f"{sglang_limits.OTHER_ENGINE}"
            )
        states = sglang_steps.postpone(processor, hidden_states, lm_head, logits_metadata, embedding_bias)
        if states is not None:
            return states
        return original(processor, hidden_states, lm_head, logits_metadata, embedding_bias, use_logits_buffer, **kwargs)

    # These come back scaled, gathered and capped. They must not go to the shared buffer, since a padded K can equal V.
    logits = original(processor, hidden_states, lm_head, logits_metadata, embedding_bias, False, **kwargs)
    buffer = logits_metadata.next_token_logits_buffer if use_logits_buffer else None
    fits = buffer is not None and buffer.shape == (len(logits), marker.full_vocab)
    return lm_head.scatter(logits, buffer if fits else None)
