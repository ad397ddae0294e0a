"""Wraps an engine's functions. A hook is given the original as its first argument."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from logitsurgery.runtime_patch.engines.common.contract import Function, resolve

Original = Callable[..., Any]
Hook = Callable[..., Any]
ORIGINALS: dict[Function, Original] = {}  # What each installed hook wraps. Another plugin's hook may lie above ours.


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give a context variable a value inside this block, in this thread."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def install(hooks: Mapping[Function, Hook]) -> None:
    """Wrap each function in its hook, at most once. The caller must first check the functions against the contract."""
    for function, hook in hooks.items():
        owner = resolve(function.owner)
        original = getattr(owner, function.name)
        ORIGINALS.setdefault(function, original)
        wrap(owner, function.name, hook)
        if inspect.ismodule(owner):  # Other modules may hold the original, through `from owner import name`.
            engine = function.owner.partition(".")[0]
            for path, module in list(sys.modules.items()):
                if path.startswith(f"{engine}.") and getattr(module, "__dict__", {}).get(function.name) is original:
                    setattr(module, function.name, getattr(owner, function.name))


def wrap(owner: Any, name: str, hook: Hook) -> None:
    """Hook a function of a module, of a class, or of one object."""
    original = getattr(owner, name)
    if any(function is hook for function in layers_of(original)):
        return
    is_from_class = name not in vars(owner) and inspect.isfunction(getattr(type(owner), name, None))

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # An object's method is looked up anew, or a later patch of its class would never be called.
        current = functools.partial(getattr(type(owner), name), owner) if is_from_class else original
        return hook(current, *args, **kwargs)

    setattr(owner, name, wrapper)


def layers_of(function: Any) -> Iterator[Any]:
    """A function and, if it is a wrapper, everything that it calls in turn: hooks, inner wrappers and the original."""
    seen, waiting = set(), [function]
    while waiting:
        layer = waiting.pop()
        layer = getattr(layer, "__func__", layer)
        if id(layer) in seen:
            continue
        seen.add(id(layer))
        yield layer
        if isinstance(layer, functools.partial):
            waiting.append(layer.func)
        elif hasattr(layer, "__wrapped__"):
            held = inspect.getclosurevars(layer).nonlocals.values() if isinstance(layer, FunctionType) else ()
            waiting += [layer.__wrapped__, *(one for one in held if inspect.isroutine(one))]
            waiting += [one for one in held if isinstance(one, functools.partial)]
