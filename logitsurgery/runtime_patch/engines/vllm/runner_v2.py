"""Tells the rescued head what each step of vLLM's V2 model runner will do with its logits.

This runner computes its logits inside `sample`, when the step's requests and grammar masks are known. For a step
whose tokens the head has drawn, the grammar's mask and the sampler's `sample` are skipped.
"""

import functools
from typing import Any

from torch import Tensor

from logitsurgery.runtime_patch.engines.common.foreign_code import Stage
from logitsurgery.runtime_patch.engines.common.hooks import Original, install, setting
from logitsurgery.runtime_patch.engines.common.rescue import PLAN, audit_tokens, drawn_tokens
from logitsurgery.runtime_patch.engines.common.state import planner_of
from logitsurgery.runtime_patch.engines.common.steps import StepPlanner, or_dense
from logitsurgery.runtime_patch.engines.vllm import contract, updates
from logitsurgery.runtime_patch.engines.vllm.edits_v2 import edits_of
from logitsurgery.runtime_patch.engines.vllm.requests import adapter_on_head
from logitsurgery.runtime_patch.heads.plan import Plan
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.heads.rescued import TOO_MANY_STATES
from logitsurgery.runtime_patch.kernels.noise import Noise, NoiseKind

TERMS = contract.V2_RUNNER
TESTED_RELEASE = (0, 36)
_SAMPLER = "vllm.v1.worker.gpu.sample.sampler"
# Edits that treat each logit on its own and keep no state, so they can run on a probe.
_BUILT_IN_PROCESSORS = ("LogitBiasState", "PenaltiesState", "BadWordsState")


def watch_steps(model: Any) -> None:
    install(
        {
            contract.V2_ADD_REQUESTS: _add_requests,
            contract.V2_SAMPLE: _sample,
            contract.V2_APPLY_GRAMMAR: _apply_grammar,
            contract.V2_DRAW: _draw,
        }
    )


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
    """Record each new request's `SamplingParams` under its slot, since the runner does not keep them."""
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
    with setting(PLAN, or_dense(plan_of, planner, runner, input_batch, grammar_output)):
        return original(runner, hidden_states, input_batch, grammar_output)


def _apply_grammar(original: Original, *args: Any, **kwargs: Any) -> None:
    if drawn_tokens(PLAN.get()) is None:
        original(*args, **kwargs)


def _draw(original: Original, sampler: Any, logits: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Return the head's tokens in place of the sampler's.

    The second result is read only for logprobs and sampling masks, whose steps are dense.
    """
    if (tokens := drawn_tokens(PLAN.get())) is not None:
        return tokens, logits
    tokens, processed_logits = original(sampler, logits, *args, **kwargs)
    audit_tokens(PLAN.get(), tokens)
    return tokens, processed_logits


def plan_of(planner: StepPlanner, runner: Any, batch: Any, grammar_output: Any) -> Plan | Dense:
    starts, slots = batch.cu_num_logits_np, batch.idx_mapping_np
    if starts[-1] > planner.largest_batch:
        return TOO_MANY_STATES
    if dense := _dense_setting(runner) or adapter_on_head(runner):
        return dense
    settings_of = planner.settings_by_slot.get
    samplings = planner.read_batch(runner, batch.num_reqs, lambda at: settings_of(slots[at]))
    if isinstance(samplings, Dense):
        return samplings
    edits = edits_of(runner, batch, grammar_output, samplings, lambda at: settings_of(slots[at]))
    if batch.num_draft_tokens and runner.adaptive_verification is not None:
        # Only the device knows which request a state belongs to.
        if edits or len(set(samplings)) > 1:
            return Dense(Reason.SETTING, "adaptive verification, with edits or with requests that sample differently")
        return Plan((samplings[0],))
    counts = (starts[1:] - starts[:-1]).tolist()
    plan = Plan(tuple(sampling for sampling, count in zip(samplings, counts, strict=True) for _ in range(count)), edits)
    sampler = runner.sampler
    if planner.is_one_rank and not batch.num_draft_tokens and not sampler.use_fp64_gumbel:
        plan.noise = functools.partial(_noise, sampler, batch)
        # FlashInfer may draw for a batch in which no request has a seed.
        plan.is_engines_noise = not sampler.use_flashinfer or sampler.sampling_states.any_explicit_seed(slots)
    return plan


def _noise(sampler: Any, batch: Any) -> Noise:
    seeds = sampler.sampling_states.seeds.gpu[batch.expanded_idx_mapping]
    return Noise(NoiseKind.VLLM_MURMUR, seeds, batch.positions[batch.logits_indices])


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
