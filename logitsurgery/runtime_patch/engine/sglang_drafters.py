"""A drafter in SGLang. Most reach their head through `_compute_lm_head`. DFlash multiplies by it itself."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from logitsurgery.runtime_patch.engine import sglang_steps
from logitsurgery.runtime_patch.engine.drafters import LOG, Drafter
from logitsurgery.runtime_patch.engine.hooks import Hook, Original, install, missing
from logitsurgery.runtime_patch.engine.sglang_rescue import is_plain, rescue_on, tokens_of
from logitsurgery.runtime_patch.heads.demand import LARGEST_TOP_K, TOLERANCE, Need
from logitsurgery.runtime_patch.heads.dense import NoGain
from logitsurgery.runtime_patch.heads.draft import DraftSource, Product, draft_keepset_path, read_draft_keepset

_DFLASH = "sglang.srt.speculative.dflash_worker_v2"


def keep_ids_for(target: Any, draft: Any) -> tuple[int, ...] | None:
    """The draft keepset, if there is one. The arguments are the two models' configs."""
    from sglang.srt.runtime_context import get_model, get_serving

    path = draft_keepset_path(target.hf_config)
    if path is None:
        return None
    access = {"revision": target.revision, "trust_remote_code": get_model().trust_remote_code}
    tokenizer = get_serving().tokenizer_path or target.model_path
    keep_ids = read_draft_keepset(path, (target.vocab_size, draft.vocab_size), tokenizer, **access)
    try:
        sglang_steps.watch_steps()
    except NoGain as reason:  # Old rows can only lose drafts, so this is no reason to do without them.
        LOG.warning("logitsurgery: the drafter's short head will not follow weight updates, because %s.", reason)
    return keep_ids


def attach(model: Any, model_config: Any, keep_ids: tuple[int, ...] | None) -> None:
    from sglang.srt.layers.logits_processor import LogitsProcessor
    from sglang.srt.runtime_context import get_spec

    # A tree of drafts is chosen by the probabilities of its branches. A greedy chain needs only the best token.
    spec = get_spec()
    branches = min(spec.speculative_eagle_topk or 1, LARGEST_TOP_K)
    need = Need(branches, 1.0, TOLERANCE) if branches > 1 or spec.speculative_use_rejection_sampling else Need(1)
    describe = functools.partial(_describe, model, model_config.vocab_size)
    model.logitsurgery_drafter = Drafter(model_config.model_path, need, keep_ids, describe)
    for module in model.modules():
        if isinstance(module, LogitsProcessor):
            module.logitsurgery_drafter = model.logitsurgery_drafter
    if str(spec.speculative_algorithm).upper() == "DFLASH":
        _watch_dflash()


def _describe(model: Any, vocab: int, head: Any) -> DraftSource:
    from sglang.srt.runtime_context import get_spec

    if not is_plain(head) or hasattr(head, "logitsurgery_marker") or hasattr(head, "apply_lora"):
        raise NoGain("its head is quantized, already pruned, or under a LoRA adapter")
    if get_spec().speculative_token_map:
        raise NoGain("--speculative-token-map has already shortened it")
    rows = torch.tensor(tokens_of(head, vocab), dtype=torch.int64, device="cpu")
    tokens = getattr(model, "hot_token_id", None)  # This comes from EAGLE-3's d2t.
    if len(rows) > len(head.weight) or (tokens is None and getattr(head, "org_vocab_size", vocab) < vocab):
        raise NoGain("nothing says which tokens its rows stand for")
    return DraftSource(lambda: head.weight, rows if tokens is None else tokens.cpu()[rows], _product_with)


def _product_with(rows: Tensor) -> Product:
    return lambda states, bias: F.linear(states, rows, bias)


def _watch_dflash() -> None:
    worker = f"{_DFLASH}:DFlashWorkerV2"
    hooks: list[Hook] = [
        (worker, "_greedy_sample_from_vocab_parallel_head", _dflash_eagerly, ("hidden_states", "lm_head")),
        (worker, "_maybe_build_draft_sampler", _note_dflash_sampler, ()),
        (f"{_DFLASH}:_DflashDraftSampler", "__call__", _dflash_in_graph, ("hidden_states",)),
    ]
    if missing(hooks):
        LOG.warning(
            "logitsurgery: DFlash keeps its own head, because SGLang has changed %s.", ", ".join(missing(hooks))
        )
    else:
        install(hooks)


def _can_draft_with(head: Any) -> bool:
    """The answer is the same on every rank, so all of them make the same collective calls."""
    return is_plain(head) and not getattr(getattr(head, "shard_indices", None), "num_added_elements", 0)


def _dflash_eagerly(original: Original, worker: Any, *, hidden_states: Tensor, lm_head: Any, **kwargs: Any) -> Tensor:
    drafter = getattr(worker.draft_model, "logitsurgery_drafter", None)
    if drafter is None or not hidden_states.numel() or not _can_draft_with(lm_head):
        return original(worker, hidden_states=hidden_states, lm_head=lm_head, **kwargs)
    return best_tokens(drafter, lm_head, hidden_states)


def _note_dflash_sampler(original: Original, worker: Any) -> Any:
    sampler, drafter = original(worker), getattr(worker.draft_model, "logitsurgery_drafter", None)
    if type(sampler).__name__ == "_DflashDraftSampler" and drafter and _can_draft_with(worker._sampling_lm_head):
        sampler.logitsurgery_drafting = (drafter, worker._sampling_lm_head)
    return sampler


def _dflash_in_graph(original: Original, sampler: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> None:
    if not hasattr(sampler, "logitsurgery_drafting"):
        return original(sampler, hidden_states, *args, **kwargs)
    # The first state of each block is that of the token which the target gave.
    states = hidden_states.unflatten(0, (-1, sampler.block_size))[:, 1:].flatten(0, 1)
    drafter, head = sampler.logitsurgery_drafting
    sampler.out[: len(states)].copy_(best_tokens(drafter, head, states))
    return None


def best_tokens(drafter: Drafter, head: Any, states: Tensor) -> Tensor:
    """[M] each state's best token over all ranks: from the short head, the screen or the dense product."""
    from sglang.srt.runtime_context import get_parallel

    states, rescue = states.to(head.weight.dtype), rescue_on(head)
    logits = drafter.short_logits(head, states, None)
    if logits is None and rescue is not None:
        logits = rescue(states, drafter.demand())
    if logits is None:
        logits = F.linear(states, head.weight)
    tokens = tokens_of(head, getattr(head, "org_vocab_size", len(head.weight)))
    best, rows = logits[:, : len(tokens)].max(1)
    if getattr(head, "tp_size", 1) == 1:
        return rows + tokens.start
    # fp32 holds any token id exactly, so one gather carries both.
    pairs = get_parallel().tp_group.all_gather(torch.stack([best.float(), (rows + tokens.start).float()], 1), dim=1)
    return pairs[:, 1::2].gather(1, pairs[:, 0::2].argmax(1, keepdim=True))[:, 0].long()
