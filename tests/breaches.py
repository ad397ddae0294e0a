"""Changes a class of a real engine as a new release might, so that the engine itself still works."""

import inspect
import logging
import re
from contextlib import ExitStack, contextmanager
from unittest.mock import patch


def added_parameter(kind, name):
    original = getattr(kind, name)

    def method(*args, added=None, **kwargs):
        return original(*args, **kwargs)

    parameters = [*inspect.signature(original).parameters.values(), inspect.signature(method).parameters["added"]]
    method.__signature__ = inspect.Signature(parameters)
    return patch.object(kind, name, method)


@contextmanager
def renamed(kind, name):
    """Rename a method or an attribute, in every method of the class that names it."""
    with ExitStack() as stack:
        for member in filter(inspect.isfunction, list(vars(kind).values())):
            function = inspect.unwrap(member)
            code = function.__code__
            stack.callback(setattr, function, "__code__", code)
            names = tuple(f"renamed_{name}" if one == name else one for one in code.co_names)
            function.__code__ = code.replace(co_names=names)
        if name in vars(kind):
            stack.enter_context(patch.object(kind, f"renamed_{name}", vars(kind)[name], create=True))
            stack.enter_context(restoring(kind, name))
            delattr(kind, name)
        yield


@contextmanager
def restoring(kind, name):
    before = vars(kind)[name]
    try:
        yield
    finally:
        setattr(kind, name, before)


@contextmanager
def warnings():
    """Yields a list that collects logitsurgery's warnings."""
    lines, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("logitsurgery")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


def assert_named(pattern, lines):
    assert any(re.search(pattern, line) for line in lines), lines
