"""Five changes to Triton's interpreter, on which vLLM 0.36 runs its sampler here. None touches vLLM's own code."""

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

_create_splat, _patch_lang = interpreter.InterpreterBuilder.create_splat, interpreter._patch_lang
_min_max = interpreter.ReduceOps.min_max
_patched_modules = set()


def splat_keeping_bools(builder, result_type, scalar):
    """The interpreter widens the result of a scalar comparison to int32, which fails the kernel for grammar masks."""
    if scalar.data.dtype == np.bool_:
        scalar = interpreter.TensorHandle(scalar.data, tl.int1)
    return _create_splat(builder, result_type, scalar)


class _LoopIndex(int):
    """The interpreter counts a loop in plain ints, and the kernel for top-k and top-p casts its index."""

    def to(self, dtype):
        return tl.full((), int(self), dtype)


def _range(start, stop=None, step=None, **_):
    return map(_LoopIndex, range(start) if stop is None else range(start, stop, 1 if step is None else step))


def _patch_lang_once(function):
    """The interpreter patches `triton.language` anew at each call within a kernel, which takes most of a step."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _patch_lang(function)
        tl.range = _range
    return interpreter._LangPatchScope()


def _log1p(values):
    """The interpreter has none of CUDA's maths library, and the kernel for rejection sampling calls this function."""
    return tl.tensor(interpreter.TensorHandle(np.log1p(values.handle.data), values.dtype), values.type)


def _min_max_of_any_row(reduction, values, val_reduce_op, idx_reduce_op=None):
    """The interpreter's argmax raises on a row of NaNs. vLLM's warm-up samples from stray memory, which can be one."""

    def index(data, **options):
        return idx_reduce_op(np.where(np.isnan(data).all(**options | {"keepdims": True}), 0, data), **options)

    return _min_max(reduction, values, val_reduce_op, index if idx_reduce_op else None)


def install():
    interpreter.ReduceOps.min_max = _min_max_of_any_row
    libdevice.log1p = _log1p
    interpreter.InterpreterBuilder.create_splat = splat_keeping_bools
    interpreter._patch_lang = _patch_lang_once
