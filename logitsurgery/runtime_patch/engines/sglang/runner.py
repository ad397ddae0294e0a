"""Tells the rescued head what each of SGLang's steps will do with its logits.

SGLang runs the head inside its decode graph, before the step's masks exist, and a graph can't change with the requests.
So in a decode step the head is postponed (see `postponing.py`), and runs just before the sampler. If it draws the
tokens, SGLang's edits and sampler are skipped. In a prefill the head runs in place, and uses the screen only if each
request has no edit and reads only its top k. With speculation the target's steps are all dense.
"""

import copy
import functools
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.engines.common.foreign_code import CodePath, Stage
from logitsurgery.runtime_patch.engines.common.hooks import Original, install, setting
from logitsurgery.runtime_patch.engines.common.rescue import PLAN, UNKNOWN_CALLER, audit_tokens, drawn_tokens
from logitsurgery.runtime_patch.engines.common.state import HeadState, planner_of
from logitsurgery.runtime_patch.engines.common.steps import or_dense
from logitsurgery.runtime_patch.engines.sglang import contract
from logitsurgery.runtime_patch.engines.sglang.contract import SGLANG
from logitsurgery.runtime_patch.engines.sglang.postponing import Planner, finish, hide_states, is_unfinished
from logitsurgery.runtime_patch.engines.sglang.requests import sampling_of
from logitsurgery.runtime_patch.engines.sglang.rescue import head_stages
from logitsurgery.runtime_patch.heads.plan import Edits, Plan, to_device
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.heads.rescued import TOO_MANY_STATES
from logitsurgery.runtime_patch.kernels.noise import Noise, NoiseKind, random_noise
from logitsurgery.runtime_patch.kernels.sampling import Sampling
from logitsurgery.runtime_patch.kernels.torch_generator import default_generator

# The requests of the step that is running, or the reason why that step is dense.
_REQUESTS: ContextVar[list[Sampling] | Dense] = ContextVar("logitsurgery_requests", default=UNKNOWN_CALLER)
_MASK_IN_PREFILL = Dense(Reason.REQUEST, "its mask or penalty does not exist yet when a prefill runs the head")


def attach(state: HeadState, runner: Any) -> None:
    """Hook the model runner. Every rank must call this before any graph is captured, even a rank with no screen."""
    from sglang.srt.runtime_context import get_parallel, get_spec

    if get_spec().speculative_algorithm is not None or not get_parallel().pp_group.is_last_rank:
        return
    rescue, group = state.rescue, get_parallel().tp_group
    largest = torch.tensor([min(rescue.head.largest_batch, 2**31) if rescue and rescue.head else 0], device="cpu")
    if group.world_size > 1:
        torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MIN, group.cpu_group)
    if rescue is None or rescue.head is None:
        return
    if not largest:
        rescue.release("another rank has no screen, and every rank must run its head at the same point of a step")
        return
    read = functools.partial(sampling_of, runner.model_config.vocab_size)
    planner = state.planner = Planner(
        rescue, CodePath(SGLANG.packages, _stages), read, is_one_rank=group.world_size == 1
    )
    planner.largest_batch = int(largest)
    above_head = CodePath(SGLANG.packages, _stages_above_head)
    planner.foreign_code_above_head = functools.partial(above_head.foreign_code, runner)
    install({contract.GENERATE: _generate, contract.FORWARD: _forward, contract.SAMPLE: _sample})
    install({contract.APPLY_EDITS: _apply_edits_once, contract.DRAW: _draw})


def _stages_above_head(runner: Any) -> list[Stage]:
    return [(runner, "forward"), *head_stages(runner.model)]


def _stages(worker: Any) -> list[Stage]:
    runner = worker.model_runner
    pipeline = runner.sampling_pipeline
    sampling = [(runner, "sample"), (pipeline, "sample"), (pipeline.sampler, "forward")]
    return [(worker, "forward_batch_generation"), *_stages_above_head(runner), *sampling]


