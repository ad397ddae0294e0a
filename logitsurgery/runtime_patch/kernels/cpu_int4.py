"""A 4-bit screen on torch's own int4 product, for CPUs on which the native kernel can't run."""

import torch
import torch.nn.functional as F
from torch import Tensor

from logitsurgery.runtime_patch.kernels import reference
from logitsurgery.runtime_patch.kernels.interface import Estimates, Kernel, Step
from logitsurgery.runtime_patch.kernels.screen import Rounded, Screen

GROUP = 64  # The int4 products take a scale and a zero for each group of this many columns.


def whole_groups(codes: Tensor) -> Tensor:
    return F.pad(codes, (0, -codes.shape[1] % GROUP))


def unit_scales(groups: int, rows: int, device: torch.device) -> Tensor:
    """[groups, rows, 2] scales of 1 and zeros of 0.5, with which `(code - 8) * scale + zero` is the centred code."""
    return torch.tensor([1, 0.5], dtype=torch.bfloat16, device=device).repeat(groups, rows, 1)


class TorchInt4Kernel(Kernel):
    name = "cpu-int4"
    device_type = "cpu"
    bits = 4
    product_rounding = 2**-8

    def pack(self, rounded: Rounded) -> tuple[Tensor, ...]:
        codes = whole_groups(rounded.codes).int()
        return torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1), rounded.lead_codes

    def arrange(self, *packed: Tensor) -> tuple[Tensor, ...]:
        codes, lead_codes = packed
        return codes, lead_codes, unit_scales(2 * codes.shape[1] // GROUP, len(codes), codes.device)

    def estimate(self, screen: Screen, states: Tensor, bias: Tensor | None) -> Estimates:
        codes, lead_codes, scales = screen.packed
        moved = reference.move(screen.basis, states)
        # bf16 holds a state's codes exactly, and the product is ten times slower in any other dtype.
        products = torch.ops.aten._weight_int4pack_mm_for_cpu(
            whole_groups(moved.codes).bfloat16(), codes, GROUP, scales
        )
        values = reference.combine(moved, products, lead_codes, screen.scale, screen.lead_scale)
        if bias is not None:
            values[:, : len(bias)] += bias
        return Estimates(values, moved.lengths)

    def certify(self, screen: Screen, estimates: Estimates, step: Step) -> tuple[Tensor, Tensor]:
        return reference.certify(screen, estimates, step)
