"""`Kernel.certify` in Triton, in two launches, of which `Kernel.draw` shares the first.

`cuda_workspace.py` names the sizes and the fields of a record. Within a launch, programs share only integer atomics,
so a step's result does not depend on the order in which they run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitsurgery.runtime_patch.kernels import cuda_workspace as ws
from logitsurgery.runtime_patch.kernels.cuda_shared import (
    exact_finals,
    exact_products,
    final_of,
    is_ordinary,
    key_of,
    next_chosen,
    probe_argument,
    probed,
    roles_of,
    row_of,
    scanned_rows,
    upper_bounds,
    value_of,
)
from logitsurgery.runtime_patch.kernels.interface import Estimates, Step, new_logits
from logitsurgery.runtime_patch.kernels.screen import Screen


def certify(screen: Screen, estimates: Estimates, step: Step) -> tuple[Tensor, Tensor]:
    work, (batch, size), count = estimates.workspace, step.states.shape, step.rows.shape[0]
    assert work is not None
    width, padded, columns = screen.basis.width, screen.scale.shape[0], count + step.padding
    logits, rescored = new_logits(step)
    rescore_seeds(screen, step, work, rescored)
    _rescore[batch, -(-columns // ws.SCANNED.value)](
        *(step.rows, step.bias, screen.error, screen.lead_scale, step.banned, *probe_argument(step, work), work),
        *(logits, rescored, step.seeds, float(step.scale), float(step.cap), step.rounding, torch.finfo(step.dtype).max),
        *(count, columns, size, width, ws.record_length(width, padded), ws.CONSTANTS),
        num_warps=ws.PARTS.value,
        maxnreg=128,  # With no limit given, ptxas spills to reach a round number.
    )
    return logits, rescored


def rescore_seeds(screen: Screen, step: Step, work: Tensor, rescored: Tensor) -> None:
    (batch, size), width = step.states.shape, screen.basis.width
    _seeds[batch, ws.GROUPS.value // ws.AT_ONCE.value](
        *(step.rows, step.bias, step.finals, *probe_argument(step, work), work, rescored, step.seeds, int(step.draws)),
        *(float(step.scale), float(step.cap), ws.rounding_mode(step), step.rows.shape[0], size, width),
        *(ws.record_length(width, screen.scale.shape[0]), ws.CONSTANTS),
        num_warps=ws.PARTS.value,
        maxnreg=128,
    )


@triton.jit(do_not_specialize=["probe_stride", "seeds", "draws"], do_not_specialize_on_alignment=["probe"])
def _seeds(
    rows: tl.tensor,  # [V, H]
    bias: tl.tensor,  # [V], or None
    finals: tl.tensor,  # `Step.finals`, or None
    probe: tl.tensor,  # `probe` and `probe_stride` are as in `probed`.
    probe_stride: tl.tensor,
    work: tl.tensor,
    rescored: tl.tensor,  # [M], set to 0, or for a draw to the number of seeds
    seeds: tl.tensor,  # `seeds`, `draws`, `scale` and `cap` are as in `Step`.
    draws: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    ROUNDING: tl.constexpr,  # From `cuda_workspace.rounding_mode`
    V: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    RECORD: tl.constexpr,
    CONSTANTS: tl.constexpr,
) -> None:
    """Each program ranks a few of one state's groups by counting better groups, and rescores their seeds."""
    record = work + tl.program_id(0).to(tl.int64) * RECORD
    keys = (record + ws.KEYS).to(tl.pointer_type(tl.int64))
    group = tl.program_id(1) * ws.AT_ONCE + tl.arange(0, ws.AT_ONCE)
    key = tl.load(keys + group)
    mine, beaten_by = (key >> 32).to(tl.int32)[:, None], tl.zeros((ws.AT_ONCE, 256), tl.int32)
    for start in range(0, ws.GROUPS, 256):
        other = start + tl.arange(0, 256)[None, :]
        theirs = (tl.load(keys + other) >> 32).to(tl.int32)
        # A tie goes to the lower group, so ranks are distinct.
        beaten_by += ((theirs > mine) | ((theirs == mine) & (other < group[:, None]))).to(tl.int32)
    rank = tl.sum(beaten_by, 1)
    if tl.program_id(1) == 0:
        tl.store(rescored + tl.program_id(0), seeds * draws)
    if tl.min(rank) < seeds:
        is_seed = (rank < seeds) & (key != ws.NO_KEY)
        row = tl.where(is_seed, row_of(key), 0)
        edited = probed(probe, probe_stride, tl.load(record + ws.PROBE_ROW), row, V)
        products = exact_products(record + ws.STATE, rows, row, is_seed & (edited == ws.PROBE), H)
        if draws != 0:
            logits = tl.where(
                edited == ws.PROBE, exact_finals(products, bias, finals, row, scale, cap, ROUNDING), edited
            )
        elif bias is not None:
            logits = products + tl.load(bias + row).to(tl.float32)
        else:
            logits = products
        logits = tl.where(is_seed & (tl.abs(logits) < ws.INFINITY), logits, -ws.INFINITY)
        tl.store((record + ws.SEEDS).to(tl.pointer_type(tl.int64)) + rank, key_of(logits, row), rank < seeds)
        tl.store(record + ws.STATE + 2 * D + row, ws.INFINITY, is_seed)  # No bound then rules a seed out.