def _generate(original: Original, worker: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    planner = planner_of(worker.model_runner.model)
    if planner is None or batch is None:
        return original(worker, batch, *args, **kwargs)
    with setting(_REQUESTS, or_dense(read_batch, planner, worker, batch)):
        return original(worker, batch, *args, **kwargs)


def read_batch(planner: Planner, worker: Any, batch: Any) -> list[Sampling] | Dense:
    runner = worker.model_runner
    pipeline = runner.sampling_pipeline
    if pipeline.watermark is not None or runner.sampling_observer is not None or runner.forward_observer is not None:
        return Dense(Reason.SETTING, "a watermark or an observer")
    if type(pipeline.sampler).__module__ != "sglang.srt.layers.sampler":
        return Dense(Reason.SETTING, f"the sampler {type(pipeline.sampler).__name__}")
    return planner.read_batch(worker, len(batch.reqs), batch.reqs.__getitem__)


def _forward(original: Original, runner: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
    planner = planner_of(runner.model)
    if not isinstance(planner, Planner):
        return original(runner, forward_batch, *args, **kwargs)
    requests = UNKNOWN_CALLER if forward_batch.is_prefill_only else _REQUESTS.get()
    with setting(PLAN, or_dense(_plan_in_place, planner, requests, forward_batch)):
        output = original(runner, forward_batch, *args, **kwargs)
    hide_states(planner, output.logits_output)
    if is_unfinished(output.logits_output):
        if isinstance(requests, Dense):  # Something may read these logits before the sampler, or in its place.
            finish(output.logits_output, requests)
    elif output.can_run_graph and forward_batch.forward_mode.is_decode():  # The graph held the dense head.
        planner.rescue.counts.count_dense(requests if isinstance(requests, Dense) else TOO_MANY_STATES)
    return output


def _plan_in_place(planner: Planner, requests: list[Sampling] | Dense, forward_batch: Any) -> Plan | Dense:
    """The plan for a head that runs inside the forward pass, as for a prefill's last token."""
    if isinstance(requests, Dense):
        return requests
    if forward_batch.forward_mode.is_decode() or forward_batch.forward_mode.is_target_verify():
        return UNKNOWN_CALLER  # A decode step's head is postponed, and is then given its plan.
    scores_prompt = forward_batch.token_indices_to_pool, forward_batch.multi_item_delimiter_indices
    if forward_batch.return_logprob or any(indices is not None for indices in scores_prompt):
        return UNKNOWN_CALLER
    if any(sampling.edits for sampling in requests):
        return _MASK_IN_PREFILL
    return Plan(tuple(requests))


def _sample(original: Original, runner: Any, logits_output: Any, forward_batch: Any, **kwargs: Any) -> Any:
    if not is_unfinished(logits_output):
        return original(runner, logits_output, forward_batch, **kwargs)
    plan = or_dense(plan_of, planner_of(runner.model), forward_batch)
    finish(logits_output, plan)
    with setting(PLAN, plan):
        return original(runner, logits_output, forward_batch, **kwargs)


def _apply_edits_once(original: Original, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs) if drawn_tokens(PLAN.get()) is None else None


def _draw(original: Original, *args: Any, **kwargs: Any) -> Tensor:
    if (tokens := drawn_tokens(PLAN.get())) is not None:
        return tokens
    tokens = original(*args, **kwargs)
    audit_tokens(PLAN.get(), tokens)
    return tokens


def plan_of(planner: Planner, forward_batch: Any) -> Plan | Dense:
    samplings, info, positions = _REQUESTS.get(), forward_batch.sampling_info, forward_batch.positions
    if isinstance(samplings, Dense):
        return samplings
    plan, device = Plan(tuple(samplings)), positions.device
    if edited := [at for at, sampling in enumerate(samplings) if sampling.edits]:
        some = info if len(edited) == len(samplings) else _only(info, edited, device)
        apply, mark = functools.partial(_apply_edits, some), functools.partial(_mark, some)
        has_changes = info.penalties is not None or info.logit_bias is not None
        plan.edits = Edits(tuple(edited), info.vocab_size, apply, mark if has_changes else None)
    if not planner.is_one_rank:
        return plan
    if info.sampling_seeds is None:
        plan.noise, plan.is_engines_noise = functools.partial(random_noise, len(samplings), device), False
        plan.generators = [default_generator(device)]
    elif not info.facts.truncates:
        # Only without cut-offs. With any, SGLang sorts the tokens and keys a seed's noise by their rank, so its own
        # sampler must draw.
        seeds = info.sampling_seeds.contiguous()
        plan.noise = functools.partial(Noise, NoiseKind.SGLANG_MURMUR, seeds, positions.long().contiguous())
    return plan


def _mark(info: Any, probe: Tensor) -> None:
    """Write NaN into the probe for each token that a penalty or bias changes. A penalty of -inf is only a ban."""
    additive, scaling = (None, None) if info.penalties is None else info.penalties.logit_penalties()
    if additive is not None:
        probe.masked_fill_((additive != 0) & (additive > -torch.inf), torch.nan)
    if scaling is not None:
        probe.masked_fill_(scaling != 1, torch.nan)
    if info.logit_bias is not None:
        probe.view(-1).index_fill_(0, info.logit_bias.rows * probe.shape[1] + info.logit_bias.token_ids, torch.nan)


def _apply_edits(info: Any, probe: Tensor) -> Tensor:
    from sglang.srt.sampling.sampling_pipeline import _adjust_before_watermark

    _adjust_before_watermark(probe, info)
    return probe


def _only(info: Any, states: list[int], device: torch.device) -> Any:
    """A copy of a `SamplingBatchInfo` for the batch rows in `states`. No other row may have an edit."""
    some, index = copy.copy(info), to_device(torch.tensor(states, device="cpu"), device)
    if info.penalties is not None:
        built = info.penalties.logit_penalties()  # SGLang caches the tables for the sampler, which runs next.
        some.penalties = copy.copy(info.penalties)
        some.penalties._logit_penalties = tuple(None if table is None else table[index] for table in built)
    if info.grammars:
        some.grammars = [info.grammars[row] for row in states]
    if info.logit_bias is not None:
        # The clamp keeps SGLang's kernel within the probe, whatever a later release puts in `rows`.
        rows = torch.searchsorted(index, info.logit_bias.rows).clamp_(max=len(states) - 1)
        some.logit_bias = info.logit_bias._replace(rows=rows)
    return some
