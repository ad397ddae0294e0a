"""Estimates a decode step's time on a GPU: its bytes over the memory's bandwidth, and a fixed cost for each launch.

The constants are round assumptions. None has been fitted to a card.
"""

from dataclasses import dataclass

from logitsurgery.runtime_patch.kernels.cost import CUDA_LAUNCHES, step_traffic, typical_rescored

_LAUNCH_US = 4.0  # What a kernel costs the device beside its bytes, even in a CUDA graph.
_LAUNCHES_PER_LAYER = 10
_PRUNED_LAUNCHES = 3  # The product, the fill with -inf, and the scatter.


@dataclass(frozen=True)
class GpuCost:
    gb_per_s: float
    launch_us: float = _LAUNCH_US

    def microseconds(self, nbytes: float, launches: int) -> float:
        return nbytes / self.gb_per_s / 1e3 + launches * self.launch_us

    def body(self, nbytes: float, layers: int) -> float:
        return self.microseconds(nbytes, layers * _LAUNCHES_PER_LAYER)

    def head(self, nbytes: float, is_pruned: bool = False) -> float:
        return self.microseconds(nbytes, _PRUNED_LAUNCHES if is_pruned else 1)

    def screened_head(self, rows: int, hidden_size: int, row_bytes: float, batch: int) -> float:
        """The microseconds of a rescued head's step, with the faster of the 2-bit and the 4-bit screen."""
        traffic = min(
            step_traffic(rows, hidden_size, row_bytes, bits, batch, typical_rescored(rows, bits)) for bits in (2, 4)
        )
        return self.microseconds(traffic, CUDA_LAUNCHES)
