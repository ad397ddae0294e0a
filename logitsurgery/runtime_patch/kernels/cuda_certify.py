"""`Kernel.certify` in Triton. The formulas are those of `reference.py`.

Every buffer and every launch has a fixed shape, and nothing is read on the host, so a CUDA graph can hold a step. The
chosen rows go into a list that has room for all V, and a fixed number of programs work through however many there are.

The sizes M, H, V and N are those of `cuda_estimate.py`. GROUPS is `Step.groups`, PLACES is the number of seeds padded
to a power of 2, and BLOCKS is the number of blocks of rows that `_grade` works on. A kernel's argument with one of
these names is that size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitsurgery.runtime_patch.kernels import interface
from logitsurgery.runtime_patch.kernels.interface import Estimates, Step, new_results
from logitsurgery.runtime_patch.kernels.screen import Screen

_SIGMAS = tl.constexpr(interface.SIGMAS)
_LEVELS = tl.constexpr(interface.LEVELS)
_UNRANKED = tl.constexpr(interface.UNRANKED)
_EXACT = tl.constexpr(interface.EXACT)
_INFINITY = tl.constexpr(float("inf"))
_CHOSEN = tl.constexpr(127)  # The level of a row that is rescored whatever the tolerance.
_BLOCK = tl.constexpr(2048)  # Rows that one program grades.
_RESCORERS = 1024  # Programs that share a state's list.


def certify(screen: Screen, estimates: Estimates, step: Step) -> tuple[Tensor, Tensor]:
    values, (count, size), groups = estimates.values, step.rows.shape, step.groups
    batch, padded = values.shape
    blocks, places = triton.cdiv(count, _BLOCK.value), max(64, triton.next_power_of_2(step.seeds))
    logits, rescored = new_results(step.states, step.rows, step.dtype)
    best, best_rows = values.new_empty((batch, groups)), rescored.new_empty((batch, groups))
    seeds, sums = values.new_empty((batch, places)), values.new_empty((batch, blocks, _LEVELS.value + 1))
    levels = values.new_empty((batch, count), dtype=torch.int8)
    cuts, listed = torch.empty_like(rescored), rescored.new_empty((batch, count))
    roles = (step.roles, 0 if step.roles is None else step.roles.stride(0))
    head = (step.states, step.rows, step.bias)

    _group_best[groups // 32, batch](values, *roles, best, best_rows, count, padded, groups)
    _seeds[groups, batch](best, best_rows, *head, values, seeds, step.seeds, padded, size, groups, places)
    _grade[blocks, batch](
        *(values, estimates.lengths, screen.error, screen.lead_scale, *roles, step.needs, seeds, logits, levels, sums),
        *(step.scale, step.cap, step.rounding, torch.finfo(step.dtype).max, count, padded, places, bool(step.cap)),
        num_warps=8,
    )
    _cut[(batch,)](sums, step.needs, cuts, rescored, blocks)
    _list[blocks, batch](levels, cuts, listed, rescored, count)
    _rescore[min(_RESCORERS, triton.cdiv(count, 64)), batch](listed, rescored, *head, logits, count, size)
    return logits, rescored


@triton.jit
def _exact_logit(state: tl.tensor, rows: tl.tensor, bias: tl.tensor, row: tl.tensor, H: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((1024,), tl.float32)
    for start in tl.static_range(0, H, 1024):
        column = start + tl.arange(0, 1024)
        weights = tl.load(rows + row.to(tl.int64) * H + column, column < H, 0.0).to(tl.float32)
        sums += weights * tl.load(state + column, column < H, 0.0).to(tl.float32)
    logit = tl.sum(sums)
    if bias is not None:
        logit += tl.load(bias + row).to(tl.float32)
    return logit


@triton.jit
def _final(logits: tl.tensor, scale: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    final = logits * scale
    if CAPPED:
        small = tl.exp(-2 * tl.abs(final) / cap)
        final = tl.where(final < 0, -cap, cap) * (1 - small) / (1 + small)
    return final


@triton.jit(do_not_specialize=["roles_stride"])
def _group_best(
    values: tl.tensor,  # [M, N] estimates
    roles: tl.tensor,  # [M, V] uint8, or None
    roles_stride: tl.tensor,  # 0 if the states share their roles
    best: tl.tensor,  # [M, GROUPS] each group's best ranked estimate, written
    best_rows: tl.tensor,  # [M, GROUPS] its row, written
    V: tl.constexpr,
    N: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """A program searches 32 groups of one state."""
    state, group = tl.program_id(1).to(tl.int64), tl.program_id(0) * 32 + tl.arange(0, 32)
    so_far, so_far_rows = tl.full((32,), -_INFINITY, tl.float32), group
    for start in range(0, V, 64 * GROUPS):
        row = start + tl.arange(0, 64)[:, None] * GROUPS + group[None, :]
        value = tl.load(values + state * N + row, row < V, -_INFINITY)
        counts = value == value
        if roles is not None:
            counts = counts & ((tl.load(roles + state * roles_stride + row, row < V, 0) & _UNRANKED) == 0)
        value = tl.where(counts, value, -_INFINITY)
        top = tl.max(value, 0)
        top_rows = tl.min(tl.where(value == top[None, :], row, V), 0)
        so_far_rows = tl.where(top > so_far, top_rows, so_far_rows)
        so_far = tl.maximum(top, so_far)
    tl.store(best + state * GROUPS + group, so_far)
    tl.store(best_rows + state * GROUPS + group, so_far_rows)


@triton.jit(do_not_specialize=["wanted"])
def _seeds(
    best: tl.tensor,  # [M, GROUPS], from `_group_best`
    best_rows: tl.tensor,  # [M, GROUPS], likewise
    states: tl.tensor,  # [M, H]
    rows: tl.tensor,  # [V, H]
    bias: tl.tensor,  # [V], or None
    values: tl.tensor,  # [M, N] estimates. A seed's is set to -inf, which marks it for `_grade`.
    seeds: tl.tensor,  # [M, PLACES] the seeds' exact logits, and -inf in the spare places, written
    wanted: tl.tensor,  # The number of seeds
    N: tl.constexpr,
    H: tl.constexpr,
    GROUPS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    """A program ranks one group by counting the better ones. Ties go to the lower group, so ranks are distinct."""
    state, group, every = tl.program_id(1).to(tl.int64), tl.program_id(0), tl.arange(0, GROUPS)
    mine, others = tl.load(best + state * GROUPS + group), tl.load(best + state * GROUPS + every)
    rank = tl.sum(((others > mine) | ((others == mine) & (every < group))).to(tl.int32))
    if (rank < wanted) & (mine > -_INFINITY):
        row = tl.load(best_rows + state * GROUPS + group)
        logit = _exact_logit(states + state * H, rows, bias, row, H)
        tl.store(seeds + state * PLACES + rank, tl.where(tl.abs(logit) < _INFINITY, logit, -_INFINITY))
        tl.store(values + state * N + row, -_INFINITY)
    elif rank < PLACES:
        tl.store(seeds + state * PLACES + rank, -_INFINITY)


@triton.jit
def _kth_best(seeds: tl.tensor, top_k: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    """The largest seed that `top_k` seeds reach."""
    mine, reached_by = tl.load(seeds + tl.arange(0, PLACES)), tl.zeros((PLACES,), tl.int32)
    for start in range(0, PLACES, 16):
        others = tl.load(seeds + start + tl.arange(0, 16))
        reached_by += tl.sum((others[None, :] >= mine[:, None]).to(tl.int32), 1)
    return tl.max(tl.where(reached_by >= top_k, mine, -_INFINITY))


@triton.jit(do_not_specialize=["roles_stride"])
def _grade(
    values: tl.tensor,  # [M, N] estimates
    lengths: tl.tensor,  # [M, 2]
    errors: tl.tensor,  # [N] bf16
    lead_scales: tl.tensor,  # [N] bf16
    roles: tl.tensor,  # [M, V] uint8, or None
    roles_stride: tl.tensor,  # 0 if the states share their roles
    needs: tl.tensor,  # [M, 3]
    seeds: tl.tensor,  # [M, PLACES], from `_seeds`
    logits: tl.tensor,  # [M, V], written with the corrected estimates
    levels: tl.tensor,  # [M, V] int8, written: the row's level of harm, CHOSEN, or -1 if it is never rescored
    sums: tl.tensor,  # [M, blocks, LEVELS + 1], written: the block's harm at each level, and last its mass
    scale: tl.tensor,  # The model's factor on its logits
    cap: tl.tensor,  # The model's soft cap on them
    rounding: tl.tensor,  # Logits this close, relative to their size, may tie.
    largest: tl.tensor,  # The largest finite logit
    V: tl.constexpr,
    N: tl.constexpr,
    PLACES: tl.constexpr,
    CAPPED: tl.constexpr,  # Whether there is a soft cap
) -> None:
    """A program grades one block of one state's rows."""
    state, block = tl.program_id(1).to(tl.int64), tl.program_id(0)
    temperature, weighs = tl.load(needs + 3 * state + 1), tl.load(needs + 3 * state + 2) < _INFINITY
    kth = _final(_kth_best(seeds + state * PLACES, tl.load(needs + 3 * state).to(tl.int32), PLACES), scale, cap, CAPPED)
    threshold = kth - rounding * tl.abs(kth)
    if CAPPED:
        share = tl.maximum(threshold / cap, -1.0)
        threshold = cap * tl.log((1 + share) / (1 - share)) / 2

    row = block * _BLOCK + tl.arange(0, _BLOCK)
    value = tl.load(values + state * N + row, row < V, -_INFINITY)
    sigma = tl.load(errors + row, row < V, 0.0).to(tl.float32) * tl.load(lengths + 2 * state)
    sigma += tl.load(lead_scales + row, row < V, 0.0).to(tl.float32) * (tl.load(lengths + 2 * state + 1) / 3)
    role = tl.zeros((_BLOCK,), tl.int32)
    if roles is not None:
        role = tl.load(roles + state * roles_stride + row, row < V, 0).to(tl.int32)
    ranked, is_seed = (role & _UNRANKED) == 0, value == -_INFINITY
    may_be_top = tl.where(value + _SIGMAS * sigma < threshold / scale, 0, 1) == 1  # A NaN makes this true.
    chosen = is_seed | ((role & _EXACT) != 0) | (ranked & may_be_top)

    seed_logits = tl.load(seeds + state * PLACES + tl.arange(0, PLACES))
    final, best = _final(value, scale, cap, CAPPED), _final(tl.max(seed_logits), scale, cap, CAPPED)
    spread = sigma * scale / temperature
    if CAPPED:
        spread *= 1 - (final / cap) * (final / cap)
    spread = tl.minimum(spread, _SIGMAS)
    mass = tl.exp(tl.minimum((final - best) / temperature - spread * spread / 2, 0.0))
    mass = tl.where(ranked & (value != -_INFINITY), mass, 0.0)
    harm = tl.where(chosen, 0.0, mass * tl.minimum(0.4 * spread, 1.0))
    level = tl.minimum(tl.maximum((harm.to(tl.int32, bitcast=True) >> 23) - (128 - _LEVELS), 0), _LEVELS - 1)

    if weighs:
        value -= sigma * spread / 2
    else:
        level = tl.full((_BLOCK,), -1, tl.int32)
    tl.store(logits + state * V + row, tl.minimum(tl.maximum(value, -largest), largest), row < V)
    tl.store(levels + state * V + row, tl.where(chosen, _CHOSEN, tl.where(ranked, level, -1)), row < V)
    if weighs:
        my_sums = sums + (state * tl.num_programs(0) + block) * (_LEVELS + 1)
        for one in range(_LEVELS):
            tl.store(my_sums + one, tl.sum(tl.where(level == one, harm, 0.0)))
        seed_mass = tl.exp((_final(seed_logits, scale, cap, CAPPED) - best) / temperature)
        seed_mass = tl.where(seed_logits > -_INFINITY, seed_mass, 0.0)
        tl.store(my_sums + _LEVELS, tl.sum(mass) + tl.sum(seed_mass) / tl.num_programs(0))


