"""Rebuilds screens and drafters' pruned heads when the weights that they were made from change.

Any call into a worker may write to the weights, unless it is known not to. Such a call only sets a flag, because an
update comes in many calls. The next step then compares every row. Other steps pay for a look at the flag.
"""

import weakref
from typing import Any, Protocol

from logitsurgery.runtime_patch.engines.common.hooks import Original, wrap


class Follower(Protocol):
    """An object that holds a copy derived from the head's weights: a `Rescue` or a `DraftRows`."""

    may_have_changed: bool

    def catch_up(self) -> None: ...


# An engine's calls do not say which models they touch, so every follower in the process is told.
_FOLLOWERS: "weakref.WeakSet[Follower]" = weakref.WeakSet()
_is_pending = False


def follow(follower: Follower) -> None:
    _FOLLOWERS.add(follower)


def watch_load_weights(model: Any) -> None:
    """Hook `model.load_weights`. Trainers often skip the engine's update calls, and hand tensors to the model."""
    if hasattr(model, "load_weights"):
        wrap(model, "load_weights", may_write)


def suspect_a_change() -> None:
    global _is_pending
    _is_pending = True
    for follower in _FOLLOWERS:
        follower.may_have_changed = True


def may_write(original: Original, *args: Any, **kwargs: Any) -> Any:
    """The hook for a call that may write to the weights, or discard a follower's memory."""
    try:
        return original(*args, **kwargs)
    finally:
        suspect_a_change()


def before_step() -> None:
    """Refresh the followers if the weights may have changed.

    Call only before a step that runs the model. At other times the engine may be asleep, with no weights.
    """
    global _is_pending
    if _is_pending:
        _is_pending = False
        for follower in list(_FOLLOWERS):
            follower.catch_up()
