"""Tells the rescued head what each of vLLM's steps will do with its logits.

vLLM has two model runners. The second computes its logits just before it samples. The first, which 0.32 uses on a CPU,
computes them before a grammar's mask has arrived, so that call is postponed until it has.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.engine import updates
from logitsurgery.runtime_patch.engine.hooks import Hook, Original, install, missing, setting
from logitsurgery.runtime_patch.engine.unrecognised import say_dense, unless_changed
from logitsurgery.runtime_patch.engine.vllm_requests import sampling_of
from logitsurgery.runtime_patch.engine.vllm_rescue import ASKED, POSTPONED, Phase
from logitsurgery.runtime_patch.heads.demand import Demand, Sampling, needs_of, probe_roles
from logitsurgery.runtime_patch.heads.dense import NoGain

_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_KNOWN_WORKERS = ("vllm.v1.worker.gpu_worker.Worker", "vllm.v1.worker.cpu_worker.CPUWorker")
_FIRST_RUNNER = "vllm.v1.worker.gpu_model_runner:GPUModelRunner"
_SECOND_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_SECOND_SAMPLER = "vllm.v1.worker.gpu.sample.sampler"
_EXACT_REJECTION = ("standard", "block")
_BUILT_IN_PROCESSORS = ("vllm.v1.sample.logits_processor.builtin", "vllm.v1.worker.gpu.sample.")


def watch_steps(vllm_config: Any) -> None:
    """Hook the runner that this engine uses. Raises NoGain if its steps or its weight updates can't be seen."""
    _check_sampling(vllm_config)
    hooks: list[Hook] = [
        (_FIRST_RUNNER, "execute_model", _execute_first, ("scheduler_output",)),
        (_FIRST_RUNNER, "sample_tokens", _sample_first, ("grammar_output",)),
    ]
    if getattr(vllm_config, "use_v2_model_runner", True):
        hooks = [
            (_SECOND_RUNNER, "execute_model", _execute_second, ("scheduler_output",)),
            (_SECOND_RUNNER, "sample_tokens", _densely, ()),
            (_SECOND_RUNNER, "sample", _sample_second, ("hidden_states", "input_batch", "grammar_output")),
            (f"{_SECOND_SAMPLER}:Sampler", "add_request", _note_request, ("req_idx", "sampling_params")),
        ]
    # Whatever else a step runs, such as a runner that is not known here, gets the dense product.
    hooks += [(_WORKER, "execute_model", _densely, ()), (_WORKER, "sample_tokens", _densely, ())]
    hooks += [(_WORKER, "wake_up", updates.may_discard, ())]
    for name in ("update_weights", "finish_weight_update", "reset_weights", "apply_model"):
        hooks.append((_WORKER, name, updates.may_write, ()))
    hooks.append((hooks[0][0], "reload_weights", updates.may_write, ()))
    if missing(hooks):
        raise NoGain(f"this vLLM has changed {', '.join(missing(hooks))}")
    install(hooks)


def _check_sampling(vllm_config: Any) -> None:
    from vllm.platforms import current_platform

    worker = vllm_config.parallel_config.worker_cls
    if worker not in _KNOWN_WORKERS:
        raise NoGain(f"the worker {worker} may sample in ways of its own")
    uses_third_runner = getattr(type(current_platform), "uses_standalone_cpu_model_runner", None)  # It is new in 0.35.
    if uses_third_runner and uses_third_runner() and vllm_config.use_v2_model_runner:
        raise NoGain("vLLM's standalone CPU runner samples in ways of its own")
    method = getattr(vllm_config.speculative_config, "rejection_sample_method", "standard")
    if method not in _EXACT_REJECTION:
        raise NoGain(f"the {method} rejection sampler may accept a token whose logit is an estimate")


def _rescue_of(runner: Any) -> Any:
    rescue = getattr(runner.get_model(), "logitsurgery_rescue", None)
    return rescue if rescue is not None and rescue.head is not None else None


def _before_step(scheduler_output: Any) -> None:
    starts = bool(scheduler_output.scheduled_new_reqs) and not scheduler_output.scheduled_cached_reqs.req_ids
    updates.before_step(was_idle=starts)


def _densely(original: Original, *args: Any, **kwargs: Any) -> Any:
    with setting(ASKED, Phase.DENSE):
        return original(*args, **kwargs)


def _or_dense(find_demand: Callable[..., Demand | None], *args: Any) -> Demand | Phase:
    return unless_changed("vLLM", find_demand, *args) or Phase.DENSE


def _is_recognised(runner: Any, sampler_module: str, processors: Any) -> bool:
    """Whether the logits go only to vLLM's own sampler and its own processors."""
    if type(runner.sampler).__module__ != sampler_module:
        say_dense(f"{type(runner.sampler).__name__} is not vLLM's usual sampler")
        return False
    for processor in processors:
        if not type(processor).__module__.startswith(_BUILT_IN_PROCESSORS):
            say_dense(f"the logits processor {type(processor).__name__} may lift any token")
            return False
    if runner.lora_config is None:
        return True
    adapters = runner.lora_manager._adapter_manager
    active = (adapters.get_adapter(number) for number in adapters.lora_index_to_id if number is not None)
    return not any("lm_head" in module or "embed" in module for adapter in active for module in adapter.loras)


