"""Times each head for one sequence, against the fastest dense product that this machine has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.heads.pruned import Scatter
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.surgery.bench.contenders import build_contenders
from logitsurgery.surgery.bench.head import STATES, time_heads
from logitsurgery.surgery.bench.products import FastestDense, Product
from logitsurgery.surgery.bench.timing import describe
from logitsurgery.surgery.io.progress import stage

_SECONDS = 2.0


@dataclass(frozen=True)
class Speeds:
    speedups: dict[str, float]  # The key is the head's name. A head with no kernel on this machine has no entry.
    baseline: str  # The dense product that was fastest.
    hardware: str
    screen_bytes: int | None  # None if a rescued head gains nothing here, and would use the dense product.


def pruned_name(size: int) -> str:
    return f"pruned-{size}"


def trimmed_name(size: int) -> str:
    return f"trimmed-{size}"


@torch.inference_mode()
@stage("Timing the heads")
def measure_speeds(
    weight: Tensor,
    transform: Transform,
    hidden: Tensor,
    keepsets: Sequence[Sequence[int]],
    trimmed: Sequence[Sequence[int]],
) -> Speeds:
    """`weight` has the dtype to time in. `hidden` holds real states, since rescue's time depends on them."""
    contenders = build_contenders(weight, (0,), transform)
    heads = {"full": contenders.heads["full"], "w4a16": contenders.heads["int4"]}
    screen = contenders.rescue.head
    if screen:
        heads["rescue"] = contenders.heads["rescue"]
    if weight.is_cpu and weight.shape[1] % 64 == 0:
        heads["w8a16"] = _int8_product(weight)
    heads |= {pruned_name(len(ids)): _pruned_product(weight, ids) for ids in keepsets}
    heads |= {trimmed_name(len(ids)): FastestDense(weight[list(ids)]) for ids in trimmed}
    order = torch.randperm(len(hidden), generator=torch.Generator().manual_seed(0))
    states = hidden[order[:STATES]].to(weight.device, weight.dtype)
    timings = list(time_heads(replace(contenders, heads=heads), states, [1], _SECONDS))
    speedups = {timing.kind: timing.speedup for timing in timings}
    hardware = f"{describe(weight.device)}, in {str(weight.dtype).removeprefix('torch.')}"
    return Speeds(speedups, timings[0].baseline, hardware, screen.nbytes if screen else None)


def _pruned_product(weight: Tensor, keep_ids: Sequence[int]) -> Product:
    ids = tuple(sorted(keep_ids))
    short, scatter = FastestDense(weight[list(ids)]), Scatter(Marker(ids, len(weight)), weight.device)
    return lambda states: scatter(short(states))


def _int8_product(weight: Tensor) -> Product:
    """torch's CPU product for 8-bit rows. Its time does not depend on the values, so they are all 1."""
    codes, scales = torch.ones(weight.shape, dtype=torch.int8), weight.new_ones(len(weight))
    return lambda states: torch.ops.aten._weight_int8pack_mm(states, codes, scales)
