"""Keeps everything that was derived from a head's weights true to them, when an engine's weights are replaced."""

import functools
import weakref
from typing import Any, Protocol

from logitsurgery.runtime_patch.engine.hooks import Original


class Follower(Protocol):
    """A screen, or a drafter's copy of some rows. `heads.choose.Rescue` describes the members."""

    may_have_changed: bool
    has_changed: bool

    def glance(self) -> None: ...

    def catch_up(self) -> None: ...


# An engine's update calls do not say which models they touch, so every follower in the process is told.
_FOLLOWERS: "weakref.WeakSet[Follower]" = weakref.WeakSet()


def follow(follower: Follower, model: Any) -> None:
    _FOLLOWERS.add(follower)
    # Trainers often go round the engine's update calls, and hand their tensors straight to the model.
    if hasattr(model, "load_weights") and not isinstance(model.load_weights, _Updating):
        model.load_weights = _Updating(model.load_weights)


class _Updating:
    def __init__(self, load_weights: Original) -> None:
        functools.update_wrapper(self, load_weights)
        self._load_weights = load_weights

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return may_write(self._load_weights, *args, **kwargs)


def may_write(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A hook for a call that may write to weights. An update comes in many calls, so the work waits for a step."""
    try:
        return original(*args, **kwargs)
    finally:
        for follower in _FOLLOWERS:
            follower.may_have_changed = True


def may_discard(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A hook for a call after which a follower's own memory may be garbage, as after waking from sleep."""
    try:
        return original(*args, **kwargs)
    finally:
        for follower in _FOLLOWERS:
            follower.has_changed = True


def before_step(was_idle: bool) -> None:
    """An idle engine may have run code of the user's that no hook saw. Its device is idle too, so a look is cheap."""
    for follower in _FOLLOWERS:
        if was_idle:
            follower.glance()
        follower.catch_up()
