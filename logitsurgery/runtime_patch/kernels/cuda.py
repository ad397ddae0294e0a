"""The CUDA kernel, for a 2-bit or a 4-bit screen. Triton is imported at the first use.

A step is two launches in `cuda_estimate.py`, and then three in `cuda_draw.py` or two in `cuda_certify.py`. It allocates
its results and the workspace of `cuda_workspace.py`. Every shape is fixed and no value is read on the host, so
a CUDA graph can hold it.
"""

import importlib
import importlib.util
from functools import cache
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from logitsurgery.runtime_patch.kernels.interface import Drawn, Estimates, Kernel, Step
from logitsurgery.runtime_patch.kernels.screen import ROW_TILE, Rounded, Screen

_BLOCK_BYTES = 32  # The number of bytes of a row's codes that lie together.


@cache
def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


class TritonKernel(Kernel):
    device_type = "cuda"
    checked_batches = (3, 9, 17)  # One batch size for each of `cuda_estimate.STATE_TILES`.

    def __init__(self, name: str, bits: int) -> None:
        self.name, self.bits = name, bits

    def unavailable(self) -> str | None:
        if torch.version.hip or not torch.cuda.is_available() or importlib.util.find_spec("triton") is None:
            return "it needs Triton and an NVIDIA card"
        if torch.cuda.get_device_capability() < (8, 0):
            return "it needs a card of compute capability 8.0 or higher"
        return None

    def pack(self, rounded: Rounded) -> tuple[Tensor, ...]:
        """The codes become [N / ROW_TILE, blocks, ROW_TILE, 32] bytes. Field f of byte b is column 32 f + b."""
        fields = 8 // self.bits
        codes = F.pad(rounded.codes, (0, -rounded.codes.shape[1] % (fields * _BLOCK_BYTES)))
        packed, *others = codes.unflatten(1, (-1, fields, _BLOCK_BYTES)).unbind(2)
        for field, other in enumerate(others, 1):
            packed = packed | other << (self.bits * field)
        return packed.unflatten(0, (-1, ROW_TILE)).transpose(1, 2), rounded.lead_codes

    def estimate(self, screen: Screen, step: Step) -> Estimates:
        with torch.cuda.device_of(step.states):
            return _module("cuda_estimate").estimate(screen, step, self.bits)

    def certify(self, screen: Screen, estimates: Estimates, step: Step) -> tuple[Tensor, Tensor]:
        with torch.cuda.device_of(step.states):
            return _module("cuda_certify").certify(screen, estimates, step)

    def fill_probe(self, step: Step) -> None:
        with torch.cuda.device_of(step.states):
            _module("cuda_draw").fill_probe(step)

    def draw(self, screen: Screen, step: Step) -> Drawn:
        estimates = self.estimate(screen, step)
        with torch.cuda.device_of(step.states):
            return _module("cuda_draw").draw(screen, estimates, step)
