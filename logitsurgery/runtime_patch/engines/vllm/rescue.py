"""Rescue in vLLM. The engine's head stays in place, and `LogitsProcessor._apply_head` tries the screen first."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.engines.common.foreign_code import CodePath, Stage, stages_down_to
from logitsurgery.runtime_patch.engines.common.hooks import Original
from logitsurgery.runtime_patch.engines.common.layers import is_unquantized, tokens_of
from logitsurgery.runtime_patch.engines.common.metrics import report_rescue
from logitsurgery.runtime_patch.engines.common.rescue import fast_logits, require
from logitsurgery.runtime_patch.engines.common.state import HeadState, state_of
from logitsurgery.runtime_patch.engines.common.steps import StepPlanner
from logitsurgery.runtime_patch.engines.common.updates import follow
from logitsurgery.runtime_patch.engines.vllm import contract, limits, runner_v1, runner_v2, updates
from logitsurgery.runtime_patch.engines.vllm.contract import VLLM
from logitsurgery.runtime_patch.engines.vllm.probe import PROBING, HeadCall, Probe
from logitsurgery.runtime_patch.engines.vllm.requests import sampling_of
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain
from logitsurgery.runtime_patch.heads.lifecycle import Rescue
from logitsurgery.runtime_patch.heads.transform import PROBES, Transform, fit_transform, probe_values


def attach(state: HeadState, model: Any, vllm_config: Any, model_config: Any) -> None:
    """Build the model's screen. Raises NoGain for a release, a setting or a class that rescue can't serve."""
    assert state.choice.rescue is not None
    # From vLLM 0.35 on there is only the V2 model runner, and no `use_v2_model_runner`.
    runner = runner_v2 if getattr(vllm_config, "use_v2_model_runner", True) else runner_v1
    require(VLLM, contract.RESCUE + runner.TERMS)
    limits.check_rescue(vllm_config, model)
    call, transform = _find_head(model, model_config)
    is_target = model_config.runner_type == "generate"

    def head_stages(_: Any) -> list[Stage]:
        return [*stages_down_to(model, call.processor, "compute_logits"), *_product_stages(call)]

    if is_target and (dense := CodePath(VLLM.packages, head_stages).foreign_code(model)):
        raise NoGain(dense)
    updates.watch(model)
    if is_target:
        runner.watch_steps(model)
    uses_own_bias = call.bias is not None and call.bias is getattr(call.head, "bias", None)
    is_one_rank = vllm_config.parallel_config.tensor_parallel_size == 1
    # Only a target on one rank draws tokens, and so needs to know how its logits are rounded.
    finish = functools.partial(_finish, model, model_config) if is_target and is_one_rank else None
    current_head = functools.partial(_dense_head, call, finish, transform, uses_own_bias, _scaling_of(call))
    untested = VLLM.untested() or (
        None if VLLM.release == runner.TESTED_RELEASE else "this release's other model runner"
    )
    state.rescue = Rescue(
        state.choice.name,
        current_head,
        state.choice.rescue,
        runs_in_graph=not is_target,  # vLLM computes a target's logits outside its CUDA graphs.
        untested=untested if is_target else None,
    )
    follow(state.rescue)
    report_rescue(state.rescue, not is_target)
    state.bind(model, call.processor, call.head)
    if is_target:
        code = CodePath(VLLM.packages, lambda model_runner: head_stages(None) + runner.sampler_stages(model_runner))
        read = functools.partial(sampling_of, model_config.get_vocab_size())
        state.planner = StepPlanner(state.rescue, code, read, is_one_rank)


def _product_stages(call: HeadCall) -> list[Stage]:
    return [(call.processor, "_apply_head"), (call.head.quant_method, "apply")]


def _scaling_of(call: HeadCall) -> tuple[float, float | None]:
    return call.processor.scale, call.processor.soft_cap


def _finish(model: Any, model_config: Any, logits: Tensor) -> Tensor:
    """The model's final logits for this output of its head. See `DenseHead.finish`."""
    states = logits.new_ones((len(logits), model_config.get_hidden_size()), dtype=model_config.dtype)
    final = Probe(lambda _head, _states: logits).run(model, states)
    assert final is not None
    return final


def _dense_head(
    call: HeadCall,
    finish: Callable[[Tensor], Tensor] | None,
    transform: Transform,
    uses_own_bias: bool,
    scaling_at_load: object,
) -> DenseHead:
    head = call.head
    if _scaling_of(call) != scaling_at_load:
        raise NoGain("its logits' scale or soft cap has changed")
    if not is_unquantized(head):
        raise NoGain("its head is quantized")
    bias = head.bias if uses_own_bias else call.bias

    def product(states: Tensor) -> Tensor:
        return call.original(call.processor, head, states, bias)

    return DenseHead(head.weight, bias, product, transform, tokens_of(head), finish=finish)


def _find_head(model: Any, model_config: Any) -> tuple[HeadCall, Transform]:
    """The layer that `compute_logits` multiplies by, and what the model then does to the product."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    name, probe = f"vLLM's {type(model).__name__}", Probe(_known_values)
    tables = [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)]
    if not tables:
        raise NoGain(f"{name} has no head of the usual kind")
    device = next(tables[-1].parameters()).device
    states = torch.ones((PROBES, model_config.get_hidden_size()), dtype=model_config.dtype, device=device)
    try:
        answers = probe.run(model, states)
    except Exception as error:
        raise NoGain(f"{name} computes its logits in a way of its own ({error!r})") from error
    if len(probe.calls) != 1 or answers is None or answers.shape != (PROBES, model_config.get_vocab_size()):
        raise NoGain(f"{name} computes its logits in a way of its own")
    transform = fit_transform(answers)
    if transform is None:
        raise NoGain(f"{name} changes its logits by more than a scale and a soft cap")
    return probe.calls[0], transform


def _known_values(head: Any, states: Tensor) -> Tensor:
    return probe_values(torch.arange(head.num_embeddings_per_partition, device=states.device) + tokens_of(head).start)


def apply_head(
    original: Original,
    processor: Any,
    lm_head: Any,
    hidden_states: Tensor,
    embedding_bias: Tensor | None,
    **kwargs: Any,
) -> Tensor:
    """The hook on the head's product.

    Full logits, local argmax, local top-k and LoRA all call it, before any gather.
    """
    if probe := PROBING.get():
        probe.calls.append(HeadCall(original, processor, lm_head, embedding_bias))
        return probe.product(lm_head, hidden_states)
    caller, logits = state_of(processor), None
    if caller and not kwargs:
        owner = (state_of(lm_head) if caller.drafter else None) or caller
        logits = fast_logits(caller, owner.rescue, lm_head, hidden_states, embedding_bias)
    return original(processor, lm_head, hidden_states, embedding_bias, **kwargs) if logits is None else logits
