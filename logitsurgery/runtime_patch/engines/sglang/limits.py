"""The SGLang settings and model classes that a pruned or rescued head can't serve, each with its remedy."""

from typing import Any

from logitsurgery.runtime_patch.engines.common.class_source import reads_attribute
from logitsurgery.runtime_patch.engines.common.rescue import decline_any
from logitsurgery.runtime_patch.engines.common.state import HeadState
from logitsurgery.runtime_patch.engines.common.stored_head import Build, refuse_settings
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.heads.draft import draft_keepset_path

OTHER_ENGINE = "Serve it with vLLM or transformers."
_SERVE_SOURCE = "Serve the source model with LOGITSURGERY_RESCUE=1."
# The formats that pass every tensor to the head's own weight loader, with its shape check.
_LOAD_FORMATS = ("auto", "safetensors", "fastsafetensors", "instanttensor", "dummy")
# These algorithms draft without the target's head, and verify on gathered logits.
_SPECULATION = ("NONE", "NGRAM", "STANDALONE")
# These algorithms hand the target's weight to the drafter, which multiplies by it inside a function that we hook.
_SHARES_HEAD = ("EAGLE", "EAGLE3", "FROZEN_KV_MTP", "DFLASH")


def algorithm() -> str:
    """The server's kind of speculation, or NONE."""
    from sglang.srt.runtime_context import get_spec

    return str(get_spec().speculative_algorithm).upper()


def check_settings(state: HeadState, model_config: Any, load_config: Any, standard_loader: bool) -> None:
    from sglang.srt.runtime_context import get_model

    load_format = getattr(load_config.load_format, "value", load_config.load_format)
    refuse_settings(
        state,
        (
            get_model().is_startup_weight_load_overlap,
            "overlapped weight loading: graphs are captured before the head is read",
            "Pass --startup-weight-load-mode serial.",
        ),
        (
            load_format not in _LOAD_FORMATS or not standard_loader,
            f"this loader (--load-format {load_format}): it bypasses the check of the head's rows",
            "Use the default load format, without the weight cache.",
        ),
    )
    if state.choice.pruned:
        _check_row_readers(state, state.choice.pruned, model_config)
        _check_parallelism(state)


def _check_row_readers(state: HeadState, marker: Marker, model_config: Any) -> None:
    from sglang.srt.beam_search.trie_config import TRIE_OUTPUT_HEAD_CONFIG_KEY
    from sglang.srt.environ import envs
    from sglang.srt.runtime_context import get_exec, get_lora

    lora = get_lora()
    lora_targets = lora.lora_target_modules or ("all",)  # Without a list, any adapter may name the head.
    refuse_settings(
        state,
        (
            algorithm() not in _SPECULATION,
            f"--speculative-algorithm {algorithm()}: it reads the head's rows as token ids",
            "Use NGRAM or STANDALONE, or serve the source model with LOGITSURGERY_DRAFT_KEEPSET set to the keepset.",
        ),
        (
            envs.SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION.get(),
            "SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION: its sharded verify reads row numbers as token ids",
            "Unset it.",
        ),
        (
            _uses_fused_kernel(),
            "a fused model kernel: it may compute the head itself",
            "Drop --enable-nvidia-megakernel and --enable-amd-monokernel.",
        ),
        (
            lora.enable_lora and any(target == "all" or marker.names_head(target) for target in lora_targets),
            "LoRA that may wrap the head",
            "Name the body's modules, for example: --lora-target-modules qkv_proj o_proj gate_up_proj down_proj",
        ),
        (get_exec().dllm.dllm_algorithm, "--dllm-algorithm", "Serve the source model."),
        (
            getattr(model_config.hf_config, TRIE_OUTPUT_HEAD_CONFIG_KEY, False),
            "a beam trie: it reads head rows by token id",
            "Serve the source model.",
        ),
    )


def _check_parallelism(state: HeadState) -> None:
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    refuse_settings(
        state,
        (
            parallel.attn_dp_size > 1 or parallel.enable_dp_lm_head,
            "data-parallel attention: its gathers are sized for the full vocabulary",
            "Drop --attn-dp-size and --enable-dp-lm-head. Use --tp-size and --dp-size.",
        ),
        (
            parallel.lm_head_vp_size > 1,
            "a vocab-parallel head group: its gather is sized for the full vocabulary",
            "Drop --lm-head-vp-size.",
        ),
    )