def _execute_first(original: Original, runner: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
    _before_step(scheduler_output)
    with setting(ASKED, Phase.DENSE if runner.broadcast_pp_output else Phase.POSTPONED):
        return original(runner, scheduler_output, *args, **kwargs)


def _sample_first(original: Original, runner: Any, grammar_output: Any) -> Any:
    state = runner.execute_model_state
    if state is not None and state.logits is POSTPONED:
        with torch.inference_mode(), setting(ASKED, _or_dense(_demand_of_first, runner, state, grammar_output)):
            logits = runner.model.compute_logits(state.sample_hidden_states)
        runner.execute_model_state = state._replace(logits=logits)
    return _densely(original, runner, grammar_output)


def _sampling_of_request(request: Any, vocab: int) -> Sampling | None:
    """It is remembered on the runner's record of the request, since it is asked for at every step."""
    params, sampling = getattr(request, "logitsurgery_sampling", (None, None))
    if params is not request.sampling_params:
        sampling = sampling_of(request.sampling_params, vocab)
        request.logitsurgery_sampling = (request.sampling_params, sampling)
    return sampling


def _demand_of_first(runner: Any, state: Any, grammar_output: Any) -> Demand | None:
    batch, rescue, vocab = runner.input_batch, _rescue_of(runner), runner.input_batch.vocab_size
    if rescue is None or not _is_recognised(runner, "vllm.v1.sample.sampler", batch.logitsprocs.all):
        return None
    requests = [_sampling_of_request(runner.requests[name], vocab) for name in batch.req_ids]
    drafts = state.spec_decode_metadata.num_draft_tokens if state.spec_decode_metadata else [0] * len(requests)
    needs = needs_of(requests, [count + 1 for count in drafts], rescue.settings.exact_top)
    if needs is None or not rescue.head.screens(len(needs), needs):
        return None
    if grammar_output is None and not any(request and request.edits for request in requests):
        return Demand(needs)
    if state.spec_decode_metadata and any(
        request and request.edits and not request.grammar_only for request in requests
    ):
        return None  # This runner's rejection sampler edits the logits of drafts with code of its own.

    def edit(probe: Tensor) -> Tensor:
        from vllm.v1.structured_output.utils import apply_grammar_bitmask

        if grammar_output is not None:
            apply_grammar_bitmask(state.scheduler_output, grammar_output, batch, probe)
        if state.spec_decode_metadata:
            return probe
        batch.update_async_output_token_ids()
        return runner.sampler.apply_logits_processors(probe, batch.sampling_metadata, False)

    return Demand(needs, probe_roles(edit, range(len(needs)), vocab, runner.device))


def _execute_second(original: Original, runner: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
    _before_step(scheduler_output)
    return _densely(original, runner, scheduler_output, *args, **kwargs)


def _note_request(original: Original, sampler: Any, req_idx: int, sampling_params: Any) -> Any:
    noted = vars(sampler).setdefault("logitsurgery_requests", {})
    noted[req_idx] = sampling_of(sampling_params, sampler.sampling_states.vocab_size)
    return original(sampler, req_idx, sampling_params)


def _sample_second(
    original: Original, runner: Any, hidden_states: Tensor, input_batch: Any, grammar_output: Any
) -> Any:
    with setting(ASKED, _or_dense(_demand_of_second, runner, input_batch, grammar_output)):
        return original(runner, hidden_states, input_batch, grammar_output)


def _demand_of_second(runner: Any, batch: Any, grammar_output: Any) -> Demand | None:
    sampler, rescue = runner.sampler, _rescue_of(runner)
    if rescue is None or not batch.num_reqs or not _is_recognised(runner, _SECOND_SAMPLER, sampler.logits_processors):
        return None
    if runner.batch_sharder is not None:
        say_dense("with batch-sharded sampling each rank knows only some of the requests")
        return None
    noted = vars(sampler).get("logitsurgery_requests", {})
    requests = [noted.get(index) for index in batch.idx_mapping_np.tolist()]
    starts = batch.cu_num_logits_np
    needs = needs_of(requests, (starts[1:] - starts[:-1]).tolist(), rescue.settings.exact_top)
    if needs is None or not rescue.head.screens(len(needs), needs):
        return None
    if getattr(runner, "adaptive_verification", None) is not None and len(set(needs)) > 1:
        return None  # Only the device knows which request each state belongs to.
    masked = getattr(runner, "masked_token_ids", None)
    if grammar_output is None and masked is None and not any(request.edits for request in requests):
        return Demand(needs)

    def edit(probe: Tensor) -> Tensor:
        if masked is not None:
            probe.index_fill_(-1, masked, float("-inf"))
        if grammar_output is not None:
            names, bitmask = grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask
            runner.structured_outputs_worker.apply_grammar_bitmask(probe, batch, names, bitmask)
        context = _logits_context(batch)
        for processor in sampler.logits_processors:
            probe = processor.apply(probe, context)
        return probe

    return Demand(needs, probe_roles(edit, range(len(batch.logits_indices)), runner.vocab_size, runner.device))


def _logits_context(batch: Any) -> Any:
    """What the second runner's sampler hands to its processors."""
    from vllm.v1.worker.gpu.sample.sampler import LogitsContext

    return LogitsContext(
        expanded_idx_mapping=batch.expanded_idx_mapping,
        idx_mapping=batch.idx_mapping,
        idx_mapping_np=batch.idx_mapping_np,
        expanded_local_pos=batch.expanded_local_pos,
        input_ids=batch.input_ids[batch.logits_indices],
        pos=batch.positions[batch.logits_indices],
        seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
    )
