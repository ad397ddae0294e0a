"""`Kernel.certify` in Triton, in three launches. The formulas are those of `reference.py`.

`cuda_workspace.py` names the sizes and the fields of a record. Within a launch, programs share only integer atomics,
so a step's result does not depend on the order in which they run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitsurgery.runtime_patch.kernels import cuda_workspace as ws
from logitsurgery.runtime_patch.kernels.cuda_shared import add_products, first_copy, is_ordinary, roles_of, row_of
from logitsurgery.runtime_patch.kernels.interface import Estimates, Step, new_results
from logitsurgery.runtime_patch.kernels.screen import Screen


def certify(screen: Screen, estimates: Estimates, step: Step) -> tuple[Tensor, Tensor]:
    work, (batch, size), count = estimates.workspace, step.states.shape, step.rows.shape[0]
    width, padded, groups, columns = screen.basis.width, screen.scale.shape[0], step.groups, count + step.padding
    record = ws.record_length(width, padded)
    logits, rescored = new_results(step)
    probe, probe_stride = (work, 0) if step.probe is None else (step.probe, step.probe.stride(0))

    _seeds[batch, groups // ws.AT_ONCE.value](
        *(step.rows, step.bias, work, step.seeds, size, width, groups, record, ws.CONSTANTS),
        num_warps=ws.PARTS.value,
    )
    _grade[batch, -(-columns // ws.GRADED.value)](
        *(screen.error, screen.lead_scale, step.standing, probe, probe_stride, work, logits, rescored, step.seeds),
        *(float(step.scale), float(step.cap), step.rounding, torch.finfo(step.dtype).max),
        *(count, padded, columns, width, record, ws.CONSTANTS),
        num_warps=8,
    )
    _rescore[batch, -(-count // ws.SCANNED.value)](
        *(step.rows, step.bias, work, logits, rescored, count, padded, columns, size, width, record, ws.CONSTANTS),
        num_warps=ws.PARTS.value,
        maxnreg=80,  # With no limit given, ptxas spills to reach 64.
    )
    return logits, rescored


@triton.jit
def _exact_logits(
    record: tl.tensor, rows: tl.tensor, bias: tl.tensor, row: tl.tensor, wanted: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    """One state's fp32 logits for [AT_ONCE] rows. Only the `wanted` ones are read."""
    state = (record + ws.STATE).to(tl.pointer_type(rows.dtype.element_ty))
    rows += row.to(tl.int64)[None, :, None] * H
    within = tl.arange(0, ws.PARTS)[:, None] * 64 + tl.arange(0, 64)[None, :]
    sums = tl.zeros((ws.PARTS, ws.AT_ONCE, ws.COPIES), tl.float32)
    for start in range(0, H, ws.PARTS * 64):
        column = start + within
        weights = tl.load(rows + column[:, None, :], wanted[None, :, None] & (column[:, None, :] < H), 0.0)
        values = tl.load(state + column, column < H, 0.0)
        if weights.dtype == tl.float32:  # Tensor cores are exact only for products of 16-bit values.
            sums += tl.sum(weights * values[:, None, :], 2, keep_dims=True)
        else:
            sums = add_products(weights, values, sums)
    logits = tl.sum(first_copy(sums), 0)
    if bias is not None:
        logits += tl.load(bias + row, wanted, 0.0).to(tl.float32)
    return logits


@triton.jit(do_not_specialize=["seeds"])
def _seeds(
    rows: tl.tensor,  # [V, H]
    bias: tl.tensor,  # [V], or None
    work: tl.tensor,
    seeds: tl.tensor,  # `Step.seeds`
    H: tl.constexpr,
    D: tl.constexpr,
    GROUPS: tl.constexpr,
    RECORD: tl.constexpr,
    CONSTANTS: tl.constexpr,
) -> None:
    """A program ranks a few of one state's groups by counting the better ones, and rescores the seeds among them."""
    record = work + tl.program_id(0).to(tl.int64) * RECORD
    keys = (record + ws.KEYS).to(tl.pointer_type(tl.int64))
    group = tl.program_id(1) * ws.AT_ONCE + tl.arange(0, ws.AT_ONCE)
    key = tl.load(keys + group)
    mine, beaten_by = (key >> 32).to(tl.int32)[:, None], tl.zeros((ws.AT_ONCE, 256), tl.int32)
    for start in range(0, GROUPS, 256):
        other = start + tl.arange(0, 256)[None, :]
        theirs = (tl.load(keys + other) >> 32).to(tl.int32)
        # A tie goes to the lower group, so ranks are distinct.
        beaten_by += ((theirs > mine) | ((theirs == mine) & (other < group[:, None]))).to(tl.int32)
    rank = tl.sum(beaten_by, 1)
    if tl.min(rank) < seeds:
        is_seed, row = (rank < seeds) & (key != ws.NO_KEY), row_of(key)
        logits = _exact_logits(record, rows, bias, row, is_seed, H)
        logits = tl.where(is_seed & (tl.abs(logits) < ws.INFINITY), logits, -ws.INFINITY)
        tl.store(record + ws.SEEDS + rank, logits, rank < seeds)
        tl.store(record + ws.STATE + 2 * D + row, -ws.INFINITY, is_seed)  # An estimate of -inf marks a seed.


