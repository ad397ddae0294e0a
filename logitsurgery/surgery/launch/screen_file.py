"""Builds the screen of a GGUF head, and writes it as engines/llama_cpp/screen_files.h describes."""

from pathlib import Path

import torch
from torch import Tensor

from logitsurgery.runtime_patch.heads.building import FullPrecision, building
from logitsurgery.runtime_patch.kernels.basis import SAMPLED_ROWS
from logitsurgery.runtime_patch.kernels.choose import KERNELS
from logitsurgery.runtime_patch.kernels.screen import ROW_TILE, Encoder, build_screen
from logitsurgery.surgery.checkpoint.gguf_file import GgufTensor
from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.io.storage import staged_file
from logitsurgery.surgery.launch.library import seal_screen
from logitsurgery.surgery.launch.rows import expand_rows

_LINE = 64  # The header takes this many bytes, and each part starts at a multiple of this size.
_CHUNK_ROWS = 16 * ROW_TILE


def write_screen(head: GgufTensor, path: Path, ggml: str | None) -> None:
    content = bytearray(_LINE)
    for pieces in _build(head, ggml):
        for piece in pieces:
            content += piece.contiguous().view(torch.uint8).numpy().data
        content += bytes(-len(content) % _LINE)
    seal_screen(content, path.name)
    with staged_file(path) as partial:
        partial.write_bytes(content)


def _build(head: GgufTensor, ggml: str | None) -> list[tuple[Tensor, ...]]:
    """Each of `Screen.tensors()` in pieces. Only one chunk of the head is dequantized at a time."""
    count, chunks = head.shape[0], []
    with (
        building(head.name, torch.device("cpu")),
        FullPrecision(),
        progress("Building the screen", "rows", count) as advance,
    ):
        encoder = Encoder(torch.from_numpy(expand_rows(head, slice(None, None, -(-count // SAMPLED_ROWS)), ggml)))
        for start in range(0, count, _CHUNK_ROWS):
            rows = torch.from_numpy(expand_rows(head, slice(start, start + _CHUNK_ROWS), ggml))
            chunks.append(build_screen(rows, encoder, KERNELS["cpu-avx2"]).row_tensors)  # Same layout on every CPU.
            advance(len(rows))
    return [*zip(encoder.basis.tensors()), *zip(*chunks, strict=True)]