@triton.jit
def _cut(
    sums: tl.tensor,  # [M, BLOCKS, LEVELS + 1], from `_grade`
    needs: tl.tensor,  # [M, 3]
    cuts: tl.tensor,  # [M] the lowest level that is rescored, written
    rescored: tl.tensor,  # [M] the length of each state's list, set to 0
    BLOCKS: tl.constexpr,
) -> None:
    """A program finds the lowest level of harm that one state must rescore to stay within its tolerance."""
    state, level = tl.program_id(0), tl.arange(0, 2 * _LEVELS)
    tolerance = tl.load(needs + 3 * state + 2)
    totals = tl.zeros((2 * _LEVELS,), tl.float32)
    for start in range(0, BLOCKS, 64):
        block = start + tl.arange(0, 64)[:, None]
        written = (block < tl.where(tolerance < _INFINITY, BLOCKS, 0)) & (level[None, :] <= _LEVELS)
        totals += tl.sum(tl.load(sums + (state * BLOCKS + block) * (_LEVELS + 1) + level[None, :], written, 0.0), 0)
    allowed = tolerance * tl.sum(tl.where(level == _LEVELS, totals, 0.0))
    tolerated = (level < _LEVELS) & (tl.cumsum(totals, 0) <= allowed)
    tl.store(cuts + state, tl.sum(tolerated.to(tl.int32)))
    tl.store(rescored + state, 0)


