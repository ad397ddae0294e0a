"""The two CUDA kernels. They differ only in their product with the codes. Triton is imported when one is used."""

import importlib.util

import torch
from torch import Tensor

from logitsurgery.runtime_patch.kernels.cpu_int4 import GROUP, unit_scales, whole_groups
from logitsurgery.runtime_patch.kernels.interface import Estimates, Kernel, Step
from logitsurgery.runtime_patch.kernels.screen import Rounded, Screen


class _TritonKernel(Kernel):
    device_type = "cuda"
    state_dtype: torch.dtype

    def unavailable(self) -> str | None:
        if torch.version.hip or importlib.util.find_spec("triton") is None:
            return "it needs Triton and an NVIDIA card"
        if torch.cuda.get_device_capability() < (8, 0):
            return "it needs a card of compute capability 8.0 or higher"
        return None

    def columns(self, screen: Screen) -> int:
        """The width of the codes, with the padding of this kernel's layout."""
        raise NotImplementedError

    def product(self, screen: Screen, state_codes: Tensor) -> Tensor:
        raise NotImplementedError

    def estimate(self, screen: Screen, states: Tensor, bias: Tensor | None) -> Estimates:
        from logitsurgery.runtime_patch.kernels import cuda_estimate

        with torch.cuda.device_of(states):
            codes, summaries, lengths = cuda_estimate.round_states(
                screen, states, self.columns(screen), self.state_dtype
            )
            return Estimates(cuda_estimate.combine(screen, self.product(screen, codes), summaries, bias), lengths)

    def certify(self, screen: Screen, estimates: Estimates, step: Step) -> tuple[Tensor, Tensor]:
        from logitsurgery.runtime_patch.kernels import cuda_certify

        with torch.cuda.device_of(step.states):
            return cuda_certify.certify(screen, estimates, step)


class CudaInt4Kernel(_TritonKernel):
    name = "cuda-int4"
    bits = 4
    checked_batches = (3, 9, 17)
    product_rounding = 2**-8
    state_dtype = torch.bfloat16

    def pack(self, rounded: Rounded) -> tuple[Tensor, ...]:
        from logitsurgery.runtime_patch.kernels import cuda_int4

        return cuda_int4.pack(whole_groups(rounded.codes)), rounded.lead_codes

    def arrange(self, *packed: Tensor) -> tuple[Tensor, ...]:
        codes, lead_codes = packed
        return codes.transpose(0, 1).contiguous(), lead_codes, unit_scales(codes.shape[1], len(codes), codes.device)

    def columns(self, screen: Screen) -> int:
        return GROUP * len(screen.packed[0])

    def product(self, screen: Screen, state_codes: Tensor) -> Tensor:
        from logitsurgery.runtime_patch.kernels import cuda_int4

        return cuda_int4.product(state_codes, screen.packed[0], screen.packed[2])


class Cuda2BitKernel(_TritonKernel):
    name = "cuda-2bit"
    bits = 2
    state_dtype = torch.int8

    def pack(self, rounded: Rounded) -> tuple[Tensor, ...]:
        from logitsurgery.runtime_patch.kernels import cuda_estimate

        return cuda_estimate.pack_2bit(rounded.codes), rounded.lead_codes

    def columns(self, screen: Screen) -> int:
        from logitsurgery.runtime_patch.kernels import cuda_estimate

        return cuda_estimate.BLOCK_COLUMNS * screen.packed[0].shape[1]

    def product(self, screen: Screen, state_codes: Tensor) -> Tensor:
        from logitsurgery.runtime_patch.kernels import cuda_estimate

        return cuda_estimate.product_2bit(state_codes, screen.packed[0])
