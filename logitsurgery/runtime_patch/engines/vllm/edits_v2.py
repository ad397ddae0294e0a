"""Runs the masks, biases and penalties of vLLM's V2 model runner on a probe, for the requests that have any."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.engines.vllm.requests import changes_logits, has_penalty
from logitsurgery.runtime_patch.heads.plan import Edits, mark_tokens, to_device
from logitsurgery.runtime_patch.kernels.sampling import Sampling


def edits_of(
    runner: Any, batch: Any, grammar_output: Any, samplings: list[Sampling], settings_at: Callable[[int], Any]
) -> Edits | None:
    """The step's masks, biases and penalties, or None. `settings_at` maps a batch position to `SamplingParams`."""
    masks_all = getattr(runner, "masked_token_ids", None) is not None
    with_grammar = set(grammar_output.structured_output_request_ids) if grammar_output else ()
    edited = [at for at, one in enumerate(samplings) if masks_all or one.edits or batch.req_ids[at] in with_grammar]
    if not edited:
        return None
    starts = batch.cu_num_logits_np.tolist()
    states = [state for at in edited for state in range(starts[at], starts[at + 1])]
    requests = [(samplings[at], settings_at(at)) for at in edited]
    # A step that turns out dense does not pay for the copy.
    some = functools.cache(lambda: batch if len(edited) == batch.num_reqs else _only(batch, edited, states))
    mark = (lambda probe: _mark(runner, some(), requests, probe)) if any(map(changes_logits, samplings)) else None
    return Edits(tuple(states), runner.vocab_size, lambda probe: _apply(runner, some(), grammar_output, probe), mark)


def _mark(runner: Any, batch: Any, requests: list[tuple[Sampling, Any]], probe: Tensor) -> None:
    """Write NaN into the probe for each token that a bias or penalty changes.

    Only for a step with no drafts, in which each request has one state. See `Edits.mark`.
    """
    mark_tokens(
        probe, [(row, list(params.logit_bias)) for row, (_, params) in enumerate(requests) if params.logit_bias]
    )
    # Only the device has a request's tokens. The host's length may be too high, which only marks extra tokens.
    prompt_lengths, lengths, spans = runner.req_states.prompt_len.np, batch.seq_lens_cpu_upper_bound.tolist(), []
    all_tokens = runner.req_states.all_token_ids.gpu
    for row, ((sampling, _), slot) in enumerate(zip(requests, batch.idx_mapping_np.tolist(), strict=True)):
        if has_penalty(sampling):
            last = min(max(lengths[row], prompt_lengths[slot]), all_tokens.shape[1]) - 1
            spans.append((row, slot, 0 if "repetition_penalty" in sampling.edits else prompt_lengths[slot], last))
    if spans:
        rows, slots, firsts, lasts = to_device(torch.tensor(spans, device="cpu"), probe.device).split(1, 1)
        longest = max(last - first for _, _, first, last in spans) + 1
        places = (firsts + torch.arange(max(1, longest), device=probe.device)).minimum(lasts)
        tokens = all_tokens[slots, places].clamp(0, probe.shape[1] - 1)
        probe.view(-1).index_fill_(0, (rows * probe.shape[1] + tokens).view(-1), torch.nan)


def _apply(runner: Any, batch: Any, grammar_output: Any, probe: Tensor) -> Tensor:
    from vllm.v1.worker.gpu.sample.sampler import LogitsContext

    if (masked := getattr(runner, "masked_token_ids", None)) is not None:
        probe.index_fill_(-1, masked, -torch.inf)
    if grammar_output is not None:
        _apply_grammar(runner.structured_outputs_worker.mask_stride, batch, grammar_output, probe)
    context = LogitsContext(
        expanded_idx_mapping=batch.expanded_idx_mapping,
        idx_mapping=batch.idx_mapping,
        idx_mapping_np=batch.idx_mapping_np,
        expanded_local_pos=batch.expanded_local_pos,
        input_ids=batch.input_ids[batch.logits_indices],
        pos=batch.positions[batch.logits_indices],
        seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
    )
    for processor in runner.sampler.logits_processors:
        probe = processor.apply(probe, context)
    return probe


def _apply_grammar(stride: int, batch: Any, grammar_output: Any, probe: Tensor) -> None:
    """Apply the grammar masks to the probe. vLLM's method would recompile its kernel, and take a buffer in use."""
    names, starts = grammar_output.structured_output_request_ids, batch.cu_num_logits_np.tolist()
    masks, first = torch.from_numpy(grammar_output.grammar_bitmask), 0
    # vLLM 0.36 gives each request `stride` masks. 0.32 gives one mask for each state.
    is_strided = len(masks) == stride * len(names)
    words = masks.new_full((len(probe), masks.shape[1]), -1)
    for at in map(batch.req_ids.index, names):
        count = starts[at + 1] - starts[at]
        words[starts[at] : starts[at + 1]] = masks[first : first + count]
        first += stride if is_strided else count
    if first != len(masks):
        raise ValueError("The grammar's masks are laid out in a new way.")
    bits = to_device(words, probe.device)[:, :, None] >> torch.arange(32, dtype=words.dtype, device=probe.device)
    probe.masked_fill_(bits.flatten(1)[:, : probe.shape[1]] & 1 == 0, -torch.inf)


def _only(batch: Any, requests: list[int], states: list[int]) -> Any:
    """A copy of an `InputBatch` in which the fields that this module reads hold only `requests` and their `states`."""
    counts = (batch.cu_num_logits_np[1:] - batch.cu_num_logits_np[:-1])[requests]
    on_device = to_device(torch.tensor([*requests, *states], device="cpu"), batch.idx_mapping.device)
    request_index, state_index = on_device.split([len(requests), len(states)])

    some = copy.copy(batch)
    some.req_ids = [batch.req_ids[at] for at in requests]
    some.cu_num_logits_np = torch.tensor([0, *itertools.accumulate(counts.tolist())], device="cpu").numpy()
    some.idx_mapping, some.idx_mapping_np = batch.idx_mapping[request_index], batch.idx_mapping_np[requests]
    some.seq_lens_cpu_upper_bound = batch.seq_lens_cpu_upper_bound[requests]
    some.expanded_idx_mapping = batch.expanded_idx_mapping[state_index]
    some.expanded_local_pos = batch.expanded_local_pos[state_index]
    some.logits_indices = batch.logits_indices[state_index]
    return some
