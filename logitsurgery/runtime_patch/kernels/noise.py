"""Defines the noise with which each engine draws a token. The kernels compute the same noise on the fly."""

import enum
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


class NoiseKind(enum.IntEnum):
    """How the noise is stored or derived. cpu.h repeats these numbers."""

    EXPONENTIAL = 0  # `values` are [M, V] fp32, as `Tensor.exponential_` gives them.
    UNIFORM = 1  # `values` are the [M, V] fp32 uniform numbers from which torch makes exponentials. Only on a CPU.
    VLLM_MURMUR = 2  # vLLM's V2 runner hashes the seed, the position and the token. `values` are [M] int64 seeds.
    SGLANG_MURMUR = 3  # SGLang has the same hash, and reads its range from the other end.
    SPLITMIX = 4  # vLLM's V1 runner on a CPU hashes a seed for each step, and the token. Only on a CPU.


@dataclass(frozen=True)
class Noise:
    kind: NoiseKind
    values: Tensor  # Contiguous, on the states' device.
    positions: Tensor | None = None  # [M] int64, for the two murmur hashes.

    @property
    def is_table(self) -> bool:
        return self.kind in (NoiseKind.EXPONENTIAL, NoiseKind.UNIFORM)

    def exponentials(self, state: int, vocab: int) -> Tensor:
        """[V] float64 on the CPU: one state's noise for every token."""
        values = self.values[state].cpu()
        if self.kind is NoiseKind.EXPONENTIAL:
            return values[:vocab].double()
        if self.kind is NoiseKind.UNIFORM:
            return -torch.log1p(-values[:vocab].double())
        seed = int(values) % 2**64
        if self.kind is NoiseKind.SPLITMIX:
            counters = np.arange(1, vocab + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            bits = _splitmix(_splitmix(np.array([seed], np.uint64)) + counters) >> np.uint64(11)
            return torch.from_numpy(-np.log((bits + 0.5) / 2**53))
        assert self.positions is not None
        prefix = (seed % 2**32, seed >> 32, int(self.positions[state]) % 2**32)
        hashes = _murmur([*(np.array([word], np.uint32) for word in prefix), np.arange(vocab, dtype=np.uint32)])
        if self.kind is NoiseKind.VLLM_MURMUR:
            return torch.from_numpy(-np.log1p(-np.minimum((hashes + 0.5) / 2**32, 1 - 2**-24)))
        return (-(torch.from_numpy(hashes / (2**32 - 1))).log()).clamp(2**-32, torch.finfo(torch.float64).max)


def random_noise(batch: int, device: torch.device, generator: torch.Generator | None = None) -> Noise:
    """Fresh noise, for requests that have no seed, where any draw from the exact distribution is right."""
    seeds, positions = torch.randint(2**62, (2, batch), device=device, generator=generator)
    return Noise(NoiseKind.VLLM_MURMUR, seeds, positions)


def _murmur(words: list[np.ndarray]) -> np.ndarray:
    """Austin Appleby's MurmurHash3, in 32 bits and with a seed of 0."""

    def rotated(values: np.ndarray, bits: int) -> np.ndarray:
        return values << np.uint32(bits) | values >> np.uint32(32 - bits)

    hashes = np.zeros(1, np.uint32)
    for word in words:
        hashes = hashes ^ rotated(word * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
        hashes = rotated(hashes, 13) * np.uint32(5) + np.uint32(0xE6546B64)
    hashes = hashes ^ np.uint32(4 * len(words))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        hashes = (hashes ^ hashes >> np.uint32(shift)) * np.uint32(factor)
    return hashes


def _splitmix(values: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64, by Steele, Lea and Flood."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values
