"""The noise of `noise.py` that a CUDA step can meet, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from logitsurgery.runtime_patch.kernels import cuda_workspace as ws
from logitsurgery.runtime_patch.kernels.noise import Noise, NoiseKind


def noise_arguments(noise: Noise | None, any_floats: Tensor, any_longs: Tensor) -> tuple[int, Tensor, Tensor, Tensor]:
    """The noise's kind, table, seeds and positions. Dummy tensors replace missing ones, which avoids a recompile."""
    if noise is None or noise.kind is NoiseKind.EXPONENTIAL:
        return int(NoiseKind.EXPONENTIAL), noise.values if noise else any_floats, any_longs, any_longs
    if noise.positions is None:
        raise ValueError(f"The CUDA step has no {noise.kind.name} noise.")
    return int(noise.kind), any_floats, noise.values, noise.positions


@triton.jit
def _murmur_mix(hashes: tl.tensor, word: tl.tensor) -> tl.tensor:
    word = word.to(tl.uint32) * 0xCC9E2D51
    hashes ^= ((word << 15) | (word >> 17)) * 0x1B873593
    return ((hashes << 13) | (hashes >> 19)) * 5 + 0xE6546B64


@triton.jit
def noise_of_state(
    kind: tl.tensor, table: tl.tensor, seeds: tl.tensor, positions: tl.tensor, state: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The kind, the state's row of the table, and the part of the hash that all of its tokens share."""
    seed, position = (
        tl.load(seeds + state, kind != ws.EXPONENTIAL, 0),
        tl.load(positions + state, kind != ws.EXPONENTIAL, 0),
    )
    key = _murmur_mix(_murmur_mix(_murmur_mix(tl.zeros((), tl.uint32), seed), seed >> 32), position)
    return kind, table + state * V, key


@triton.jit
def gumbel_noise(noise: tl.tensor, row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Minus the logarithm of some rows' exponential noise."""
    kind, table, key = noise
    if kind == ws.EXPONENTIAL:
        exponential = tl.load(table + row, row < V, 1.0)
    else:
        hashes = _murmur_mix(key + tl.zeros(row.shape, tl.uint32), row) ^ 16
        hashes = (hashes ^ (hashes >> 16)) * 0x85EBCA6B
        hashes = (hashes ^ (hashes >> 13)) * 0xC2B2AE35
        hashes ^= hashes >> 16
        low, high = hashes.to(tl.float32), (hashes ^ 0xFFFFFFFF).to(tl.float32)
        # The noise is -log(1 - uniform). Each end of its range is worked out from the number that is small there.
        uniform = tl.where(kind == ws.VLLM_MURMUR, low + 0.5, tl.maximum(high, 1.0)) * 2.0**-32
        rest = tl.where(kind == ws.VLLM_MURMUR, tl.maximum(high + 0.5, 256.0), low) * 2.0**-32
        half = uniform / (2 - uniform)  # -log(1 - uniform) is 2 * atanh(half).
        square = half * half
        series = 2 * half * (1 + square * (1 / 3 + square * (1 / 5 + square / 7)))
        exponential = tl.where(uniform < 0.25, series, -tl.log(rest))
    return -tl.log(tl.maximum(exponential, 1e-37))