@triton.jit
def _threshold(record: tl.tensor, seeds: tl.tensor, scale: tl.tensor, cap: tl.tensor, rounding: tl.tensor) -> tl.tensor:
    """The logit below which a row can neither be among the top k, nor tie with a row that is."""
    top_k, keys = tl.load(record + ws.TOP_K).to(tl.int32), (record + ws.SEEDS).to(tl.pointer_type(tl.int64))
    kth, at = tl.full((64,), -ws.INFINITY, tl.float32), tl.arange(0, 64)
    for start in range(0, seeds, 64):
        mine, reached_by = (
            value_of(tl.load(keys + start + at, start + at < seeds, ws.NO_LOGIT)),
            tl.zeros((64,), tl.int32),
        )
        for others in range(0, seeds, 64):
            theirs = value_of(tl.load(keys + others + at, others + at < seeds, ws.NO_LOGIT))
            reached_by += tl.sum((theirs[None, :] >= mine[:, None]).to(tl.int32), 1)
        kth = tl.maximum(kth, tl.where(reached_by >= top_k, mine, -ws.INFINITY))
    threshold = final_of(tl.max(kth), scale, cap)
    threshold -= rounding * tl.abs(threshold)
    if cap != 0:
        share = tl.maximum(threshold / cap, -1.0)
        threshold = cap * tl.log((1 + share) / (1 - share)) / 2
    return threshold / scale


@triton.jit(do_not_specialize=["probe_stride", "seeds"], do_not_specialize_on_alignment=["probe"])
def _rescore(
    rows: tl.tensor,  # [V, H]
    bias: tl.tensor,  # [V], or None
    errors: tl.tensor,  # [N] bf16
    lead_scales: tl.tensor,  # [N] bf16
    banned: tl.tensor,  # `banned`, `probe` and `probe_stride` are as in `roles_of`.
    probe: tl.tensor,
    probe_stride: tl.tensor,
    work: tl.tensor,
    logits: tl.tensor,  # [M, COLUMNS]
    rescored: tl.tensor,  # [M], raised by the number of rows that are rescored
    seeds: tl.tensor,  # `seeds`, `scale`, `cap` and `rounding` are as in `Step`.
    scale: tl.tensor,
    cap: tl.tensor,
    rounding: tl.tensor,
    limit: tl.tensor,  # The largest finite logit
    V: tl.constexpr,
    COLUMNS: tl.constexpr,  # V + `Step.padding`
    H: tl.constexpr,
    D: tl.constexpr,
    RECORD: tl.constexpr,
    CONSTANTS: tl.constexpr,
) -> None:
    """Each program writes its share of one state's logits: exact where they could matter, and otherwise estimates."""
    state, row = tl.program_id(0).to(tl.int64), scanned_rows(tl.program_id(1), tl.num_programs(1))
    record, written = work + state * RECORD, logits + state * COLUMNS
    value, largest = tl.load(record + ws.STATE + 2 * D + row, row < V, 0.0), tl.load(record + ws.LARGEST)
    if is_ordinary(largest):
        role = roles_of(banned, probe, probe_stride, tl.load(record + ws.PROBE_ROW), row, V)
        bound, threshold = (
            upper_bounds(record, value, errors, lead_scales, row, V),
            _threshold(record, seeds, scale, cap, rounding),
        )
        may_be_top = tl.where(bound < threshold, 0, 1) == 1  # A NaN bound counts as a possible top.
        chosen = (value == -ws.INFINITY) | ((role & ws.EXACT) != 0) | (((role & ws.UNRANKED) == 0) & may_be_top)
        value = tl.minimum(tl.maximum(value, -limit), limit)
    else:
        chosen = tl.where(largest == 0, tl.load(errors + row, row < V, 0.0).to(tl.float32), 0.0) == ws.INFINITY
        value = tl.where(largest == 0, value, float("nan"))
    chosen &= row < V
    tl.store(written + row, tl.where(row < V, value, 0.0), (row < COLUMNS) & ~chosen)
    places = tl.where(chosen, tl.cumsum(chosen.to(tl.int32), 0), 0)
    count = tl.max(places)
    if count > 0:
        tl.atomic_add(rescored + state, count, sem="relaxed")
    for start in range(0, count, ws.AT_ONCE):
        some, wanted = next_chosen(row, places, start), start + tl.arange(0, ws.AT_ONCE) < count
        exact = exact_products(record + ws.STATE, rows, some, wanted, H)
        if bias is not None:
            exact += tl.load(bias + some).to(tl.float32)
        tl.store(written + some, exact, wanted)
