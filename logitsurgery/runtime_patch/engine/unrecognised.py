"""A step that can't be understood takes the dense product, and the log says why."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

LOG = logging.getLogger("logitsurgery")
_Found = TypeVar("_Found")


@cache
def say_dense(reason: str) -> None:
    """Each reason is logged once."""
    LOG.warning("logitsurgery: steps take the dense product, because %s.", reason)


def unless_changed(engine: str, read: Callable[..., _Found], *args: Any) -> _Found | None:
    """What `read` finds in an engine's sampler, or None if this release has moved something that it reads."""
    try:
        return read(*args)
    except (AttributeError, ImportError, TypeError, KeyError) as error:
        say_dense(f"this {engine}'s sampler has changed ({error!r})")
        return None
