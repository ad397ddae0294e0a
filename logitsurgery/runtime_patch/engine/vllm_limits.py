"""The vLLM settings and requests that a changed head can't serve correctly, each refused with its way out."""

from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.marker import Marker

# Loaders that install tensors without the head's own weight loader, and so without its shape check.
_RAW_LOADERS = ("ipc_cache", "tensorizer", "modelexpress", "sharded_state", "runai_streamer_sharded")


def check_settings(marker: Marker, vllm_config: Any, model_config: Any) -> None:
    def refuse(what: str, way_out: str) -> None:
        raise SurgeryError(f"{model_config.model} has a {marker.kind} head, which can't be used with {what}. {way_out}")

    if (load_format := vllm_config.load_config.load_format) in _RAW_LOADERS:
        refuse(f"--load-format {load_format}: it bypasses the head's loader", "Use the default load format.")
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
    if marker.rescue and model_config.head_dtype != model_config.dtype and model_config.runner_type != "pooling":
        refuse("a head_dtype other than the model's dtype", "Drop head_dtype, or prune without --rescue.")


def check_lora(marker: Marker, lora_config: Any, model: Any) -> None:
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
