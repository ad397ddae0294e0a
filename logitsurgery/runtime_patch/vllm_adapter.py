"""The vLLM plugin. It wraps four places, and each wrapper steps aside unless the checkpoint carries a marker.

BaseModelLoader              read the marker, refuse what can't work, attach the arithmetic
ParallelLMHead               build K rows, never tie
LogitsProcessor              K logits -> V logits, row numbers -> token ids
SamplingParams.verify        reject requests that allow only dropped tokens
"""

import functools
import inspect
from typing import Any

import torch

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engine import vllm_limits
from logitsurgery.runtime_patch.engine.hooks import Hook, Original, has, wrap
from logitsurgery.runtime_patch.engine.loading import BUILDING, Build
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.marker import Marker, read_marker
from logitsurgery.runtime_patch.format.pck04 import find_marker
from logitsurgery.runtime_patch.heads.pruned import Scatter
from logitsurgery.runtime_patch.rescue import ALONE, Shard, load_rescue

TESTED = "0.32 to 0.35"
_OTHER_BACKEND = "Serve it with --model-impl transformers."
_LOADER = "vllm.model_executor.model_loader.base_loader:BaseModelLoader"
_HEAD = "vllm.model_executor.layers.vocab_parallel_embedding:ParallelLMHead"
_PROCESSOR = "vllm.model_executor.layers.logits_processor:LogitsProcessor"


def register() -> None:
    """The `vllm.general_plugins` entry point. vLLM may call it more than once in a process."""
    hooks: list[Hook] = [
        (_LOADER, "load_model", _load_model, ("vllm_config", "model_config")),
        (_LOADER, "create_model", _create_model, ("vllm_config", "model_config")),
        (_HEAD, "__init__", _build_head, ("num_embeddings", "org_num_embeddings", "quant_config", "prefix")),
        (_HEAD, "tie_weights", _tie_weights, ()),
        (_PROCESSOR, "forward", _forward, ("lm_head", "hidden_states", "embedding_bias", "skip_gather")),
        (_PROCESSOR, "_get_logits", _get_logits, ("hidden_states", "lm_head", "embedding_bias", "skip_gather")),
        (_PROCESSOR, "get_top_tokens", _top_tokens, ("lm_head", "hidden_states", "embedding_bias")),
        (_PROCESSOR, "get_top_k_tokens", _top_k_tokens, ("lm_head", "hidden_states", "k", "embedding_bias")),
        ("vllm.sampling_params:SamplingParams", "verify", _verify_request, ("model_config",)),
    ]
    moved = [f"{owner}.{name}" for owner, name, _, parameters in hooks if not has(owner, name, parameters)]
    if moved:
        hooks = [("vllm.config:ModelConfig", "__post_init__", functools.partial(_refuse_version, moved), ())]
    for owner, name, hook, _ in hooks:
        wrap(owner, name, hook)


def _refuse_version(moved: list[str], original: Original, model_config: Any, *args: Any, **kwargs: Any) -> None:
    original(model_config, *args, **kwargs)
    if _marker(model_config):
        from vllm import __version__

        raise SurgeryError(
            f"{model_config.model} has a pruned head, and vLLM {__version__} has changed {', '.join(moved)}. "
            f"This logitsurgery is tested with vLLM {TESTED}. Install one of those, or upgrade logitsurgery."
        )


def _files(model_config: Any, cache_dir: str | None = None) -> ModelFiles:
    return ModelFiles(model_config.model, model_config.revision, cache_dir, getattr(model_config, "hf_token", None))


def _marker(model_config: Any) -> Marker | None:
    return find_marker(model_config.hf_config, _files(model_config))