def _uses_fused_kernel() -> bool:
    from sglang.srt.runtime_context import get_exec

    return bool(get_exec().kernel.enable_nvidia_megakernel or get_exec().kernel.enable_amd_monokernel)


def check_rescue(model: Any, model_config: Any, is_drafter: bool) -> None:
    """Raises NoGain for the settings and classes under which a model serves on its own head."""
    from sglang.srt.beam_search.trie_config import TRIE_OUTPUT_HEAD_CONFIG_KEY
    from sglang.srt.runtime_context import get_exec, get_model, get_parallel

    parallel, deterministic = get_parallel(), get_exec().deterministic
    gathers_states = parallel.lm_head_vp_size > 1 or (parallel.attn_dp_size > 1 and not parallel.enable_dp_lm_head)
    edits_logits = reads_attribute(model, "next_token_logits") or "unlimited_ocr" in type(model).__module__
    reasons = {
        "deterministic inference is on, and whether the screen is used depends on the batch": (
            deterministic.enable_deterministic_inference or deterministic.rl_on_policy_target
        ),
        "each rank scores the requests of other ranks, which it can't see. Pass --enable-dp-lm-head": gathers_states,
        "a fused model kernel may compute the head itself": _uses_fused_kernel(),
        "its weights arrive after the graphs are captured": get_model().is_startup_weight_load_overlap,
        "diffusion decoding reads whole rows of logits": get_exec().dllm.dllm_algorithm,
        "a beam trie reads its head's rows": getattr(model_config.hf_config, TRIE_OUTPUT_HEAD_CONFIG_KEY, False),
        f"SGLang's {type(model).__name__} edits its logits after the head": edits_logits,
    }
    decline_any(*((holds, reason) for reason, holds in reasons.items()))
    if not is_drafter and algorithm() != "NONE":
        _check_drafter_uses_screen(model_config)


def _check_drafter_uses_screen(target_config: Any) -> None:
    from sglang.srt.runtime_context import get_spec

    dense_target = "SGLang verifies drafts with the dense product"
    has_short_head = draft_keepset_path(target_config.hf_config) or get_spec().speculative_token_map
    decline_any(
        (algorithm() not in _SHARES_HEAD, f"{dense_target}, and {algorithm()} drafts without this model's screen"),
        (has_short_head, f"{dense_target}, and the drafter has a short head"),
    )


def processors_of(model: Any, vocab: int) -> list[Any]:
    """The model's logits processors for its text vocabulary."""
    from sglang.srt.layers.logits_processor import LogitsProcessor

    found = [module for module in model.modules() if isinstance(module, LogitsProcessor)]
    return [processor for processor in found if processor.vocab_size == vocab]


def check_model(build: Build, model_config: Any, model: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    state, name = build.state, f"SGLang's {type(model).__name__}"
    if not get_parallel().pp_group.is_last_rank:
        build.heads.clear()  # An earlier stage may build a head that it neither loads nor uses.
        return
    if not model_config.is_generation and not build.heads:
        return
    if state.choice.pruned is None:
        refuse_settings(state, (not build.heads, f"{name}: it builds no separate head", _SERVE_SOURCE))
        return
    found = processors_of(model, state.choice.pruned.full_vocab)
    refuse_settings(
        state,
        (not build.heads, f"{name}: it builds no separate head", OTHER_ENGINE),
        (
            any(type(module).__name__ == "JointSchemaPooler" for module in model.modules()),
            "a joint schema head: it reads head rows by token id",
            "Serve the source model.",
        ),
        (
            (model_config.is_generation and not found) or any(each.valid_vocab_size is not None for each in found),
            f"{name}: it pads its vocabulary, or computes its logits its own way",
            OTHER_ENGINE,
        ),
        (any(head.bias is not None for head in build.heads), f"{name}: SGLang leaves out a head's bias", OTHER_ENGINE),
    )