@triton.jit
def _final(logits: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Logits as the sampler will see them."""
    final = logits * scale
    if cap != 0:
        small = tl.exp(-2 * tl.abs(final) / cap)
        final = tl.where(final < 0, -cap, cap) * (1 - small) / (1 + small)
    return final


@triton.jit
def _seed_logits(record: tl.tensor, start: tl.tensor, seeds: tl.tensor) -> tl.tensor:
    at = start + tl.arange(0, 64)
    return tl.load(record + ws.SEEDS + at, at < seeds, -ws.INFINITY)


@triton.jit
def _threshold_and_best(
    record: tl.tensor, seeds: tl.tensor, scale: tl.tensor, cap: tl.tensor, rounding: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The logit below which a row can't be among the top k or tie with one that is, and the best seed's final logit."""
    top_k = tl.load(record + ws.TOP_K).to(tl.int32)
    kth, best = tl.full((64,), -ws.INFINITY, tl.float32), tl.full((64,), -ws.INFINITY, tl.float32)
    for start in range(0, seeds, 64):
        mine, reached_by = _seed_logits(record, start, seeds), tl.zeros((64, 64), tl.int32)
        for others in range(0, seeds, 64):
            reached_by += (_seed_logits(record, others, seeds)[None, :] >= mine[:, None]).to(tl.int32)
        kth = tl.maximum(kth, tl.where(tl.sum(reached_by, 1) >= top_k, mine, -ws.INFINITY))
        best = tl.maximum(best, mine)
    threshold = _final(tl.max(kth), scale, cap)
    threshold -= rounding * tl.abs(threshold)
    if cap != 0:
        share = tl.maximum(threshold / cap, -1.0)
        threshold = cap * tl.log((1 + share) / (1 - share)) / 2
    return threshold / scale, _final(tl.max(best), scale, cap)


@triton.jit
def _weigh_tail(
    record: tl.tensor,
    value: tl.tensor,
    sigma: tl.tensor,
    in_tail: tl.tensor,
    chosen: tl.tensor,
    best: tl.tensor,
    seeds: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Add a block's harm at each level and its mass to the record. Returns corrected estimates, and the levels."""
    temperature, final = tl.load(record + ws.TEMPERATURE), _final(value, scale, cap)
    spread = sigma * scale / temperature
    if cap != 0:
        spread *= 1 - (final / cap) * (final / cap)
    spread = tl.minimum(spread, ws.SIGMAS)
    exponent = (final - best) / temperature - spread * spread / 2
    mass = tl.where(in_tail & (exponent == exponent), tl.exp(tl.minimum(exponent, 0.0)), 0.0)
    harm = tl.where(chosen, 0.0, mass * tl.minimum(0.4 * spread, 1.0))
    level = tl.minimum(tl.maximum((harm.to(tl.int32, bitcast=True) >> 23) - (128 - ws.LEVELS), 0), ws.LEVELS - 1)

    total = tl.sum(mass)
    if tl.program_id(1) == 0:
        for start in range(0, seeds, 64):
            logits = _seed_logits(record, start, seeds)
            seed_mass = tl.exp((_final(logits, scale, cap) - best) / temperature)
            total += tl.sum(tl.where(logits > -ws.INFINITY, seed_mass, 0.0))
    slot = tl.arange(0, 2 * ws.LEVELS)
    sums = tl.where(slot == ws.LEVELS, total, 0.0)
    for one in range(tl.max(level) + 1):
        sums = tl.where(slot == one, tl.sum(tl.where(level == one, harm, 0.0)), sums)
    harms = (record + ws.HARMS).to(tl.pointer_type(tl.int64))
    tl.atomic_add(harms + slot, tl.ceil(sums * ws.FIXED_POINT).to(tl.int64), sums > 0, sem="relaxed")
    return value - sigma * spread / 2, level


@triton.jit(do_not_specialize=["probe_stride", "seeds"], do_not_specialize_on_alignment=["probe"])
def _grade(
    errors: tl.tensor,  # [N] bf16
    lead_scales: tl.tensor,  # [N] bf16
    standing: tl.tensor,  # This and the next two are as in `roles_of`.
    probe: tl.tensor,
    probe_stride: tl.tensor,
    work: tl.tensor,
    logits: tl.tensor,  # [M, COLUMNS], written with the corrected estimates
    rescored: tl.tensor,  # [M], set to 0
    seeds: tl.tensor,  # This and the next three are as in `Step`.
    scale: tl.tensor,
    cap: tl.tensor,
    rounding: tl.tensor,
    limit: tl.tensor,  # The largest finite logit
    V: tl.constexpr,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,  # V + `Step.padding`
    D: tl.constexpr,
    RECORD: tl.constexpr,
    CONSTANTS: tl.constexpr,
) -> None:
    """A program writes one block of one state's estimates to the logits, and gives each of those rows its level."""
    state, row = tl.program_id(0).to(tl.int64), tl.program_id(1) * ws.GRADED + tl.arange(0, ws.GRADED)
    record = work + state * RECORD
    value = tl.load(record + ws.STATE + 2 * D + row, row < N, 0.0)
    error, largest = tl.load(errors + row, row < N, 0.0).to(tl.float32), tl.load(record + ws.LARGEST)
    if is_ordinary(largest):
        sigma = error * tl.load(record + ws.REST_LENGTH)
        sigma += tl.load(lead_scales + row, row < N, 0.0).to(tl.float32) * (tl.load(record + ws.LEAD_LENGTH) / 3)
        role = roles_of(standing, probe, probe_stride, tl.load(record + ws.PROBE_ROW), row, V)
        ranked, is_seed = ((role & ws.UNRANKED) == 0) & (row < V), value == -ws.INFINITY
        threshold, best = _threshold_and_best(record, seeds, scale, cap, rounding)
        may_be_top = tl.where(value + ws.SIGMAS * sigma < threshold, 0, 1) == 1  # A NaN makes this true.
        chosen = is_seed | ((role & ws.EXACT) != 0) | (ranked & may_be_top)
        level = tl.full((ws.GRADED,), ws.NEVER, tl.int32)
        if tl.load(record + ws.TOLERANCE) < ws.INFINITY:
            in_tail = ranked & (value != -ws.INFINITY)
            value, level = _weigh_tail(record, value, sigma, in_tail, chosen, best, seeds, scale, cap)
        level = tl.where(chosen, ws.CHOSEN, tl.where(ranked, level, ws.NEVER))
        value = tl.minimum(tl.maximum(value, -limit), limit)
    else:
        level = tl.where(tl.where(largest == 0, error, 0.0) == ws.INFINITY, ws.CHOSEN, ws.NEVER)
        value = tl.where(largest == 0, value, float("nan"))
    tl.store(logits + state * COLUMNS + row, tl.where(row < V, value, 0.0), row < COLUMNS)
    levels = (record + ws.STATE + 2 * D + N).to(tl.pointer_type(tl.int8))
    tl.store(levels + row, tl.where(row < V, level, ws.NEVER).to(tl.int8), row < N)
    if tl.program_id(1) == 0:
        tl.store(rescored + state, 0)


@triton.jit
def _lowest_rescored_level(record: tl.tensor) -> tl.tensor:
    """The harm of all levels below the result is within the state's tolerance."""
    harms = (record + ws.HARMS).to(tl.pointer_type(tl.int64))
    allowed = tl.load(record + ws.TOLERANCE) * tl.load(harms + ws.LEVELS).to(tl.float32)
    return tl.sum((tl.cumsum(tl.load(harms + tl.arange(0, ws.LEVELS)).to(tl.float32), 0) <= allowed).to(tl.int32))


@triton.jit
def _scanned_row(at: tl.tensor) -> tl.tensor:
    """Likely tokens cluster at low ids, so a program of `_rescore` takes strips of 8 rows from all over the head."""
    return (at // 8 * tl.num_programs(1) + tl.program_id(1)) * 8 + at % 8


@triton.jit
def _rescore(
    rows: tl.tensor,  # [V, H]
    bias: tl.tensor,  # [V], or None
    work: tl.tensor,
    logits: tl.tensor,  # [M, COLUMNS], overwritten at the chosen rows
    rescored: tl.tensor,  # [M], raised by the number of chosen rows
    V: tl.constexpr,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    RECORD: tl.constexpr,
    CONSTANTS: tl.constexpr,
) -> None:
    """A program finds the chosen rows in its share of one state's rows, and writes their exact logits."""
    state, row = tl.program_id(0).to(tl.int64), _scanned_row(tl.arange(0, ws.SCANNED))
    record = work + state * RECORD
    levels = (record + ws.STATE + 2 * D + N).to(tl.pointer_type(tl.int8))
    chosen = tl.load(levels + row, row < V, ws.NEVER).to(tl.int32) >= _lowest_rescored_level(record)
    count = tl.sum(chosen.to(tl.int32))
    if count > 0:
        tl.atomic_add(rescored + state, count, sem="relaxed")
        # The estimates have been used, so the slots of this program's own rows can hold its list.
        listed = (record + ws.STATE + 2 * D).to(tl.pointer_type(tl.int32))
        tl.store(listed + _scanned_row(tl.cumsum(chosen.to(tl.int32), 0) - 1), row, chosen)
        tl.debug_barrier()
        for start in range(0, count, ws.AT_ONCE):
            place = start + tl.arange(0, ws.AT_ONCE)
            some = tl.load(listed + _scanned_row(place), place < count, 0)
            exact = _exact_logits(record, rows, bias, some, place < count, H)
            tl.store(logits + state * COLUMNS + some, exact, place < count)
