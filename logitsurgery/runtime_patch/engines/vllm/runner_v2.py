"""Tells the rescued head what each step of vLLM's V2 model runner will do with its logits.

This runner computes its logits inside `sample`, when the step's requests and grammar masks are known.
"""

import copy
import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.engines.common.foreign_code import Stage
from logitsurgery.runtime_patch.engines.common.hooks import Original, install, setting
from logitsurgery.runtime_patch.engines.common.rescue import DEMAND
from logitsurgery.runtime_patch.engines.common.state import planner_of
from logitsurgery.runtime_patch.engines.common.steps import TOO_MANY_STATES, StepPlanner, or_dense, to_device
from logitsurgery.runtime_patch.engines.vllm import contract, updates
from logitsurgery.runtime_patch.engines.vllm.requests import adapter_on_head
from logitsurgery.runtime_patch.heads.demand import Demand, Roles, probe_roles
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason

TERMS = contract.V2_RUNNER
_SAMPLER = "vllm.v1.worker.gpu.sample.sampler"
# Edits that treat each logit on its own and keep no state, so they can be probed.
_BUILT_IN_PROCESSORS = ("LogitBiasState", "PenaltiesState", "BadWordsState")


def watch_steps(model: Any) -> None:
    install({contract.V2_ADD_REQUESTS: _add_requests, contract.V2_SAMPLE: _sample})


def sampler_stages(runner: Any) -> list[Stage]:
    sampler = runner.sampler
    stages = [(runner, "sample"), (runner.structured_outputs_worker, "apply_grammar_bitmask")]
    stages += [(sampler, "__call__"), (sampler, "add_request"), (sampler.thinking_budget_state, "apply")]
    stages += [(processor, "apply") for processor in sampler.logits_processors]
    stages += [(sampler.sampling_states, name) for name in ("apply_temperature", "apply_min_p", "apply_top_k_top_p")]
    if hasattr(runner.model_state, "compute_sample_logits"):
        stages.append((runner.model_state, "compute_sample_logits"))
    if runner.rejection_sampler is not None:
        stages.append((runner.rejection_sampler, "__call__"))
    return stages


def _add_requests(original: Original, runner: Any, scheduler_output: Any) -> Any:
    """The runner keeps no `SamplingParams`, so they are noted here, under each request's slot."""
    updates.before_step(scheduler_output)
    result = original(runner, scheduler_output)
    if planner := planner_of(runner.get_model()):
        for new in scheduler_output.scheduled_new_reqs:
            planner.settings_by_slot[runner.req_states.req_id_to_index.get(new.req_id)] = new.sampling_params
    return result


