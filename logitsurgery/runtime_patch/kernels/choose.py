"""The one place that lists the kernels, and picks those for a device."""

import os

import torch
from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.kernels.cpu import AVX2, AVX512, NativeKernel
from logitsurgery.runtime_patch.kernels.cpu_int4 import TorchInt4Kernel
from logitsurgery.runtime_patch.kernels.cuda import Cuda2BitKernel, CudaInt4Kernel
from logitsurgery.runtime_patch.kernels.interface import Kernel, Step, new_results
from logitsurgery.runtime_patch.kernels.screen import Screen

VARIABLE = "LOGITSURGERY_KERNEL"
# A device takes the first of these that it can run. The 2-bit CUDA kernel comes after the int4 one, because it has
# not yet been timed on a card.
_BY_PREFERENCE = (
    NativeKernel("cpu-avx512", AVX512),
    NativeKernel("cpu-avx2", AVX2),
    TorchInt4Kernel(),
    CudaInt4Kernel(),
    Cuda2BitKernel(),
)
KERNELS: dict[str, Kernel] = {kernel.name: kernel for kernel in _BY_PREFERENCE}


def choose_kernels(device: torch.device) -> tuple[list[Kernel], str | None]:
    """The kernels to try on a device, and a remark if it has none, or only a slow one."""
    named = [name.strip() for name in os.environ.get(VARIABLE, "").split(",") if name.strip()]
    for name in named:
        if name not in KERNELS:
            raise SurgeryError(f"{VARIABLE} names {name!r}, which is no kernel. Use {', '.join(KERNELS)}.")
    chosen: list[Kernel] = []
    remark = f"there is no kernel for {device.type} devices"
    for kernel in (KERNELS[name] for name in named or KERNELS):
        if kernel.device_type != device.type:
            continue
        reason = kernel.unavailable()
        if reason:
            remark = f"the {kernel.name} kernel can't run, since {reason}"
        elif named or not chosen:
            chosen.append(kernel)
    is_fallback = not named and any(isinstance(kernel, TorchInt4Kernel) for kernel in chosen)
    return chosen, remark if is_fallback or not chosen else None


def run(kernel: Kernel, screen: Screen, step: Step) -> tuple[Tensor, Tensor]:
    """One whole step. Returns what `Kernel.certify` does."""
    if torch.compiler.is_compiling() or type(step.states) is not Tensor:
        # A tracer's tensors have no memory for a kernel to read. It is shown one operator with fixed shapes instead.
        tensors = (step.states, step.rows, step.bias, step.needs, step.roles)
        return _step(kernel.name, screen.tensors(), *tensors, step.seeds, step.scale, step.cap, step.dtype)
    estimates = kernel.estimate(screen, step.states, step.bias)
    return kernel.certify(screen, estimates, step)


@torch.library.custom_op("logitsurgery::screened_step", mutates_args=())
def _step(
    kernel: str,
    screen: list[Tensor],
    states: Tensor,
    rows: Tensor,
    bias: Tensor | None,
    needs: Tensor,
    roles: Tensor | None,
    seeds: int,
    scale: float,
    cap: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    whole, step = Screen.of_tensors(screen), Step(states, rows, bias, needs, roles, seeds, scale, cap, dtype)
    return KERNELS[kernel].certify(whole, KERNELS[kernel].estimate(whole, states, bias), step)


_step.register_fake(lambda _kernel, _screen, states, rows, *others: new_results(states, rows, others[-1]))
