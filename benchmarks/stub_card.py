"""Stands in for an NVIDIA card. Triton compiles and launches for it on CPU tensors, but no kernel runs."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

from logitsurgery.runtime_patch.heads import building
from logitsurgery.runtime_patch.kernels.check import checked_steps
from logitsurgery.runtime_patch.kernels.choose import VARIABLE, certify, draw
from logitsurgery.runtime_patch.kernels.cuda import TritonKernel

_SHARED_BYTES = 99 * 1024  # The least that any supported card gives one program.


@dataclass(frozen=True)
class Binary:
    """One compiled variant of a Triton kernel."""

    name: str
    cubin: bytes
    shared_bytes: int

    def dump(self, option):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)

    def registers_and_spills(self):
        """A thread's registers, and the bytes of its stack, where the compiler spills what does not fit in them."""
        return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", self.dump("--dump-resource-usage")).groups()))


class StubCard:
    """Triton's driver, for a card of one compute capability, such as 90."""

    def __init__(self, capability):
        self.capability, self.utils = capability, self
        self.loaded, self.launched = [], []  # Each holds `Binary` objects.
        triton.runtime.driver.set_active(self)

    def get_current_device(self):
        return self.capability  # Triton keeps its compiled kernels by device.

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, _device):
        return {"max_shared_mem": _SHARED_BYTES}

    def load_binary(self, name, cubin, shared_bytes, _device):
        self.loaded.append(Binary(name, cubin, shared_bytes))
        return object(), self.loaded[-1], 0, 0, 1024

    def unload_module(self, _module):
        pass

    def launcher_cls(self, _source, _metadata):
        return lambda _x, _y, _z, _stream, binary, *_: self.launched.append(binary)


@contextmanager
def on_the_cpu(kernels):
    """Lets a head on CPU tensors take these CUDA kernels, which are named as in LOGITSURGERY_KERNEL."""
    with (
        patch.multiple(TritonKernel, device_type="cpu", unavailable=lambda _: None),
        patch.dict("os.environ", {VARIABLE: kernels}),
    ):
        yield


@contextmanager
def unchecked():
    """The check at load launches what it always does, but does not look at the results, since a stub gives none."""

    def launch(kernel, screen, _encoder, template):
        for step in checked_steps(kernel, template):
            if step.draws:
                kernel.fill_probe(step)
            (draw if step.draws else certify)(kernel, screen, step)

    with patch.object(building, "check_kernel", launch):
        yield


class TorchCalls(TorchDispatchMode):
    """Sorts the torch operators that run into allocations, copies and all others, which on a card would be launches."""

    def __init__(self):
        super().__init__()
        self.allocations, self.copies, self.launches = 0, 0, []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if "empty" in name or name == "lift_fresh":  # `torch.tensor` shows as the latter.
            self.allocations += 1
        elif name == "copy_":
            self.copies += 1
        elif not operator.is_view:
            self.launches.append(name)
        return operator(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Counts:
    launches: int  # Triton's and torch's
    allocations: int  # Beside the step's results. Memory on the host counts too.
    copies: int  # From the host to the device


def run_step(head, states, plan):
    """Returns the number of tensors in the step's result."""
    (head.draw if plan.noise else head.certify)(head.options[0], states, plan)
    return 3 if plan.noise else 2


def count_step(card, step):
    """`step` takes no arguments, and returns what `run_step` does."""
    card.launched.clear()
    with torch.inference_mode(False), TorchCalls() as calls:
        results = step()
    return Counts(len(card.launched) + len(calls.launches), calls.allocations - results, calls.copies)
