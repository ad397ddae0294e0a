"""The parts of rescue that vLLM and SGLang share: the hook on the head's product, and falling back at load."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.common.contract import Engine, Function, Terms, refusal
from logitsurgery.runtime_patch.engines.common.hooks import Original, install
from logitsurgery.runtime_patch.engines.common.state import HeadState
from logitsurgery.runtime_patch.heads.choose import LOG, HeadChoice, decline
from logitsurgery.runtime_patch.heads.dense import NoGain
from logitsurgery.runtime_patch.heads.lifecycle import Rescue
from logitsurgery.runtime_patch.heads.plan import Plan
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason

UNKNOWN_CALLER = Dense(Reason.CALLER)
# What the logits being computed will be used for. Only a step that the engine samples from sets the variable.
PLAN: ContextVar[Plan | Dense] = ContextVar("logitsurgery_plan", default=UNKNOWN_CALLER)
_OTHER_WEIGHT = Dense(Reason.STALE, "the model was given another weight or bias")


def fast_logits(
    caller: HeadState, rescue: Rescue | None, head: Any, states: Tensor, bias: Tensor | None
) -> Tensor | None:
    """This rank's logits from a drafter's pruned head or from a screen. With None, the engine computes them itself.

    `caller` is the state of the model that asks. A drafter may ask with its target's `rescue` and `head`.
    """
    drafter = caller.drafter
    logits = drafter.short_logits(head, states, bias) if drafter else None
    if logits is not None or rescue is None or rescue.head is None:
        return logits
    plan = drafter.plan() if drafter else PLAN.get()
    if isinstance(plan, Plan) and not is_screen_of(rescue, head, bias):
        plan = _OTHER_WEIGHT
    return rescue(states, plan)


def drawn_tokens(plan: Plan | Dense) -> Tensor | None:
    """The step's [M] tokens if the head has drawn them, and otherwise None."""
    return None if isinstance(plan, Dense) else plan.tokens


def audit_tokens(plan: Plan | Dense, tokens: Tensor) -> None:
    """If the step is audited, compare the tokens that the engine's own sampler drew with the head's."""
    if isinstance(plan, Plan) and plan.audit:
        plan.audit(tokens)


def is_screen_of(rescue: Rescue, head: Any, bias: Tensor | None) -> bool:
    weight = getattr(head, "weight", None)
    if rescue.head is None or weight is None or bias is not rescue.head.dense.bias:
        return False
    return weight.data_ptr() == rescue.head.rows.data_ptr()


def require(engine: Engine, terms: Terms) -> None:
    """Raise NoGain unless the installed release has the internals that `terms` lists."""
    if cause := engine.breach(terms):
        raise NoGain(cause)


def decline_any(*obstacles: tuple[object, str]) -> None:
    """Raise NoGain with the reason of the first obstacle whose condition holds."""
    for holds, reason in obstacles:
        if holds:
            raise NoGain(reason)


@contextmanager
def stepping_aside(name: str) -> Iterator[None]:
    """Log any failure in the block, and leave the model on its own head. Only a user's bad setting is raised."""
    try:
        yield
    except SurgeryError:
        raise
    except Exception as error:
        decline(name, error)


@functools.cache
def register_without_hooks(check_config: Function, choose: Callable[[Any], HeadChoice], breach: str) -> None:
    """For an engine that can't be hooked: refuse a checkpoint that stores K rows, and serve any other as it is.

    `check_config` is the function by which the engine finishes a model's config, and `choose` reads that config.
    """

    def hook(original: Original, model_config: Any, *args: Any, **kwargs: Any) -> None:
        original(model_config, *args, **kwargs)
        with suppress(AttributeError):  # The engine's own check of the head's shape then stops a pruned model.
            choice = choose(model_config)
            if choice.stored:
                raise refusal(choice.name, breach)
            if choice.rescue:
                decline(choice.name, breach)

    try:
        install({check_config: hook})
    except (ImportError, AttributeError):
        LOG.warning("logitsurgery does nothing here, because %s.", breach)
