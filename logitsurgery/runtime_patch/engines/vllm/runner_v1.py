"""Tells the rescued head what each step of vLLM 0.32's V1 model runner will do with its logits.

This runner computes its logits in `execute_model`, before a grammar's mask has arrived. So that call is postponed until
`sample_tokens`. Its sampler edits whole batches, so if one request has a mask or a penalty, every state is probed.
The runner's `_sample` is skipped for a step whose tokens the head has drawn.
"""

import functools
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.engines.common.foreign_code import FOREIGN_CALLER, Stage, is_called_by
from logitsurgery.runtime_patch.engines.common.hooks import Original, install, setting, wrap
from logitsurgery.runtime_patch.engines.common.rescue import PLAN, UNKNOWN_CALLER, audit_tokens, drawn_tokens
from logitsurgery.runtime_patch.engines.common.state import planner_of
from logitsurgery.runtime_patch.engines.common.steps import StepPlanner, or_dense
from logitsurgery.runtime_patch.engines.vllm import contract, updates
from logitsurgery.runtime_patch.engines.vllm.requests import GRAMMAR, adapter_on_head, changes_logits, has_penalty
from logitsurgery.runtime_patch.heads.plan import Edits, Plan, mark_tokens
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.heads.rescued import TOO_MANY_STATES
from logitsurgery.runtime_patch.kernels.noise import Noise, NoiseKind
from logitsurgery.runtime_patch.kernels.sampling import Sampling
from logitsurgery.runtime_patch.kernels.torch_generator import default_generator

TERMS = contract.V1_RUNNER
TESTED_RELEASE = (0, 32)
_RUNNERS_CALLERS = ("vllm.v1.worker.gpu_worker", "vllm.v1.executor")
_BUILT_IN_PROCESSORS = "vllm.v1.sample.logits_processor.builtin"
_POSTPONING: ContextVar[bool] = ContextVar("logitsurgery_postponing", default=False)
# The plan of the step being sampled. `PLAN` can't hold it, since the same call also scores prompts.
_SAMPLED_PLAN: ContextVar[Plan | Dense] = ContextVar("logitsurgery_sampled_plan", default=UNKNOWN_CALLER)
_POSTPONED = torch.empty(0)  # A placeholder for postponed logits. Sampling from it fails.


def watch_steps(model: Any) -> None:
    """Hook the runner.

    A rank with no screen postpones too, or the ranks would gather their logits at different times.
    """
    install(
        {
            contract.V1_EXECUTE_MODEL: _execute_model,
            contract.V1_SAMPLE_TOKENS: _sample_tokens,
            contract.V1_SAMPLE: _sample,
        }
    )
    wrap(model, "compute_logits", _compute_logits)


def sampler_stages(runner: Any) -> list[Stage]:
    stages = [(runner, "sample_tokens"), (runner.sampler, "forward"), (runner.sampler.topk_topp_sampler, "forward")]
    stages += [(processor, "apply") for processor in _processors(runner)]
    if getattr(runner, "rejection_sampler", None) is not None:
        stages.append((runner.rejection_sampler, "forward"))
    return stages


def _processors(runner: Any) -> list[Any]:
    processors = runner.input_batch.logitsprocs
    return processors.argmax_invariant + processors.non_argmax_invariant


