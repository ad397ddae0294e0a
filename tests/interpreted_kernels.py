"""Runs the CUDA kernels on CPU tensors, under Triton's interpreter. Import this before Triton.

As a pytest plugin (`-p tests.interpreted_kernels`) it makes the `cuda` cases of `gpu/test_kernels.py` run that way.
"""

import os
import re
from types import SimpleNamespace
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import pytest
import triton.language as tl
from triton.runtime import interpreter

from benchmarks.stub_card import on_the_cpu
from logitsurgery.runtime_patch.heads import building
from logitsurgery.runtime_patch.kernels.cuda import TritonKernel
from tests.triton_interpreter import splat_keeping_bools

_INSTRUCTIONS = {"shr.u32": np.right_shift, "and.b32": np.bitwise_and}
_create_dot = interpreter.InterpreterBuilder.create_dot


def run_inline_ptx(_builder, ptx, constraints, values, _types, _is_pure, pack):
    """The interpreter can't run inline PTX. This executes the kernel's own text, on 32-bit words of four bytes."""
    assert (constraints, pack) == ("=r,r", 4)
    registers = {"$1": np.ascontiguousarray(values[0].data).view(np.uint32)}
    for statement in ptx.rstrip(";").split(";"):
        name, result, source, constant = re.split(r"[ ,]+", statement.strip())
        registers[result] = _INSTRUCTIONS[name](registers[source], np.uint32(constant))
    return SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(registers["$0"].view(np.int8), tl.int8))


def dot_of_values(builder, *operands):
    """The interpreter holds bf16 values as 16-bit integers, and its dot would multiply those. This widens them."""
    return _create_dot(builder, *map(_widened, operands[:2]), *operands[2:])


def _widened(operand):
    if operand.dtype != tl.bfloat16:
        return operand
    return interpreter.TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


interpreter.InterpreterBuilder.create_inline_asm = run_inline_ptx
interpreter.InterpreterBuilder.create_dot = dot_of_values
interpreter.InterpreterBuilder.create_splat = splat_keeping_bools


_checked_kernels, _check_kernel = set(), building.check_kernel


def _check_once(kernel, *arguments):
    if kernel not in _checked_kernels:
        _checked_kernels.add(kernel)
        _check_kernel(kernel, *arguments)


@pytest.fixture(autouse=True)
def _cuda_kernels_on_the_cpu():
    """The interpreter takes about a second for each state. So the check at load runs once, on its smallest batch."""
    with (
        on_the_cpu(""),
        patch.object(TritonKernel, "checked_batches", (3,)),
        patch.object(building, "check_kernel", _check_once),
    ):
        yield
