"""A drafter in vLLM: MTP, EAGLE, DFlash or a separate model. `vllm_rescue.apply_head` asks it for its logits."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from logitsurgery.runtime_patch.engine import vllm_steps
from logitsurgery.runtime_patch.engine.drafters import LOG, Drafter
from logitsurgery.runtime_patch.engine.vllm_rescue import is_plain, tokens_of
from logitsurgery.runtime_patch.format.marker import DEFAULT_EXACT_TOP
from logitsurgery.runtime_patch.heads.demand import TOLERANCE, Need
from logitsurgery.runtime_patch.heads.dense import NoGain
from logitsurgery.runtime_patch.heads.draft import (
    VARIABLE,
    DraftSource,
    Product,
    draft_keepset_path,
    read_draft_keepset,
)


def attach(model: Any, vllm_config: Any, model_config: Any) -> Drafter:
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    is_greedy = getattr(vllm_config.speculative_config, "draft_sample_method", None) == "greedy"
    need = Need(1) if is_greedy else Need(DEFAULT_EXACT_TOP, 1.0, TOLERANCE)
    describe = functools.partial(_describe, model, model_config.get_vocab_size())
    drafter = Drafter(model_config.model, need, _keep_ids(vllm_config, model_config), describe)
    for module in model.modules():
        if isinstance(module, LogitsProcessor):
            module.logitsurgery_drafter = drafter
    return drafter


def warn_if_unused(vllm_config: Any) -> None:
    """Call this for the target."""
    method = getattr(vllm_config.speculative_config, "method", "ngram")
    if draft_keepset_path(vllm_config.model_config.hf_config) and method.startswith(("ngram", "suffix")):
        LOG.warning("logitsurgery: %s has no effect, because no model drafts for this one.", VARIABLE)


def _keep_ids(vllm_config: Any, draft: Any) -> tuple[int, ...] | None:
    target = vllm_config.model_config
    path = draft_keepset_path(target.hf_config)
    if path is None:
        return None
    has_own_tokenizer = getattr(vllm_config.speculative_config, "use_heterogeneous_vocab", False)
    name, revision = (
        (draft.model, draft.revision) if has_own_tokenizer else (target.tokenizer, target.tokenizer_revision)
    )
    sizes = (target.get_vocab_size(), draft.get_vocab_size())
    keep_ids = read_draft_keepset(path, sizes, name, revision=revision, trust_remote_code=target.trust_remote_code)
    try:
        vllm_steps.watch_steps(vllm_config)
    except NoGain as reason:  # Old rows can only lose drafts, so this is no reason to do without them.
        LOG.warning("logitsurgery: the drafter's short head will not follow weight updates, because %s.", reason)
    return keep_ids


def _describe(model: Any, vocab: int, head: Any) -> DraftSource:
    if not is_plain(head) or hasattr(head, "logitsurgery_marker"):
        raise NoGain("its head is quantized or already pruned")
    rows = torch.tensor(tokens_of(head), dtype=torch.int64, device="cpu")
    offsets = getattr(model, "draft_id_to_target_id", None)  # This is EAGLE-3's d2t.
    if offsets is not None and len(offsets) == head.org_vocab_size:
        rows = rows + offsets.detach().cpu()[rows]
    elif head.org_vocab_size < vocab:
        raise NoGain(f"nothing says which tokens its {head.org_vocab_size} rows stand for")
    return DraftSource(lambda: head.weight, rows, functools.partial(_product_with, head.quant_method))


def _product_with(method: Any, rows: Tensor) -> Product:
    """vLLM's own product, which on a CPU repacks the weight."""
    layer = nn.Module()
    layer.weight = nn.Parameter(rows, requires_grad=False)
    if rows.is_cpu:
        from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

        dispatch_cpu_unquantized_gemm(layer, remove_weight=False)
    return functools.partial(method.apply, layer)
