"""A drafter in vLLM: MTP, EAGLE, DFlash or a separate model. `rescue.apply_head` computes its logits."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from logitsurgery.runtime_patch.engines.common.drafters import Drafter, keeps_own_head, warn_of_unused_keepset
from logitsurgery.runtime_patch.engines.common.layers import is_unquantized, tokens_of
from logitsurgery.runtime_patch.engines.common.state import HeadState, scatter_of
from logitsurgery.runtime_patch.engines.vllm import contract, updates
from logitsurgery.runtime_patch.heads.choose import HeadChoice
from logitsurgery.runtime_patch.heads.dense import NoGain
from logitsurgery.runtime_patch.heads.draft import DraftSource, Product, draft_keepset_path, read_draft_keepset


def attach(state: HeadState, target: HeadChoice, model: Any, vllm_config: Any, model_config: Any) -> None:
    """Prepare a drafter that has a draft keepset, or a screen that it could use. Any other drafter is left alone."""
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    path = draft_keepset_path(vllm_config.model_config.hf_config)
    if not (path or target.rescue or state.choice.rescue):
        return
    if breach := contract.VLLM.breach(contract.DRAFTERS):
        return keeps_own_head(model_config.model, breach)
    keep_ids = _read_keepset(path, vllm_config, model_config) if path else None
    is_greedy = vllm_config.speculative_config.draft_sample_method == "greedy"
    describe = functools.partial(_describe, model, model_config.get_vocab_size())
    state.drafter = Drafter(model_config.model, is_greedy, keep_ids, describe)
    state.bind(model, *(module for module in model.modules() if isinstance(module, LogitsProcessor)))
    updates.watch(model)
    return None


def warn_if_unused(vllm_config: Any) -> None:
    """Warn if a draft keepset is set but no drafter has a head. Call this as the target model loads."""
    if draft_keepset_path(vllm_config.model_config.hf_config) and not has_draft_head(vllm_config):
        warn_of_unused_keepset()


def has_draft_head(vllm_config: Any) -> bool:
    speculation = vllm_config.speculative_config
    return speculation is not None and not speculation.method.startswith(("ngram", "suffix"))


def _read_keepset(path: str, vllm_config: Any, draft: Any) -> tuple[int, ...]:
    target = vllm_config.model_config
    has_own_tokenizer = getattr(vllm_config.speculative_config, "use_heterogeneous_vocab", False)
    name, revision = (
        (draft.model, draft.revision) if has_own_tokenizer else (target.tokenizer, target.tokenizer_revision)
    )
    sizes = (target.get_vocab_size(), draft.get_vocab_size())
    return read_draft_keepset(path, sizes, name, revision=revision, trust_remote_code=target.trust_remote_code)


def _describe(model: Any, vocab: int, head: Any) -> DraftSource:
    if not is_unquantized(head) or scatter_of(head):
        raise NoGain("its head is quantized or already pruned")
    rows = torch.tensor(tokens_of(head), dtype=torch.int64, device="cpu")
    offsets = getattr(model, "draft_id_to_target_id", None)  # EAGLE-3's d2t.
    if offsets is not None and len(offsets) == head.org_vocab_size:
        rows = rows + offsets.detach().cpu()[rows]
    elif head.org_vocab_size < vocab:
        raise NoGain(f"nothing says which tokens its {head.org_vocab_size} rows stand for")
    return DraftSource(lambda: head.weight, rows, functools.partial(_product_with, head.quant_method))


def _product_with(method: Any, rows: Tensor) -> Product:
    """vLLM's own matrix product for `rows`. On a CPU, vLLM first repacks the weight."""
    layer = nn.Module()
    layer.weight = nn.Parameter(rows, requires_grad=False)
    if rows.is_cpu:
        from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

        dispatch_cpu_unquantized_gemm(layer, remove_weight=False)
    return functools.partial(method.apply, layer)
