"""Wraps an engine's functions, and tells beforehand whether they are still where an adapter expects them."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Original = Callable[..., Any]
# The module or class that owns a function, its name, our function, and the parameters that ours relies on.
Hook = tuple[str, str, Callable[..., Any], tuple[str, ...]]


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Tell the hooks that run inside this block, in this thread, what is going on."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def missing(hooks: Iterable[Hook]) -> list[str]:
    """The names of the functions that are not where these hooks expect them."""
    return [f"{owner}.{name}" for owner, name, _, parameters in hooks if not has(owner, name, parameters)]


def install(hooks: Iterable[Hook]) -> None:
    for owner, name, hook, _ in hooks:
        wrap(owner, name, hook)


def has(owner: str, name: str, parameters: tuple[str, ...]) -> bool:
    """Whether a function exists, with these parameters in this order."""
    try:
        found = inspect.signature(getattr(pkgutil.resolve_name(owner), name)).parameters
    except (ImportError, AttributeError):
        return False
    return tuple(parameter for parameter in found if parameter in parameters) == parameters


def wrap(owner: str, name: str, hook: Callable[..., Any]) -> None:
    """Send a function's calls to `hook`, with the original as first argument. Wrapping twice changes nothing."""
    holder = pkgutil.resolve_name(owner)
    original = getattr(holder, name)
    if getattr(original, "logitsurgery_hook", False):
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    vars(wrapper)["logitsurgery_hook"] = True
    setattr(holder, name, wrapper)
    if inspect.ismodule(holder):  # Other modules may have made copies, with `from owner import name`.
        engine = owner.partition(".")[0]
        for path, module in list(sys.modules.items()):
            if path.startswith(f"{engine}.") and getattr(module, "__dict__", {}).get(name) is original:
                setattr(module, name, wrapper)
