"""Attaches to `generate`, by wrapping it and its sampling loop, `_sample`. A model that is not rescued passes through.

The loop stays transformers' own. Its stopping criteria are wrapped, to see each step's tokens. Its logits processors
are wrapped too, and are skipped for a step whose tokens the head has drawn.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves

from logitsurgery.runtime_patch.engines.common.hooks import Original, install, setting
from logitsurgery.runtime_patch.engines.transformers import contract
from logitsurgery.runtime_patch.engines.transformers.foreign_code import foreign_package, has_own_hook
from logitsurgery.runtime_patch.engines.transformers.requests import Request
from logitsurgery.runtime_patch.heads.plan import Plan
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason

_OTHER_LOOP = Dense(Reason.SETTING, "beam search, assisted generation and custom loops read the whole distribution")
_STREAMER = Dense(Reason.CALLER, "a streamer called it")


@dataclass(eq=False)
class SamplingLoop:
    """One call of `_sample`."""

    model: Any
    request: Request
    tokens: Tensor | None = None  # The sequences so far. Set only while the model runs for a decode step.
    has_started: bool = False  # Whether the head has been asked for a decode step.
    body_depth: int = 0  # Above 0 while the model's body runs, where a user's hook may call the head too.
    plan: Plan | None = None  # The plan of the step that is under way.
    on_other_reader: Callable[[str], None] = field(default=lambda _: None)


# What `generate` is doing in this thread. None outside of it.
GENERATING: ContextVar[SamplingLoop | Dense | None] = ContextVar("logitsurgery_generating", default=None)


def attach() -> None:
    """Wrap `generate` and `_sample`. The caller must first check `contract.GENERATE`."""
    install({contract.GENERATE_CALL: _generate, contract.SAMPLE: _sample})


def _generate(original: Original, *args: Any, **kwargs: Any) -> Any:
    with setting(GENERATING, _OTHER_LOOP):
        return original(*args, **kwargs)


def _sample(original: Original, model: Any, *args: Any, **arguments: Any) -> Any:
    if not has_own_hook(model) or len(args) != 1:  # `generate` passes all but the tokens by name.
        return original(model, *args, **arguments)
    processors, criteria = arguments["logits_processor"], arguments["stopping_criteria"]
    loop = SamplingLoop(model, Request(processors, arguments["generation_config"]))
    dense = _foreign_code_in(original, model, processors) or loop.request.obstacle()
    if arguments.get("synced_gpus"):
        dense = Dense(Reason.SETTING, "with synced_gpus a finished rank samples nothing")
    if dense is None:
        arguments.update(logits_processor=_Processors(processors, loop), stopping_criteria=_Criteria(criteria, loop))
        if arguments.get("streamer") is not None:
            arguments["streamer"] = _Streamer(arguments["streamer"])
    with setting(GENERATING, dense or loop):
        return original(model, *args, **arguments)


def _foreign_code_in(loop: Original, model: Any, processors: Any) -> Dense | None:
    """Find foreign code in the sampling loop, which may read the logits, draw differently, or call the model."""
    if not (inspect.isbuiltin(torch.argmax) and inspect.isbuiltin(torch.multinomial)):
        return Dense(Reason.FOREIGN_CODE, "a patch of torch.argmax or torch.multinomial")
    readers = (loop, type(processors).__call__, F.softmax, model._update_model_kwargs_for_generation)
    package = next(filter(None, map(foreign_package, readers)), None)
    preparer = foreign_package(model.prepare_inputs_for_generation)
    if package or preparer not in (None, "peft"):  # PEFT's `prepare_inputs_for_generation` only adds inputs.
        return Dense(Reason.FOREIGN_CODE, f"it is in {package or preparer}")
    return None


class _Criteria(transformers.StoppingCriteriaList):
    def __init__(self, criteria: Any, loop: SamplingLoop) -> None:
        super().__init__(criteria)
        self._criteria, self._loop = criteria, loop

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_done = self._criteria(input_ids, *args, **kwargs)
        self._loop.tokens = input_ids
        return is_done


class _Processors(transformers.LogitsProcessorList):
    def __init__(self, processors: Any, loop: SamplingLoop) -> None:
        super().__init__(processors)
        self._processors, self._loop = processors, loop

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        loop = self._loop
        plan, loop.plan, loop.tokens = loop.plan, None, None
        if plan is None or plan.tokens is None:
            scores = self._processors(input_ids, scores, **kwargs)
        return _Scores.of(scores, plan, loop) if plan and (plan.tokens is not None or plan.audit) else scores


class _Streamer:
    """Wraps a streamer, which runs between two steps, so that its own calls of the model take the dense product."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._streamer, name)
        return setting(GENERATING, _STREAMER)(found) if callable(found) else found


class _Scores(Tensor):
    """Scores whose `argmax`, or `multinomial` after `softmax`, returns the tokens that the head has drawn.

    In an audited step the tensor holds the real scores, and reports the loop's own tokens, or any other use of it.
    """

    plan: Plan
    loop: SamplingLoop

    @classmethod
    def of(cls, scores: Tensor, plan: Plan, loop: SamplingLoop) -> "_Scores":
        wrapped = scores.as_subclass(cls)
        wrapped.plan, wrapped.loop = plan, loop
        return wrapped

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        scores = next(one for one in tree_leaves((args, kwargs)) if isinstance(one, cls))
        plan, is_draw = scores.plan, function in (torch.argmax, torch.multinomial)
        if plan.tokens is not None and is_draw:
            return plan.tokens if function is torch.argmax else plan.tokens[:, None]
        if plan.tokens is not None and function is F.softmax:
            return scores
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        if function is F.softmax:
            return cls.of(result, plan, scores.loop)
        if is_draw and plan.audit:
            plan.audit(result)
        else:
            scores.loop.on_other_reader(getattr(function, "__name__", "a function"))
        return result
