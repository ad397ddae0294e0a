"""A drafter in SGLang. Most reach their head through `_compute_lm_head`. DFlash multiplies by the head itself."""

import functools
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from logitsurgery.runtime_patch.engines.common.drafters import Drafter, keeps_own_head
from logitsurgery.runtime_patch.engines.common.hooks import Original, install
from logitsurgery.runtime_patch.engines.common.layers import is_unquantized, tokens_of
from logitsurgery.runtime_patch.engines.common.state import HeadState, scatter_of, state_of
from logitsurgery.runtime_patch.engines.sglang import contract, updates
from logitsurgery.runtime_patch.engines.sglang.limits import algorithm
from logitsurgery.runtime_patch.engines.sglang.rescue import logits_for
from logitsurgery.runtime_patch.heads.dense import NoGain
from logitsurgery.runtime_patch.heads.draft import DraftSource, Product, draft_keepset_path, read_draft_keepset

# DFlash's sampler for CUDA graphs is given only a weight, so each sampler's drafter state and head are kept here.
_DFLASH_SAMPLERS: "weakref.WeakKeyDictionary[Any, tuple[HeadState, Any]]" = weakref.WeakKeyDictionary()


def attach(state: HeadState, model: Any, model_config: Any, target: HeadState, target_config: Any) -> None:
    """Prepare a drafter that has a draft keepset, or a screen that it could use. Any other drafter is left alone."""
    from sglang.srt.layers.logits_processor import LogitsProcessor

    path = draft_keepset_path(target_config.hf_config)
    if not (path or target.rescue or state.choice.rescue):
        return
    breach = contract.SGLANG.breach(contract.DRAFTERS)
    breach = breach or contract.SGLANG.breach(contract.DFLASH if algorithm() == "DFLASH" else ())
    if breach:
        keeps_own_head(state.choice.name, breach)
        if target.rescue and target.rescue.head:
            target.rescue.release("its drafter can't use the screen")
        return
    keep_ids = _read_keepset(path, target_config, model_config) if path else None
    describe = functools.partial(_describe, model, model_config.vocab_size)
    state.drafter = Drafter(state.choice.name, _is_greedy(), keep_ids, describe)
    if target.rescue and not _is_greedy():
        target.rescue.release("its drafts depend on the whole distribution, and SGLang verifies with the dense product")
    if algorithm() != "STANDALONE":  # Any other drafter is handed its target's weight.
        state.rescue = target.rescue
    state.bind(model, *(module for module in model.modules() if isinstance(module, LogitsProcessor)))
    updates.watch(model)
    if algorithm() == "DFLASH":
        install(
            {
                contract.DFLASH_EAGER: _dflash_eagerly,
                contract.DFLASH_BUILD_SAMPLER: _note_dflash_sampler,
                contract.DFLASH_IN_GRAPH: _dflash_in_graph,
            }
        )


def has_draft_head() -> bool:
    return algorithm() not in ("NONE", "NGRAM")


def needs_own_screen(state: HeadState) -> bool:
    """Whether to build a screen for a drafter. Only a standalone drafter keeps the head that it loads."""
    return state.drafter is not None and state.drafter.could_use_screen and algorithm() == "STANDALONE"


def _is_greedy() -> bool:
    """Whether drafting needs only the best token. A tree of drafts or rejection sampling reads probabilities."""
    from sglang.srt.runtime_context import get_spec

    return (get_spec().speculative_eagle_topk or 1) == 1 and not get_spec().speculative_use_rejection_sampling


def _read_keepset(path: str, target: Any, draft: Any) -> tuple[int, ...]:
    """The ids of the draft keepset. `target` and `draft` are the two models' configs."""
    from sglang.srt.runtime_context import get_model, get_serving

    access = {"revision": target.revision, "trust_remote_code": get_model().trust_remote_code}
    tokenizer = get_serving().tokenizer_path or target.model_path
    return read_draft_keepset(path, (target.vocab_size, draft.vocab_size), tokenizer, **access)


def _describe(model: Any, vocab: int, head: Any) -> DraftSource:
    from sglang.srt.runtime_context import get_spec

    if not is_unquantized(head) or scatter_of(head):
        raise NoGain("its head is quantized or already pruned")
    if get_spec().speculative_token_map:
        raise NoGain("--speculative-token-map has already shortened it")
    rows = torch.tensor(tokens_of(head, vocab), dtype=torch.int64, device="cpu")
    tokens = getattr(model, "hot_token_id", None)  # From EAGLE-3's d2t.
    if len(rows) > len(head.weight) or (tokens is None and getattr(head, "org_vocab_size", vocab) < vocab):
        raise NoGain("nothing says which tokens its rows stand for")
    return DraftSource(lambda: head.weight, rows if tokens is None else tokens.cpu()[rows], _product_with)


def _product_with(rows: Tensor) -> Product:
    return lambda states, bias: F.linear(states, rows, bias)


def _dflash_state(worker: Any, head: Any) -> HeadState | None:
    """The DFlash drafter's state, or None if SGLang must pick the drafts itself.

    The answer is the same on every rank, so all ranks make the same collective calls.
    """
    state = state_of(worker.draft_model)
    has_added_tokens = getattr(getattr(head, "shard_indices", None), "num_added_elements", 0)
    return state if state and state.drafter and is_unquantized(head) and not has_added_tokens else None


def _dflash_eagerly(original: Original, worker: Any, *, hidden_states: Tensor, lm_head: Any, **kwargs: Any) -> Tensor:
    state = _dflash_state(worker, lm_head)
    if state is None or not hidden_states.numel():
        return original(worker, hidden_states=hidden_states, lm_head=lm_head, **kwargs)
    return best_tokens(state, lm_head, hidden_states)


def _note_dflash_sampler(original: Original, worker: Any) -> Any:
    sampler = original(worker)
    if type(sampler).__name__ == "_DflashDraftSampler" and (state := _dflash_state(worker, worker._sampling_lm_head)):
        _DFLASH_SAMPLERS[sampler] = (state, worker._sampling_lm_head)
    return sampler


def _dflash_in_graph(original: Original, sampler: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> None:
    if sampler not in _DFLASH_SAMPLERS:
        return original(sampler, hidden_states, *args, **kwargs)
    # Each block's first state belongs to the token that the target gave, and is skipped.
    states = hidden_states.unflatten(0, (-1, sampler.block_size))[:, 1:].flatten(0, 1)
    sampler.out[: len(states)].copy_(best_tokens(*_DFLASH_SAMPLERS[sampler], states))
    return None


def best_tokens(state: HeadState, head: Any, states: Tensor) -> Tensor:
    """Each state's best token over all ranks, [M], from the pruned head, the screen or the dense product."""
    from sglang.srt.runtime_context import get_parallel

    states = states.to(head.weight.dtype)
    logits = logits_for(state, head, states, None)
    if logits is None:
        logits = F.linear(states, head.weight)
    tokens = tokens_of(head, getattr(head, "org_vocab_size", len(head.weight)))
    best, rows = logits[:, : len(tokens)].max(1)
    if getattr(head, "tp_size", 1) == 1:
        return rows + tokens.start
    # fp32 holds any token id exactly, so one gather carries both.
    pairs = get_parallel().tp_group.all_gather(torch.stack([best.float(), (rows + tokens.start).float()], 1), dim=1)
    return pairs[:, 1::2].gather(1, pairs[:, 0::2].argmax(1, keepdim=True))[:, 0].long()
