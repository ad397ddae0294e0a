"""The SGLang plugin. It wraps three places, and each wrapper steps aside unless the checkpoint carries a marker.

the model loaders   read the marker, refuse what can't work, attach the arithmetic
ParallelLMHead      build K rows
LogitsProcessor     K logits -> V logits, for next tokens, input logprobs and scoring alike
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engine import sglang_limits
from logitsurgery.runtime_patch.engine.hooks import Hook, Original, has, wrap
from logitsurgery.runtime_patch.engine.loading import BUILDING, Build
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.format.pck04 import find_marker
from logitsurgery.runtime_patch.heads.pruned import Scatter
from logitsurgery.runtime_patch.rescue import ALONE, Shard, load_rescue

TESTED = "1.0.1"
_LOADERS = "sglang.srt.model_loader.loader"
_HEAD = "sglang.srt.layers.vocab_parallel_embedding:ParallelLMHead"
_LOGITS = "sglang.srt.layers.logits_processor"
_PROCESSOR = f"{_LOGITS}:LogitsProcessor"
_CALLED = [
    (_LOGITS, "apply_logit_scale", ("logits", "logit_scale")),
    (_PROCESSOR, "_compute_lm_head", ("hidden_states", "lm_head", "embedding_bias")),
    (_PROCESSOR, "_finish_logits", ("logits", "logits_metadata", "use_logits_buffer")),
    ("sglang.srt.model_executor.model_runner_components.weight_updater", "_unsupported_derived_weight_cache_error", ()),
]


def register() -> None:
    """The `sglang.srt.plugins` entry point. SGLang only logs what a plugin raises, so every refusal lies in a hook."""
    logits_parameters = ("hidden_states", "lm_head", "logits_metadata", "embedding_bias", "use_logits_buffer")
    hooks: list[Hook] = [
        (f"{_LOADERS}:DefaultModelLoader", "load_model", _load_model, ("model_config",)),
        (f"{_LOADERS}:DummyModelLoader", "load_model", _load_model, ("model_config",)),
        (_LOADERS, "_initialize_model", _initialize_model, ("model_config", "load_config", "quant_config")),
        (_HEAD, "__init__", _build_head, ("num_embeddings", "org_num_embeddings", "quant_config", "prefix")),
        (_PROCESSOR, "_get_logits", _get_logits, logits_parameters),
    ]
    needed = [(owner, name, parameters) for owner, name, _, parameters in hooks] + _CALLED
    if moved := [f"{owner}.{name}" for owner, name, parameters in needed if not has(owner, name, parameters)]:
        hooks = [("sglang.srt.configs.model_config:ModelConfig", "__init__", functools.partial(_refuse, moved), ())]
    for owner, name, hook, _ in hooks:
        wrap(owner, name, hook)


def _version_error(model: str, moved: str) -> SurgeryError:
    from sglang import __version__

    return SurgeryError(
        f"{model} has a pruned head, and SGLang {__version__} has changed what logitsurgery relies on ({moved}). "
        f"This logitsurgery is tested with SGLang {TESTED}. Install that, or upgrade logitsurgery."
    )


def _refuse(moved: list[str], original: Original, model_config: Any, *args: Any, **kwargs: Any) -> None:
    original(model_config, *args, **kwargs)
    if find_marker(model_config.hf_config, ModelFiles(model_config.model_path, model_config.revision)):
        raise _version_error(model_config.model_path, ", ".join(moved))


def _load_model(original: Original, loader: Any, *, model_config: Any, **kwargs: Any) -> Any:
    files = ModelFiles(model_config.model_path, model_config.revision, loader.load_config.download_dir)
    build = Build(find_marker(model_config.hf_config, files), files)
    token = BUILDING.set(build)
    try:
        model = original(loader, model_config=model_config, **kwargs)
    finally:
        BUILDING.reset(token)
    if build.marker:
        if loader.load_config.load_format != "dummy":
            build.confirm_loaded(model, sglang_limits.OTHER_ENGINE)
        _attach(build.marker, build, model, model_config)
    return model


def _initialize_model(
    original: Original, model_config: Any, load_config: Any, quant_config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Every loader builds its model here, so this is where to refuse before any weight is read."""
    build = BUILDING.get()
    files = ModelFiles(model_config.model_path, model_config.revision, load_config.download_dir)
    marker = build.marker if build else find_marker(model_config.hf_config, files)
    if marker is None:
        return original(model_config, load_config, quant_config, *args, **kwargs)
    _checked(sglang_limits.check_settings, marker, model_config, load_config, build is not None)
    assert build is not None
    build.quant_config = quant_config
    model = original(model_config, load_config, quant_config, *args, **kwargs)
    _checked(sglang_limits.check_model, marker, model_config, model, build)
    return model


def _checked(check: Callable[..., None], marker: Marker, model_config: Any, *args: Any) -> None:
    """A setting that can't be read may be on."""
    try:
        check(marker, model_config, *args)
    except (AttributeError, ImportError) as error:
        raise _version_error(model_config.model_path, str(error)) from error


def _build_head(original: Original, head: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(head, *args, **kwargs)
    if build := BUILDING.get():
        build.claim(head, call)
    original(*call.args, **call.kwargs)


def _attach(marker: Marker, build: Build, model: Any, model_config: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    model.logitsurgery_no_updates = sglang_limits.NoUpdates(marker)
    for processor in sglang_limits.processors(marker, model):
        processor.logitsurgery_marker = marker
    for head in build.heads:
        device = next(head.parameters()).device
        if marker.rescue:
            group = get_parallel().tp_group
            split = Shard(group.rank_in_group, head.tp_size, group.all_gather, group.all_reduce)
            shard = split if head.tp_size > 1 else ALONE
            head.rescue = load_rescue(marker, build.files, model, device, model_config.dtype, shard)
        else:
            head.scatter = Scatter(marker, device)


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
        return original(processor, hidden_states, lm_head, logits_metadata, embedding_bias, use_logits_buffer, **kwargs)

    if marker.rescue:
        from sglang.srt.layers.logits_processor import apply_logit_scale

        def score_kept(hidden: Tensor) -> Tensor:
            return lm_head.rescue.shard.all_gather(processor._compute_lm_head(hidden, lm_head, embedding_bias))

        # Under tensor parallelism the dense product is a slice of a wider tensor, and the cap's kernel reads it flat.
        logits = apply_logit_scale(lm_head.rescue(hidden_states, score_kept).contiguous(), processor.logit_scale)
        return processor._finish_logits(logits, logits_metadata, use_logits_buffer)  # caps, and fills the buffer

    # Scaled, gathered and capped. The shared buffer is kept from it: a padded K can equal V.
    logits = original(processor, hidden_states, lm_head, logits_metadata, embedding_bias, False, **kwargs)
    buffer = logits_metadata.next_token_logits_buffer if use_logits_buffer else None
    fits = buffer is not None and buffer.shape == (len(logits), marker.full_vocab)
    return lm_head.scatter(logits, buffer if fits else None)
