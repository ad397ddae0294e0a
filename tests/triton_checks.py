"""Runs the CUDA kernels with no GPU: `interpret` executes them, and `compile` builds them for five kinds of card.

Triton picks its mode as it is imported, so `test_triton.py` runs each in an interpreter of its own.
"""

import os
import sys
from dataclasses import replace

os.environ["TRITON_INTERPRET"] = "1" if sys.argv[1] == "interpret" else "0"

import torch
import triton
from triton.backends.compiler import GPUTarget

from logitsurgery.runtime_patch.kernels import cuda_certify, cuda_estimate, cuda_int4
from logitsurgery.runtime_patch.kernels.check import check_estimates, check_logits
from logitsurgery.runtime_patch.kernels.choose import KERNELS
from logitsurgery.runtime_patch.kernels.interface import EXACT, UNRANKED, Step
from logitsurgery.runtime_patch.kernels.screen import Encoder, build_screen
from tests.screens import rows_of, states_for, top_is_exact


def steps(vocab, hidden_size, dtype):
    """A plain step, and one with everything that is optional."""
    weight = rows_of("heavy-tailed", vocab, hidden_size).to(dtype)
    needs = torch.tensor([[20, 1.0, 0.002], [3, 1.0, torch.inf]])
    plain = Step(states_for(weight, 2).to(dtype), weight, None, needs, None, 40, 1.0, 0.0, dtype)
    places = torch.arange(2 * vocab).view(2, vocab)
    roles = ((places % 3 == 0) * UNRANKED + (places % 101 == 0) * EXACT).to(torch.uint8)
    return plain, replace(plain, bias=torch.linspace(-1, 1, vocab).to(dtype), roles=roles, scale=0.5, cap=9.0)


def int4_product_in_torch(hidden, packed, scales):
    """The int4 product is written in PTX, which the interpreter can't run. This reads its documented layout."""
    codes = torch.stack([packed.int() >> 4 * nibble & 15 for nibble in range(4)], 2).transpose(0, 1).flatten(2)
    weights = (codes - 8) * scales[..., 0].T[..., None].float() + scales[..., 1].T[..., None].float()
    return (hidden.float() @ weights.flatten(1).T).bfloat16()


def interpret():
    cuda_int4.product = int4_product_in_torch
    plain, _ = steps(2300, 150, torch.float32)
    for name, step in (("cuda-2bit", plain), ("cuda-int4", steps(2300, 150, torch.float16)[1])):
        kernel, encoder = KERNELS[name], Encoder(step.rows)
        screen = build_screen(step.rows, encoder, kernel)
        check_estimates(kernel, screen, encoder, replace(step, states=states_for(step.rows, 17).to(step.dtype)))
        certify, results = kernel.certify, []
        kernel.certify = lambda *args, certify=certify, results=results: results.append(certify(*args)) or results[-1]
        check_logits(kernel, screen, step)
        logits, rescored = results[0]
        ranked = None if step.roles is None else step.roles & UNRANKED == 0
        assert top_is_exact(logits, step.states, step.rows, step.bias, 3, ranked) and rescored.max() < 2300
        print(name, "agrees")


class Card:
    """Stands where Triton's driver would, and says which card to compile for."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compile_for_cards():
    """Make the real calls, with launching left out, so that exactly what would be launched is compiled."""
    launch, compiled = triton.JITFunction.run, set()

    def compile_only(function, *args, grid, warmup, **kwargs):
        assert launch(function, *args, grid=grid, warmup=True, **kwargs).asm["cubin"]
        compiled.add(function.__name__)

    triton.JITFunction.run = compile_only
    cases = list(zip(("cuda-int4", "cuda-2bit"), steps(4100, 272, torch.bfloat16), strict=True))
    screens = {name: build_screen(step.rows, Encoder(step.rows), KERNELS[name]) for name, step in cases}
    every = {
        name
        for module in (cuda_certify, cuda_estimate, cuda_int4)
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction)
    }
    for capability in map(int, sys.argv[2:]):
        triton.runtime.driver.set_active(Card(capability))
        compiled.clear()
        for name, step in cases:
            KERNELS[name].certify(screens[name], KERNELS[name].estimate(screens[name], step.states, step.bias), step)
        assert every - compiled == {"_exact_logit", "_final", "_kth_best"}  # These are inlined into the others.
        print("compiled for", capability)


if __name__ == "__main__":
    interpret() if sys.argv[1] == "interpret" else compile_for_cards()