def _load_model(original: Original, loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
    # `model_config` is the model being built. For a drafter, `vllm_config` is still the target's.
    files = _files(model_config, loader.load_config.download_dir)
    marker = find_marker(model_config.hf_config, files)
    build = Build(marker, files, vllm_config.quant_config)
    if marker:
        vllm_limits.check_settings(marker, vllm_config, model_config)
    token = BUILDING.set(build)
    try:
        model = original(loader, vllm_config, model_config, *args, **kwargs)
    finally:
        BUILDING.reset(token)
    if marker:
        # An MTP drafter is read from its target's checkpoint, and is handed the target's head afterwards.
        borrows = model_config.runner_type == "draft" and model_config.model == vllm_config.model_config.model
        if model_config.runner_type == "pooling" or borrows:
            build.heads = [head for head in build.heads if id(head) in build.loaded]
        elif loader.load_config.load_format != "dummy":
            build.confirm_loaded(model, _OTHER_BACKEND)
        _attach(marker, build, model, model_config)
    return model


def _create_model(
    original: Original, loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Refuse before the weights are read, where vLLM's own error would not name the cause."""
    from vllm.distributed import get_pp_group

    model = original(loader, vllm_config, model_config, *args, **kwargs)
    build = BUILDING.get()
    if build and build.marker and model_config.runner_type == "generate":
        vllm_limits.check_lora(build.marker, vllm_config.lora_config, model)
        if not build.heads and get_pp_group().is_last_rank:
            raise SurgeryError(f"vLLM's {type(model).__name__} builds no separate head to prune. {_OTHER_BACKEND}")
    return model


def _attach(marker: Marker, build: Build, model: Any, model_config: Any) -> None:
    from vllm.distributed import tensor_model_parallel_all_gather as gather
    from vllm.distributed import tensor_model_parallel_all_reduce as reduce

    for head in build.heads:
        device = next(head.parameters()).device
        head.scatter = Scatter(marker, device)
        if marker.rescue:
            shard = Shard(head.tp_rank, head.tp_size, gather, reduce) if head.tp_size > 1 else ALONE
            head.rescue = load_rescue(marker, build.files, model, device, model_config.dtype, shard)
    if build.heads and marker.kept < marker.full_vocab and model_config.runner_type == "generate":
        model.compute_logits = _guarded(model.compute_logits, marker, build.heads[0].scatter)


def _guarded(compute_logits: Original, marker: Marker, scatter: Scatter) -> Original:
    """Some classes cap their logits after the processor, which revives dropped tokens. Some go round it."""

    @functools.wraps(compute_logits)
    def wrapper(*args: Any, **kwargs: Any) -> torch.Tensor | None:
        logits = compute_logits(*args, **kwargs)
        if logits is None or (marker.rescue and logits.shape[-1] == marker.full_vocab):
            return logits
        return scatter.remask(logits)  # raises on a wrong width

    return wrapper


def _build_head(original: Original, head: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(head, *args, **kwargs)
    if build := BUILDING.get():
        build.claim(head, call)
    else:
        from vllm.config import get_current_vllm_config_or_none

        model_config = getattr(get_current_vllm_config_or_none(), "model_config", None)
        if model_config and read_marker(model_config.hf_config, model_config.model):
            raise SurgeryError(
                f"The head of {model_config.model} is being built outside vLLM's standard loader, so it can't be "
                "given its token ids. Use the default --load-format, and load a second model with vLLM's get_model."
            )
    original(*call.args, **call.kwargs)


def _tie_weights(original: Original, head: Any, *args: Any, **kwargs: Any) -> Any:
    # Some classes tie whatever the config says, which would score the first K tokens of the embedding.
    return head if hasattr(head, "logitsurgery_marker") else original(head, *args, **kwargs)


def _forward(original: Original, processor: Any, lm_head: Any, *args: Any, **kwargs: Any) -> Any:
    logits = original(processor, lm_head, *args, **kwargs)  # capped and scaled
    marker = getattr(lm_head, "logitsurgery_marker", None)
    if marker is None or logits is None or processor.logits_as_input:
        return logits
    # A drafter that shares the head may have a smaller vocabulary.
    return (logits if marker.rescue else lm_head.scatter(logits))[..., : processor.org_vocab_size]


def _get_logits(
    original: Original,
    processor: Any,
    hidden_states: torch.Tensor,
    lm_head: Any,
    embedding_bias: torch.Tensor | None,
    skip_gather: bool = False,
    **kwargs: Any,
) -> Any:
    marker = getattr(lm_head, "logitsurgery_marker", None)
    if marker and skip_gather and marker.kept < marker.full_vocab:
        raise SurgeryError("This model reads ungathered logits, whose columns are not token ids on a pruned head.")
    if not (marker and marker.rescue):
        return original(processor, hidden_states, lm_head, embedding_bias, skip_gather, **kwargs)

    def score_kept(hidden: torch.Tensor) -> torch.Tensor:
        local = original(processor, hidden, lm_head, embedding_bias, True, **kwargs)
        return lm_head.rescue.shard.all_gather(local)

    return lm_head.rescue(hidden_states, score_kept)


def _top_tokens(original: Original, processor: Any, lm_head: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    marker = getattr(lm_head, "logitsurgery_marker", None)
    if marker and marker.rescue:  # the best token may be a dropped row
        return processor(lm_head, *args, **kwargs).argmax(-1)
    rows = original(processor, lm_head, *args, **kwargs)
    return lm_head.scatter.token_ids(rows) if marker else rows


def _top_k_tokens(
    original: Original,
    processor: Any,
    lm_head: Any,
    hidden_states: torch.Tensor,
    k: int,
    embedding_bias: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    marker = getattr(lm_head, "logitsurgery_marker", None)
    if marker and marker.rescue:
        logits = processor(lm_head, hidden_states, embedding_bias).float()
        values, ids = (logits.log_softmax(-1) if kwargs.get("return_log_probs") else logits).topk(k)
        return ids, values
    rows, values = original(processor, lm_head, hidden_states, k, embedding_bias, **kwargs)
    return (lm_head.scatter.token_ids(rows) if marker else rows), values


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
            "Pin them with `logitsurgery build-keepset --keep`, or prune with --rescue.",
            parameter="allowed_token_ids",
        )
