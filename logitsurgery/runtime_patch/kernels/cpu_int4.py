"""A 4-bit screen on torch's own int4 product, for CPUs on which the native kernel can't run."""

import torch
from torch import Tensor

from logitsurgery.runtime_patch.kernels import reference
from logitsurgery.runtime_patch.kernels.interface import Drawn, Estimates, Kernel, Step
from logitsurgery.runtime_patch.kernels.screen import Rounded, Screen

GROUP = 64  # torch's int4 product takes a scale and a zero for each group of this many columns.


class TorchInt4Kernel(Kernel):
    name = "cpu-int4"
    device_type = "cpu"
    bits = 4
    product_rounding = 2**-8

    def pack(self, rounded: Rounded) -> tuple[Tensor, ...]:
        codes = torch.ops.aten._convert_weight_to_int4pack_for_cpu(rounded.codes.int(), 1)
        # torch computes `(code - 8) * scale + zero`, which with these constants is the centred code.
        scale_and_zero = torch.tensor([1, 0.5], dtype=torch.bfloat16, device="cpu")
        return codes, rounded.lead_codes, scale_and_zero.repeat(rounded.codes.numel() // GROUP, 1)

    def estimate(self, screen: Screen, step: Step) -> Estimates:
        codes, lead_codes, scales = screen.packed
        moved = reference.move(screen.basis, step.states)
        # bf16 holds a state's codes exactly, and the product is ten times slower in any other dtype.
        products = torch.ops.aten._weight_int4pack_mm_for_cpu(
            moved.codes.bfloat16(), codes, GROUP, scales.view(-1, len(codes), 2)
        )
        values = reference.combine(moved, products, lead_codes, screen.scale, screen.lead_scale)
        if step.bias is not None:
            values[:, : len(step.bias)] += step.bias
        return Estimates(values, moved.lengths)

    def certify(self, screen: Screen, estimates: Estimates, step: Step) -> tuple[Tensor, Tensor]:
        return reference.certify(screen, estimates, step)

    def fill_probe(self, step: Step) -> None:
        reference.fill_probe(step)

    def draw(self, screen: Screen, step: Step) -> Drawn:
        return reference.draw(screen, self.estimate(screen, step), step)