def _execute_model(original: Original, runner: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
    updates.before_step(scheduler_output)
    with setting(_POSTPONING, not runner.broadcast_pp_output):
        return original(runner, scheduler_output, *args, **kwargs)


def _compute_logits(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Postpone the head if the runner itself calls it. Any other caller may read the logits at once."""
    if not _POSTPONING.get():
        return original(*args, **kwargs)
    if is_called_by(_RUNNERS_CALLERS, contract.VLLM.packages):
        return _POSTPONED
    with setting(PLAN, FOREIGN_CALLER):
        return original(*args, **kwargs)


def _sample_tokens(original: Original, runner: Any, grammar_output: Any) -> Any:
    step = runner.execute_model_state
    if step is None or step.logits is not _POSTPONED:
        return original(runner, grammar_output)
    planner = planner_of(runner.get_model())
    plan = or_dense(plan_of, planner, runner, step, grammar_output) if planner else PLAN.get()
    with torch.inference_mode(), setting(PLAN, plan):
        runner.execute_model_state = step._replace(logits=runner.model.compute_logits(step.sample_hidden_states))
    with setting(_SAMPLED_PLAN, plan):
        return original(runner, grammar_output if drawn_tokens(plan) is None else None)


def _sample(original: Original, runner: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.v1.outputs import SamplerOutput

    if (tokens := drawn_tokens(_SAMPLED_PLAN.get())) is not None:
        runner.input_batch.update_async_output_token_ids()
        return SamplerOutput(sampled_token_ids=tokens.int()[:, None], logprobs_tensors=None)
    output = original(runner, *args, **kwargs)
    audit_tokens(_SAMPLED_PLAN.get(), output.sampled_token_ids)
    return output


def plan_of(planner: StepPlanner, runner: Any, step: Any, grammar_output: Any) -> Plan | Dense:
    states = len(step.sample_hidden_states)
    if states > planner.largest_batch:
        return TOO_MANY_STATES
    if dense := _dense_setting(runner) or adapter_on_head(runner):
        return dense
    batch, drafts = runner.input_batch, step.spec_decode_metadata
    requests = [runner.requests[name] for name in batch.req_ids]
    samplings = planner.read_batch(runner, len(requests), lambda at: requests[at].sampling_params)
    if isinstance(samplings, Dense):
        return samplings
    edit_names = {name for sampling in samplings for name in sampling.edits}
    if drafts and edit_names - {GRAMMAR}:
        return Dense(Reason.REQUEST, "the V1 rejection sampler applies masks and penalties with code of its own")
    counts = drafts.num_draft_tokens if drafts else [0] * len(samplings)
    plan = Plan(tuple(sampling for sampling, count in zip(samplings, counts, strict=True) for _ in range(count + 1)))
    if edit_names or grammar_output is not None:
        mark = functools.partial(_mark, batch, requests, samplings) if any(map(changes_logits, samplings)) else None
        apply = functools.partial(_apply_edits, runner, step, grammar_output)
        plan.edits = Edits(tuple(range(states)), batch.vocab_size, apply, mark)
    if planner.is_one_rank and not drafts and not runner.sampler.use_fp64_gumbel:
        _add_noise(plan, runner)
    return plan


def _add_noise(plan: Plan, runner: Any) -> None:
    """Give the plan vLLM's noise. vLLM advances every request's generator, even for a greedy request."""
    batch, device, generators = len(plan.samplings), runner.device, runner.input_batch.sampling_metadata.generators
    method = runner.sampler.topk_topp_sampler.forward.__name__

    def seeds_of_cpu() -> Noise:
        seeds = torch.randint(2**31, (batch,), device=device)
        for at, generator in generators.items():
            seeds[at : at + 1].random_(2**31, generator=generator)
        return Noise(NoiseKind.SPLITMIX, seeds)

    def exponentials() -> Noise:
        values = torch.empty((batch, runner.input_batch.vocab_size), dtype=torch.float32, device=device)
        if len(generators) < batch:
            values.exponential_()
        for at, generator in generators.items():
            values[at].exponential_(generator=generator)
        return Noise(NoiseKind.EXPONENTIAL, values)

    plan.noise = {"forward_cpu": seeds_of_cpu, "forward_cuda": exponentials, "forward_native": exponentials}.get(method)
    plan.generators = [default_generator(device), *generators.values()]
    plan.is_engines_noise = method != "forward_cuda" or bool(generators)  # Otherwise FlashInfer may draw.


def _dense_setting(runner: Any) -> Dense | None:
    if type(runner.sampler).__module__ != "vllm.v1.sample.sampler":
        return Dense(Reason.SETTING, f"the sampler {type(runner.sampler).__name__}")
    for processor in _processors(runner):
        if type(processor).__module__ != _BUILT_IN_PROCESSORS:
            return Dense(Reason.SETTING, f"the logits processor {type(processor).__name__}")
    return None


def _mark(batch: Any, requests: list[Any], samplings: list[Sampling], probe: Tensor) -> None:
    """Write NaN into the probe for each token that a bias or penalty changes. See `Edits.mark`."""
    batch.update_async_output_token_ids()
    changed = []
    for row, (request, sampling) in enumerate(zip(requests, samplings, strict=True)):
        if "repetition_penalty" in sampling.edits:
            # For a prompt of embeddings, vLLM penalizes whatever tokens its table held before.
            prompt = batch.sampling_metadata.prompt_token_ids[row]
            probe[row].index_fill_(0, prompt.clamp(max=probe.shape[1] - 1), torch.nan)
        if has_penalty(sampling):
            changed.append((row, request.output_token_ids))
        if "logit_bias" in sampling.edits:
            changed.append((row, list(request.sampling_params.logit_bias)))
    mark_tokens(probe, changed)


def _apply_edits(runner: Any, step: Any, grammar_output: Any, probe: Tensor) -> Tensor:
    from vllm.v1.worker.gpu_model_runner import apply_grammar_bitmask

    batch = runner.input_batch
    if grammar_output is not None:
        apply_grammar_bitmask(step.scheduler_output, grammar_output, batch, probe)
    if step.spec_decode_metadata:
        return probe
    batch.update_async_output_token_ids()
    return runner.sampler.apply_logits_processors(probe, batch.sampling_metadata, False)