@triton.jit
def _list(
    levels: tl.tensor,  # [M, V], from `_grade`
    cuts: tl.tensor,  # [M], from `_cut`
    listed: tl.tensor,  # [M, V] int32, written: the rows to rescore, in no fixed order
    rescored: tl.tensor,  # [M] the length of each list, raised
    V: tl.constexpr,
) -> None:
    """A program appends one block's chosen rows to its state's list."""
    state, row = tl.program_id(1).to(tl.int64), tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    chosen = tl.load(levels + state * V + row, row < V, -1).to(tl.int32) >= tl.load(cuts + state)
    ones = chosen.to(tl.int32)
    first = tl.atomic_add(rescored + state, tl.sum(ones))
    tl.store(listed + state * V + first + tl.cumsum(ones, 0) - 1, row, chosen)


@triton.jit
def _rescore(
    listed: tl.tensor,  # [M, V], from `_list`
    rescored: tl.tensor,  # [M], likewise
    states: tl.tensor,  # [M, H]
    rows: tl.tensor,  # [V, H]
    bias: tl.tensor,  # [V], or None
    logits: tl.tensor,  # [M, V], overwritten at the listed rows
    V: tl.constexpr,
    H: tl.constexpr,
) -> None:
    """The programs of a state share out its list, and write each listed row's exact logit."""
    state, place = tl.program_id(1).to(tl.int64), tl.program_id(0)
    length = tl.load(rescored + state)
    while place < length:
        row = tl.load(listed + state * V + place)
        tl.store(logits + state * V + row, _exact_logit(states + state * H, rows, bias, row, H))
        place += tl.num_programs(0)
