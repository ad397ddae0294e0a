"""The vLLM settings and requests that a stored head of K rows can't serve correctly, each refused with its way out."""

from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engine.sources import reads_head_rows
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.heads.dense import NoGain

# Loaders that install tensors without the head's own weight loader, and so without its shape check.
_RAW_LOADERS = ("ipc_cache", "tensorizer", "modelexpress", "sharded_state", "runai_streamer_sharded")


def check_settings(marker: Marker, vllm_config: Any, model_config: Any) -> None:
    def refuse(what: str, way_out: str) -> None:
        raise SurgeryError(f"{model_config.model} has a {marker.kind} head, which can't be used with {what}. {way_out}")

    load_format = vllm_config.load_config.load_format
    if load_format in _RAW_LOADERS:
        refuse(f"--load-format {load_format}: it bypasses the head's loader", "Use the default load format.")
    if marker.rescue:  # Once it is loaded, a rescued checkpoint of format 1 has an ordinary head.
        return
    if getattr(vllm_config.parallel_config, "enable_batch_sharded_sampling", False):
        refuse("batch-sharded sampling: it reads row numbers as token ids", "Drop --enable-batch-sharded-sampling.")
    if getattr(vllm_config.speculative_config, "draft_lm_head_quantization", None):
        refuse("draft_lm_head_quantization: it rebuilds the head", "Use `logitsurgery prune --quantize` instead.")
    if getattr(vllm_config.kernel_config, "monokernel", False):
        refuse("--monokernel: its fused decode step reads the head's rows as token ids", "Drop --monokernel.")
    if model_config.convert_type == "classify":
        refuse(
            "--convert classify: it reads head rows by token id",
            "Classify with the source model, or take the label rows from logitsurgery.head_rows.",
        )


def check_rescue(vllm_config: Any) -> None:
    """Raises NoGain for the settings under which a model serves on its own head."""
    from vllm import envs

    if envs.VLLM_BATCH_INVARIANT:
        raise NoGain("VLLM_BATCH_INVARIANT is set, and whether the screen is used depends on the batch")
    if getattr(vllm_config.kernel_config, "monokernel", False):
        raise NoGain("the monokernel computes the head itself")


def check_drafter(target: Marker | None, vllm_config: Any, drafter: Any) -> None:
    """A drafter that is handed the target's pruned head must reach it through vLLM's logits processor."""
    if target is None or not target.drops_tokens or vllm_config.speculative_config.method == "draft_model":
        return
    place = reads_head_rows(drafter, by_index_only=False)
    if place:
        raise SurgeryError(
            f"The drafter {type(drafter).__name__} reads the head's rows itself ({place}), and in a pruned head those "
            "are not in token order. Serve the source model with LOGITSURGERY_RESCUE=1."
        )


def check_model(marker: Marker, lora_config: Any, model: Any) -> None:
    if marker.rescue:
        return
    place = reads_head_rows(model, by_index_only=True) if marker.drops_tokens else None
    if place:
        raise SurgeryError(
            f"vLLM's {type(model).__name__} takes rows out of its head by token id ({place}), which a pruned head "
            "can't serve. Serve the source model."
        )
    _check_lora(marker, lora_config, model)


def _check_lora(marker: Marker, lora_config: Any, model: Any) -> None:
    """An adapter on the head adds V-wide logits to K-wide ones."""
    if lora_config is None:
        return
    if lora_config.target_modules is None:
        declared = [name for module in model.modules() for name in getattr(module, "embedding_modules", None) or ()]
        targets = declared if getattr(lora_config, "enable_embedding_modules", True) else []
    else:
        targets = lora_config.target_modules
    if any(marker.names_head(target) for target in targets):
        raise SurgeryError(
            f"LoRA can't wrap a {marker.kind} head. Name the body's modules, for example: "
            "--lora-target-modules qkv_proj o_proj gate_up_proj down_proj"
        )


def dead_end(marker: Marker | None, allowed_token_ids: list[int] | None) -> bool:
    """Whether a request allows only dropped tokens. vLLM would answer it with token 0."""
    return bool(marker and marker.drops_tokens and allowed_token_ids and marker.keep_set.isdisjoint(allowed_token_ids))
