"""The noise that `torch.multinomial` draws. On a CPU torch takes longer to make the noise than a screened step takes.

So the native kernel runs torch's Mersenne Twister in vectors, from the generator's saved state, and writes the new
state back. The result is checked against torch's own before the first use.
"""

import struct
from functools import cache

import numpy as np
import torch
from torch import Tensor

from logitsurgery.runtime_patch.kernels.cpu import native_uniforms
from logitsurgery.runtime_patch.kernels.noise import Noise, NoiseKind

_WORDS = 624
# `Generator.get_state` starts with the seed, a countdown to the next twist, a flag, and the number of words that have
# been given out. The words follow, in 8 bytes each.
_HEADER = struct.Struct("=QiiQ")


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def multinomial_noise(batch: int, vocab: int, device: torch.device) -> Noise:
    """Advances the device's default generator as `torch.multinomial` does for [batch, vocab] probabilities."""
    values = torch.empty((batch, vocab), dtype=torch.float32, device=device)
    if device.type == "cpu" and _matches_torch() and fill_uniforms(values, torch.default_generator):
        return Noise(NoiseKind.UNIFORM, values)
    return Noise(NoiseKind.EXPONENTIAL, values.exponential_())


def fill_uniforms(uniforms: Tensor, generator: torch.Generator, path: int | None = None) -> bool:
    """Fill `uniforms` from `generator`.

    Returns False, leaving the generator alone, if another thread drew meanwhile.
    """
    before = generator.get_state()
    after = before.clone()
    seed, countdown, flag, _ = _HEADER.unpack_from(after.numpy().data)
    stored = after.numpy()[_HEADER.size : _HEADER.size + 8 * _WORDS].view(np.uint64)
    words = stored.astype(np.uint32)
    used = native_uniforms(words.ctypes.data, _WORDS + 1 - countdown, uniforms, path)
    stored[:] = words
    _HEADER.pack_into(after.numpy().data, 0, seed, _WORDS + 1 - used, flag, used)
    if not generator.get_state().equal(before):
        return False
    generator.set_state(after)
    return True


@cache
def _matches_torch() -> bool:
    """Whether the native kernel is there, and reproduces this torch build's random numbers and generator state."""
    ours, theirs = (torch.Generator("cpu").manual_seed(1) for _ in range(2))
    try:
        for count in (5, 1001, 40_000):
            uniforms, expected = torch.empty((2, count), dtype=torch.float32, device="cpu")
            fill_uniforms(uniforms, ours)
            expected.exponential_(generator=theirs)
            draws = [torch.rand(1, generator=generator, device="cpu") for generator in (ours, theirs)]
            if not torch.allclose(uniforms, -torch.expm1(-expected), rtol=1e-5, atol=0) or not torch.equal(*draws):
                return False
    except (RuntimeError, ValueError, struct.error):
        return False
    return True
