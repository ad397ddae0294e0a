"""The vLLM settings, classes and requests that a pruned or rescued head can't serve, each with its remedy."""

from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.common.class_source import reads_head_rows
from logitsurgery.runtime_patch.engines.common.rescue import decline_any
from logitsurgery.runtime_patch.engines.common.state import HeadState
from logitsurgery.runtime_patch.engines.common.stored_head import refuse_settings
from logitsurgery.runtime_patch.engines.vllm.drafters import has_draft_head
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.heads.choose import HeadChoice

# Loaders that install tensors without the head's own weight loader, and so without its shape check.
_RAW_LOADERS = ("ipc_cache", "tensorizer", "modelexpress", "sharded_state", "runai_streamer_sharded")
_KNOWN_WORKERS = ("vllm.v1.worker.gpu_worker.Worker", "vllm.v1.worker.cpu_worker.CPUWorker")
_EXACT_REJECTION = ("standard", "block")


def check_settings(state: HeadState, vllm_config: Any, model_config: Any) -> None:
    """Raises for the settings under which a checkpoint that stores K rows would give wrong logits."""
    load_format, is_pruned = vllm_config.load_config.load_format, state.choice.pruned is not None
    refuse_settings(
        state,
        (
            load_format in _RAW_LOADERS,
            f"--load-format {load_format}: it bypasses the head's loader",
            "Use the default load format.",
        ),
        (
            is_pruned and vllm_config.parallel_config.enable_batch_sharded_sampling,
            "batch-sharded sampling: it reads row numbers as token ids",
            "Drop --enable-batch-sharded-sampling.",
        ),
        (
            is_pruned and getattr(vllm_config.speculative_config, "draft_lm_head_quantization", None),
            "draft_lm_head_quantization: it rebuilds the head",
            "Use `logitsurgery prune --quantize` instead.",
        ),
        (
            is_pruned and getattr(vllm_config.kernel_config, "monokernel", False),
            "--monokernel: its fused decode step reads the head's rows as token ids",
            "Drop --monokernel.",
        ),
        (
            is_pruned and model_config.convert_type == "classify",
            "--convert classify: it reads head rows by token id",
            "Classify with the source model, or take the label rows from logitsurgery.head_rows.",
        ),
    )


def check_rescue(vllm_config: Any, model: Any) -> None:
    """Raises NoGain for the settings under which a model serves on its own head."""
    from vllm import envs
    from vllm.platforms import current_platform

    worker, target = vllm_config.parallel_config.worker_cls, vllm_config.model_config
    rejection = getattr(vllm_config.speculative_config, "rejection_sample_method", "standard")
    uses_standalone_runner = getattr(type(current_platform), "uses_standalone_cpu_model_runner", lambda: False)
    decline_any(
        (envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT is set, and whether the screen is used depends on the batch"),
        (getattr(vllm_config.kernel_config, "monokernel", False), "the monokernel computes the head itself"),
        (worker not in _KNOWN_WORKERS, f"the worker {worker} may sample in ways of its own"),
        (envs.VLLM_COMPUTE_NANS_IN_LOGITS, "VLLM_COMPUTE_NANS_IN_LOGITS reads every logit"),
        (uses_standalone_runner(), "vLLM's standalone CPU runner samples in ways of its own"),
        (
            rejection not in _EXACT_REJECTION,
            f"the {rejection} rejection sampler may accept a token whose logit is an estimate",
        ),
        (getattr(model, "opaque_head", None) is not None, "code of its transformers class runs after its head"),
    )
    # The settings below make every target step dense, but a drafter could still gain.
    if not has_draft_head(vllm_config):
        decline_any(
            (target.logits_processors, "a custom logits processor may lift any token"),
            (target.return_sampling_mask, "return_sampling_mask reports on every token"),
            (
                vllm_config.parallel_config.enable_batch_sharded_sampling,
                "with batch-sharded sampling each rank knows only some of the requests",
            ),
        )


def check_drafter(target: HeadChoice, vllm_config: Any, drafter: Any) -> None:
    """Refuse a drafter that shares the target's pruned head, and reads its rows outside vLLM's logits processor."""
    if not (target.pruned and target.pruned.drops_tokens) or vllm_config.speculative_config.method == "draft_model":
        return
    place = reads_head_rows(drafter, by_index_only=False)
    if place:
        raise SurgeryError(
            f"The drafter {type(drafter).__name__} reads the head's rows itself ({place}), and in a pruned head those "
            "are not in token order. Serve the source model with LOGITSURGERY_RESCUE=1."
        )


def check_model(pruned: Marker, lora_config: Any, model: Any) -> None:
    place = reads_head_rows(model, by_index_only=True) if pruned.drops_tokens else None
    if place:
        raise SurgeryError(
            f"vLLM's {type(model).__name__} takes rows out of its head by token id ({place}), which a pruned head "
            "can't serve. Serve the source model."
        )
    if lora_config is not None and any(map(pruned.names_head, _lora_targets(lora_config, model))):
        raise SurgeryError(  # An adapter on the head would add V-wide logits to K-wide ones.
            f"LoRA can't wrap a {pruned.kind} head. Name the body's modules, for example: "
            "--lora-target-modules qkv_proj o_proj gate_up_proj down_proj"
        )


def _lora_targets(lora_config: Any, model: Any) -> list[str]:
    if lora_config.target_modules is not None:
        return lora_config.target_modules
    if not getattr(lora_config, "enable_embedding_modules", True):
        return []
    return [name for module in model.modules() for name in getattr(module, "embedding_modules", None) or ()]


def check_allowed_tokens(pruned: Marker | None, allowed_token_ids: list[int]) -> None:
    """Refuse a request that allows only dropped tokens. vLLM would answer it with token 0."""
    if pruned and pruned.drops_tokens and pruned.keep_set.isdisjoint(allowed_token_ids):
        from vllm.exceptions import VLLMValidationError

        raise VLLMValidationError(
            "Every id in allowed_token_ids was pruned from this model's head. "
            "Pin them with `logitsurgery build-keepset --keep`, or serve the source model with LOGITSURGERY_RESCUE=1.",
            parameter="allowed_token_ids",
        )
