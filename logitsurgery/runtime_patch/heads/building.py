"""Builds a head's screens and checks each kernel against the reference, at load and again for new weights."""

import logging
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from logitsurgery.runtime_patch.heads.dense import NoGain
from logitsurgery.runtime_patch.kernels.basis import fit_basis, suits
from logitsurgery.runtime_patch.kernels.check import check_kernel
from logitsurgery.runtime_patch.kernels.interface import Kernel, Step
from logitsurgery.runtime_patch.kernels.screen import Encoder, Screen, build_screen, fill_screen

LOG = logging.getLogger("logitsurgery")
_QUIET_SECONDS = 2.0  # A build that takes longer logs that it is under way.
_PRODUCTS = frozenset({"__matmul__", "matmul", "mm", "bmm", "addmm", "addmm_"})


@dataclass(frozen=True)
class Option:
    kernel: Kernel
    screen: Screen


def build_options(name: str, kernels: Sequence[Kernel], encoder: Encoder, template: Step) -> Iterator[Option]:
    """A screen for each kernel that passes its check, all in one basis. Raises NoGain if no kernel passes."""
    failures = []
    for kernel in kernels:
        try:
            screen = build_screen(template.rows, encoder, kernel)
            check_kernel(kernel, screen, encoder, template)
        except Exception as error:  # Triton raises many kinds.
            failures.append(f"the {kernel.name} kernel failed its check ({error})")
            if len(kernels) > 1:
                LOG.warning("logitsurgery: for %s, %s.", name, failures[-1])
        else:
            yield Option(kernel, screen)
    if len(failures) == len(kernels):
        raise NoGain(failures[-1])


def refill_options(options: Sequence[Option], step: Step, basis_is_intact: bool) -> None:
    """Quantize `step.rows` into the options' existing screens. Raises NoGain if a kernel then fails its check."""
    basis = options[0].screen.basis
    if not (basis_is_intact and suits(basis, step.rows)):
        for target, source in zip(basis.tensors(), fit_basis(step.rows).tensors(), strict=True):
            target.copy_(source)
    encoder = Encoder(step.rows, basis)
    template = with_peaked_states(step, 32, encoder.mean)
    for option in options:
        fill_screen(option.screen, step.rows, encoder, option.kernel)
        try:
            check_kernel(option.kernel, option.screen, encoder, template)
        except Exception as error:
            raise NoGain(f"the {option.kernel.name} kernel failed its check on the new weights ({error})") from error


def with_peaked_states(step: Step, batch: int, mean: Tensor) -> Step:
    """`step` with `batch` made-up states that each favour one token, as real states do. `mean` is the mean row."""
    rows = step.rows
    sample = rows[:: max(1, len(rows) // 1024)].float().nan_to_num(0, 0, 0) - mean
    # Rows that are long, but no outliers, give the clearest peak.
    by_length = sample.norm(dim=1).argsort()[len(sample) * 6 // 10 : len(sample) * 9 // 10 + 1]
    chosen = sample[by_length[torch.arange(batch, device=rows.device) % len(by_length)]]
    peak = min(30.0, step.cap or math.inf) / step.scale
    states = chosen * (peak / chosen.square().sum(1, keepdim=True)).nan_to_num(0, 0, 0)
    return replace(step, states=states.clamp(-1e4, 1e4).to(rows.dtype))


class FullPrecision(TorchFunctionMode):
    """The bounds assume that a screen is built in true fp32, and a process may have asked torch for TF32 or bf16.

    torch's setting belongs to the whole process, so it is left alone. This thread's products run in float64 instead.
    """

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name not in _PRODUCTS or args[0].dtype != torch.float32 or not _is_reduced(args[0].device):
            return function(*args, **kwargs)
        out = args[0] if name.endswith("mm_") else kwargs.pop("out", None)
        product = function(*(tensor.double() for tensor in args), **kwargs)
        return product.float() if out is None else out.copy_(product)


def _is_reduced(device: torch.device) -> bool:
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("ieee", "none")


@contextmanager
def building(name: str, device: torch.device) -> Iterator[None]:
    """Turn off autocast, autograd and inference mode for the block, and log if the build takes long."""
    notice = threading.Timer(_QUIET_SECONDS, LOG.info, ("logitsurgery: building and checking a screen for %s.", name))
    notice.start()
    try:
        # Tensors made in inference mode could not be refreshed outside it.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        notice.cancel()
        notice.join()
