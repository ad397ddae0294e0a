"""The one place that lists the kernels, and picks the kernels for a device."""

import os
from typing import Any

import torch
from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.kernels.cpu import AVX2, AVX512, NEON, NativeKernel
from logitsurgery.runtime_patch.kernels.cpu_int4 import TorchInt4Kernel
from logitsurgery.runtime_patch.kernels.cuda import TritonKernel
from logitsurgery.runtime_patch.kernels.interface import Drawn, Kernel, Step, new_logits
from logitsurgery.runtime_patch.kernels.sampling import Sampling
from logitsurgery.runtime_patch.kernels.screen import Screen

VARIABLE = "LOGITSURGERY_KERNEL"
# On a CPU, a head takes the first kernel that can run. On CUDA the head checks and times both, since the better kernel
# depends on the card and the batch size. Where nothing is timed, the head takes the first that passes its check.
_BY_PREFERENCE = (
    NativeKernel("cpu-neon", NEON),
    NativeKernel("cpu-avx512", AVX512),
    NativeKernel("cpu-avx2", AVX2),
    TorchInt4Kernel(),
    TritonKernel("cuda-int4", bits=4),
    TritonKernel("cuda-2bit", bits=2),
)
KERNELS: dict[str, Kernel] = {kernel.name: kernel for kernel in _BY_PREFERENCE}


def choose_kernels(device: torch.device) -> tuple[list[Kernel], str | None]:
    """The kernels to try on a device, and a remark for the log if the device has no kernel, or only a slow kernel."""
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
        elif named or not chosen or isinstance(kernel, TritonKernel):
            chosen.append(kernel)
    is_fallback = not named and any(isinstance(kernel, TorchInt4Kernel) for kernel in chosen)
    return chosen, remark if is_fallback or not chosen else None


def draw(kernel: Kernel, screen: Screen, step: Step) -> Drawn:
    """Run one whole step that ends in tokens."""
    return kernel.draw(screen, step)


def certify(kernel: Kernel, screen: Screen, step: Step) -> tuple[Tensor, Tensor]:
    """Run one whole step that ends in logits. Returns the logits, and each state's number of rescored rows."""
    if torch.compiler.is_compiling() or type(step.states) is not Tensor:
        # A tracer's tensors have no memory for a kernel to read, so the tracer is shown one fixed-shape operator.
        tensors = (step.states, step.rows, step.bias, step.banned, step.probe)
        top_k = [sampling.top_k for sampling in step.samplings]
        settings = (step.scale, step.cap, step.dtype, step.padding)
        return _operator(kernel.name, screen.tensors(), *tensors, top_k, list(step.edited), *settings)
    return kernel.certify(screen, kernel.estimate(screen, step), step)


@torch.library.custom_op("logitsurgery::screened_step", mutates_args=())
def _operator(
    kernel: str,
    screen: list[Tensor],
    states: Tensor,
    rows: Tensor,
    bias: Tensor | None,
    banned: Tensor | None,
    probe: Tensor | None,
    top_k: list[int],
    edited: list[int],
    scale: float,
    cap: float,
    dtype: torch.dtype,
    padding: int,
) -> tuple[Tensor, Tensor]:
    samplings = tuple(Sampling(top_k=one) for one in top_k)
    step = Step(states, rows, bias, samplings, scale, cap, dtype, padding, banned, tuple(edited), probe)
    whole = Screen.of_tensors(screen)
    return KERNELS[kernel].certify(whole, KERNELS[kernel].estimate(whole, step), step)


@_operator.register_fake
def _result_shapes(_kernel: str, _screen: list[Tensor], states: Tensor, rows: Tensor, *others: Any) -> Any:
    return new_logits(Step(states, rows, None, (), *others[-4:]))
