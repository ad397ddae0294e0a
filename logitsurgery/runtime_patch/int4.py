"""Int4 rows: their device-neutral stored form, and their product on each device's kernel."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from logitsurgery.errors import SurgeryError

GROUP = 64  # columns that share a scale and a zero
ROW_TILE = 64  # the kernels work on whole tiles of rows
CUDA_TILES = (8, 16, 32)  # of positions; each is a kernel of its own


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def screen_row_bytes(hidden_size: int) -> int:
    return round_up(hidden_size, GROUP) // GROUP * (GROUP // 2 + 4)


@dataclass(frozen=True)
class Int4Rows:
    """`weight = (code - 8) * scale + zero`, with the columns padded to whole groups."""

    codes: Tensor  # [N, H / 2] uint8, the even column in the high half
    scales: Tensor  # [N, H / GROUP] bf16
    zeros: Tensor  # [N, H / GROUP] bf16

    @classmethod
    def quantize(cls, weight: Tensor) -> "Int4Rows":
        """Asymmetric round-to-nearest, then a least-squares fit of each group's grid to its codes."""
        groups = F.pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        scales = (high - low) / 15
        zeros = low + 8 * scales

        def nearest(scales: Tensor, zeros: Tensor) -> Tensor:
            return (groups - zeros).div_(scales.clamp(min=1e-30)).round_().clamp_(-8, 7)

        steps = nearest(scales, zeros)
        middle = steps.mean(-1, keepdim=True)
        steps -= middle
        scales = (steps * groups).sum(-1, keepdim=True) / steps.square().sum(-1, keepdim=True).clamp(min=1e-6)
        scales = scales.clamp(min=0).bfloat16()
        zeros = (groups.mean(-1, keepdim=True) - scales * middle).bfloat16()
        codes = nearest(scales.float(), zeros.float()).add_(8).to(torch.uint8).flatten(1)
        return cls(codes[:, 0::2] << 4 | codes[:, 1::2], scales.squeeze(-1), zeros.squeeze(-1))

    def __getitem__(self, rows: slice | Tensor) -> "Int4Rows":
        return Int4Rows(self.codes[rows], self.scales[rows], self.zeros[rows])

    def __len__(self) -> int:
        return len(self.codes)

    def unpacked(self) -> Tensor:
        return torch.stack((self.codes >> 4, self.codes & 15), dim=-1).flatten(1)

    def dequantize(self) -> Tensor:
        steps = self.unpacked().unflatten(1, (-1, GROUP)).float() - 8
        return (steps * self.scales.float()[..., None] + self.zeros.float()[..., None]).flatten(1)


class Int4Product(nn.Module):
    """[M, H] -> [M, width] in bf16, with the rows packed for one kind of device. Rows past the given ones are zero."""

    packed: Tensor
    grid: Tensor  # [H / GROUP, width, 2] bf16 scales and zeros, held as int16 so that `model.float()` leaves them

    def __init__(self, rows: Int4Rows, device: torch.device, width: int | None = None) -> None:
        super().__init__()
        if device.type not in ("cpu", "cuda"):
            raise SurgeryError(f"Rescue runs on cpu and cuda, not {device.type}. Prune without --rescue.")
        self.device_type, self.columns = device.type, 2 * rows.codes.shape[1]
        extra = (0, 0, 0, (width or round_up(len(rows), ROW_TILE)) - len(rows))
        padded = Int4Rows(F.pad(rows.codes, extra), F.pad(rows.scales, extra), F.pad(rows.zeros, extra))
        grid = torch.stack((padded.scales.T, padded.zeros.T), dim=-1).contiguous()
        self.register_buffer("grid", grid.view(torch.int16).to(device), persistent=False)
        try:
            self.register_buffer("packed", self._pack(padded, device), persistent=False)
            self._check(padded)
        except Exception as error:  # Triton raises many kinds
            raise SurgeryError(
                f"The int4 product does not run on {device} ({error}). CUDA needs Triton, and an NVIDIA card of "
                "compute capability 8.0 or higher. Prune without --rescue."
            ) from error

    def _pack(self, rows: Int4Rows, device: torch.device) -> Tensor:
        step = 64 * ROW_TILE  # unpacked codes are large, and tiles are packed independently
        blocks = (rows[start : start + step].unpacked() for start in range(0, len(rows), step))
        if device.type == "cuda":
            from logitsurgery.runtime_patch import cuda_screen

            return torch.cat([cuda_screen.pack(block) for block in blocks], 1).contiguous().to(device)
        return torch.cat([torch.ops.aten._convert_weight_to_int4pack_for_cpu(block.int(), 1) for block in blocks])

    def _check(self, rows: Int4Rows) -> None:
        """torch's layout is private and Triton compiles anew on each machine, so prove each kernel on this device."""
        sample = torch.linspace(0, len(rows) - 1, 256, device="cpu").long()
        for batch in CUDA_TILES if self.device_type == "cuda" else (1,):
            steps = torch.arange(batch * self.columns, device="cpu", dtype=torch.float32)
            probe = steps.square().sin().view(batch, -1).bfloat16()
            expected = probe.float() @ rows[sample].dequantize().T
            found = self(probe.to(self.packed.device)).float().cpu()[:, sample]
            if not (found - expected).norm() <= 0.02 * expected.norm():
                raise RuntimeError(f"it gave a wrong product under torch {torch.__version__}")

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(torch.bfloat16)  # the CPU kernel is ten times slower in any other dtype
        if hidden.shape[1] < self.columns:
            hidden = F.pad(hidden, (0, self.columns - hidden.shape[1]))
        if self.device_type == "cuda":
            from logitsurgery.runtime_patch import cuda_screen

            tile = next((tile for tile in CUDA_TILES if len(hidden) <= tile), CUDA_TILES[-1])
            return cuda_screen.product(hidden.contiguous(), self.packed, self.grid, tile)
        grid = self.grid.view(torch.bfloat16)
        return torch.ops.aten._weight_int4pack_mm_for_cpu(hidden.contiguous(), self.packed, GROUP, grid)
