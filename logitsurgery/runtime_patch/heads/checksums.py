"""Checksums that show any change to a tensor's bytes, for about the cost of one product with it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from logitsurgery.runtime_patch.kernels.cpu import native_checksums

_SUMS = 4  # A changed row escapes one sum with a chance of at most 1 in 512, for rows of up to 32 KB.
_CHUNK_BYTES = {"cpu": 1 << 21, "cuda": 1 << 24}  # A chunk's float64 copy is twice this size.
_BLOCK_BYTES = 4096


def row_checksums(rows: Tensor) -> Tensor:
    """One or more checksums for each row, returned on the CPU. Only checksums from the same device are comparable."""
    data = rows.detach().contiguous().view(torch.uint8)
    sums = native_checksums(data) if data.is_cpu else None
    return portable_checksums(data) if sums is None else sums


def portable_checksums(data: Tensor) -> Tensor:
    """[N, 4] for bytes [N, B]: sums of each row's 32-bit words, times seeded random whole numbers.

    Every sum stays below 2^53, so float64 holds it exactly, whatever the device and the order of the additions.
    """
    padding = -data.shape[1] % 4
    words = (data.shape[1] + padding) // 4
    bound = 2**22 // words
    generator = torch.Generator("cpu").manual_seed(0)
    factors = torch.randint(1, bound + 1, (words, _SUMS), generator=generator, dtype=torch.float64, device="cpu")
    factors, sums = factors.to(data.device), []
    for chunk in data.split(max(1, _CHUNK_BYTES.get(data.device.type, 1 << 21) // data.shape[1])):
        if padding or chunk.storage_offset() % 4:
            chunk = F.pad(chunk, (0, padding)).clone()
        sums.append(chunk.view(torch.int32).double() @ factors)
    return torch.cat(sums).cpu()


def checksums(tensors: list[Tensor]) -> Tensor:
    """Checksums for tensors of any shape, with one row of sums for each block of their bytes."""
    sums = []
    for tensor in tensors:
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        whole = len(data) // _BLOCK_BYTES * _BLOCK_BYTES
        blocks = (data[:whole].view(-1, _BLOCK_BYTES), data[None, whole:])
        sums += [row_checksums(block) for block in blocks if block.numel()]
    return torch.cat(sums)