def _sample(original: Original, runner: Any, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
    planner = planner_of(runner.get_model())
    if planner is None:
        return original(runner, hidden_states, input_batch, grammar_output)
    with setting(DEMAND, or_dense(demand_of, planner, runner, input_batch, grammar_output)):
        return original(runner, hidden_states, input_batch, grammar_output)


def demand_of(planner: StepPlanner, runner: Any, batch: Any, grammar_output: Any) -> Demand | Dense:
    starts, slots = batch.cu_num_logits_np, batch.idx_mapping_np
    if starts[-1] > planner.largest_batch:
        return TOO_MANY_STATES
    if dense := _dense_setting(runner) or adapter_on_head(runner):
        return dense
    requests = planner.read_batch(runner, batch.num_reqs, lambda at: planner.settings_by_slot.get(slots[at]))
    if isinstance(requests, Dense):
        return requests

    with_grammar = set(grammar_output.structured_output_request_ids) if grammar_output else ()
    edited = [at for at, one in enumerate(requests) if one.sampling.edits or batch.req_ids[at] in with_grammar]
    # With adaptive verification only the device knows which request a state belongs to.
    is_adaptive = runner.adaptive_verification is not None
    if is_adaptive and len({one.need for one in requests}) > 1:
        return Dense(Reason.SETTING, "adaptive verification, with requests that sample differently")
    if getattr(runner, "masked_token_ids", None) is not None or (is_adaptive and edited):
        edited = list(range(len(requests)))
    states_each = (starts[1:] - starts[:-1]).tolist()
    if is_adaptive:
        states_each[-1] += len(batch.logits_indices) - sum(states_each)
    probe = functools.partial(_probe, runner, batch, grammar_output, edited)
    return planner.demand(requests, states_each, edited, probe)


def _dense_setting(runner: Any) -> Dense | None:
    sampler = runner.sampler
    if type(sampler).__module__ != _SAMPLER:
        return Dense(Reason.SETTING, f"the sampler {type(sampler).__name__}")
    if runner.batch_sharder is not None:
        return Dense(Reason.SETTING, "batch-sharded sampling")
    if sampler.return_sampling_mask:
        return Dense(Reason.SETTING, "return_sampling_mask")
    for processor in sampler.logits_processors:
        if type(processor).__name__ not in _BUILT_IN_PROCESSORS:
            return Dense(Reason.SETTING, f"the logits processor {type(processor).__name__}")
    return None


def _probe(runner: Any, batch: Any, grammar_output: Any, edited: list[int], states: list[int]) -> Roles:
    """Run the masks and penalties of `sample` on the states of the `edited` requests alone."""
    from vllm.v1.worker.gpu.sample.sampler import LogitsContext

    if len(edited) < batch.num_reqs:
        batch = _only(batch, edited, states)
    context = LogitsContext(
        expanded_idx_mapping=batch.expanded_idx_mapping,
        idx_mapping=batch.idx_mapping,
        idx_mapping_np=batch.idx_mapping_np,
        expanded_local_pos=batch.expanded_local_pos,
        input_ids=batch.input_ids[batch.logits_indices],
        pos=batch.positions[batch.logits_indices],
        seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
    )

    def edit(logits: Tensor) -> Tensor:
        if (masked := getattr(runner, "masked_token_ids", None)) is not None:
            logits.index_fill_(-1, masked, -torch.inf)
        if grammar_output is not None:
            names, bitmask = grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask
            runner.structured_outputs_worker.apply_grammar_bitmask(logits, batch, names, bitmask)
        for processor in runner.sampler.logits_processors:
            logits = processor.apply(logits, context)
        return logits

    return probe_roles(edit, states, runner.vocab_size, runner.device)


def _only(batch: Any, requests: list[int], states: list[int]) -> Any:
    """A copy of an `InputBatch` in which the fields that `_probe` reads hold only these requests and their states."""
    counts = (batch.cu_num_logits_np[1:] - batch.cu_num_logits_np[:-1])[requests]
    starts = [0, *itertools.accumulate(counts.tolist())]
    # The starts come first, because Triton would compile vLLM's kernel anew for a pointer that is not aligned.
    on_host = torch.tensor([*starts, *requests, *states], dtype=torch.int32, device="cpu")
    on_device = to_device(on_host, batch.idx_mapping.device)
    device_starts, request_index, state_index = on_device.split([len(starts), len(requests), len(states)])

    some = copy.copy(batch)
    some.req_ids = [batch.req_ids[at] for at in requests]
    some.cu_num_logits, some.cu_num_logits_np = device_starts, on_host[: len(starts)].numpy()
    some.idx_mapping, some.idx_mapping_np = batch.idx_mapping[request_index], batch.idx_mapping_np[requests]
    some.seq_lens_cpu_upper_bound = batch.seq_lens_cpu_upper_bound[requests]
    if batch.num_draft_tokens_per_req is not None:
        some.num_draft_tokens_per_req = batch.num_draft_tokens_per_req[requests]
    some.expanded_idx_mapping = batch.expanded_idx_mapping[state_index]
    some.expanded_local_pos = batch.expanded_local_pos[state_index]
    some.logits_indices = batch.logits_indices[state_index]
    return some
