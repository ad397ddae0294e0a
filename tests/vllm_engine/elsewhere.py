"""Calls functions in other interpreters, since both the plugin and vLLM change classes for good."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch


def _pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


_shared_pool = functools.cache(_pool)


def call(function, *args, **environment):
    """Call it in a new interpreter."""
    with patch.dict(os.environ, environment), _pool() as pool:
        return pool.submit(function, *args).result()


_stock_pool = functools.cache(_pool)


def without_plugin(function, *args):
    """Call it in one shared interpreter, whose vLLM loads no plugin."""
    with patch.dict(os.environ, VLLM_PLUGINS=""):
        return _stock_pool().submit(function, *args).result()


def without_vllm(function):
    """Always call it in one shared interpreter: vLLM's Transformers backend rewrites transformers' own classes."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if multiprocessing.parent_process():
            return function(*args, **kwargs)
        return _shared_pool().submit(wrapper, *args, **kwargs).result()

    return wrapper
