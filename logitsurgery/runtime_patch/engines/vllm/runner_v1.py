"""Tells the rescued head what each step of vLLM 0.32's V1 model runner will do with its logits.

This runner computes its logits in `execute_model`, before a grammar's mask has arrived. So that call is postponed until
`sample_tokens`. Its sampler edits whole batches, so if one request has a mask or a penalty, every state is probed.
"""

import functools
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.engines.common.foreign_code import FOREIGN_CALLER, Stage, is_called_by
from logitsurgery.runtime_patch.engines.common.hooks import Original, install, setting, wrap
from logitsurgery.runtime_patch.engines.common.rescue import DEMAND
from logitsurgery.runtime_patch.engines.common.state import planner_of
from logitsurgery.runtime_patch.engines.common.steps import TOO_MANY_STATES, StepPlanner, or_dense
from logitsurgery.runtime_patch.engines.vllm import contract, updates
from logitsurgery.runtime_patch.engines.vllm.requests import adapter_on_head
from logitsurgery.runtime_patch.heads.demand import Demand, Roles, probe_roles
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason

TERMS = contract.V1_RUNNER
_RUNNERS_CALLERS = ("vllm.v1.worker.gpu_worker", "vllm.v1.executor")
_BUILT_IN_PROCESSORS = "vllm.v1.sample.logits_processor.builtin"
_POSTPONING: ContextVar[bool] = ContextVar("logitsurgery_postponing", default=False)
_POSTPONED = torch.empty(0)  # Stands in for the logits. Nothing can be sampled from it.


def watch_steps(model: Any) -> None:
    """A rank whose screen loses its timing postpones too, or the ranks would gather their logits at different times."""
    install({contract.V1_EXECUTE_MODEL: _execute_model, contract.V1_SAMPLE_TOKENS: _sample_tokens})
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
    """A hook on the model's body, or a wrapper round `execute_model`, may read the logits at once."""
    if not _POSTPONING.get():
        return original(*args, **kwargs)
    if is_called_by(_RUNNERS_CALLERS, contract.VLLM.packages):
        return _POSTPONED
    with setting(DEMAND, FOREIGN_CALLER):
        return original(*args, **kwargs)


def _sample_tokens(original: Original, runner: Any, grammar_output: Any) -> Any:
    step = runner.execute_model_state
    if step is not None and step.logits is _POSTPONED:
        planner = planner_of(runner.get_model())
        demand = or_dense(demand_of, planner, runner, step, grammar_output) if planner else DEMAND.get()
        with torch.inference_mode(), setting(DEMAND, demand):
            logits = runner.model.compute_logits(step.sample_hidden_states)
        runner.execute_model_state = step._replace(logits=logits)
    return original(runner, grammar_output)


def demand_of(planner: StepPlanner, runner: Any, step: Any, grammar_output: Any) -> Demand | Dense:
    if len(step.sample_hidden_states) > planner.largest_batch:
        return TOO_MANY_STATES
    if dense := _dense_setting(runner) or adapter_on_head(runner):
        return dense
    names = runner.input_batch.req_ids
    requests = planner.read_batch(runner, len(names), lambda at: runner.requests[names[at]].sampling_params)
    if isinstance(requests, Dense):
        return requests
    edits = [one.sampling for one in requests if one.sampling.edits]
    if step.spec_decode_metadata and not all(sampling.grammar_only for sampling in edits):
        return Dense(Reason.REQUEST, "the V1 rejection sampler applies masks and penalties with code of its own")
    drafts = step.spec_decode_metadata.num_draft_tokens if step.spec_decode_metadata else [0] * len(requests)
    edited = list(range(len(requests))) if edits or grammar_output is not None else []
    probe = functools.partial(_probe, runner, step, grammar_output)
    return planner.demand(requests, [count + 1 for count in drafts], edited, probe)


def _dense_setting(runner: Any) -> Dense | None:
    if type(runner.sampler).__module__ != "vllm.v1.sample.sampler":
        return Dense(Reason.SETTING, f"the sampler {type(runner.sampler).__name__}")
    for processor in _processors(runner):
        if type(processor).__module__ != _BUILT_IN_PROCESSORS:
            return Dense(Reason.SETTING, f"the logits processor {type(processor).__name__}")
    return None


def _probe(runner: Any, step: Any, grammar_output: Any, states: list[int]) -> Roles:
    from vllm.v1.worker.gpu_model_runner import apply_grammar_bitmask

    batch = runner.input_batch

    def edit(logits: Tensor) -> Tensor:
        if grammar_output is not None:
            apply_grammar_bitmask(step.scheduler_output, grammar_output, batch, logits)
        if step.spec_decode_metadata:
            return logits
        batch.update_async_output_token_ids()
        return runner.sampler.apply_logits_processors(logits, batch.sampling_metadata, False)

    return probe_roles(edit, states, batch.vocab_size, runner.device)
