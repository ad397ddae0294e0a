"""`Kernel.draw` in Triton, in three launches, and `Kernel.fill_probe`. `cuda_workspace.py` names a record's fields.

The seeds give a first token, which is nearly always right. All programs then list the tokens that could beat the first
token, or change whether the cut-offs keep it. Last, one program for each state draws from that list. If the list turns
out too short, that program first lists every token that the cut-offs could keep.
"""

import triton
import triton.language as tl

from logitsurgery.runtime_patch.kernels import cuda_workspace as ws
from logitsurgery.runtime_patch.kernels.cuda_certify import rescore_seeds
from logitsurgery.runtime_patch.kernels.cuda_noise import gumbel_noise, noise_arguments, noise_of_state
from logitsurgery.runtime_patch.kernels.cuda_shared import (
    exact_finals,
    exact_products,
    final_of,
    key_of,
    next_chosen,
    probe_argument,
    probed,
    row_of,
    scanned_rows,
    upper_bounds,
    value_of,
)
from logitsurgery.runtime_patch.kernels.interface import Drawn, Estimates, Step, new_drawn
from logitsurgery.runtime_patch.kernels.screen import Screen

_REQUEST_VALUES = ["probe_stride", "noise_kind", "seeds"]
_REQUEST_TENSORS = ["probe", "table", "noise_seeds", "positions"]


def draw(screen: Screen, estimates: Estimates, step: Step) -> Drawn:
    work, (batch, size), count = estimates.workspace, step.states.shape, step.rows.shape[0]
    assert work is not None
    width, padded, drawn = screen.basis.width, screen.scale.shape[0], new_drawn(step)
    rescore_seeds(screen, step, work, drawn.rescored)
    arguments = (
        *(step.rows, step.bias, step.finals, screen.error, screen.lead_scale, step.banned, *probe_argument(step, work)),
        *(
            *noise_arguments(step.noise, work, drawn.tokens),
            work,
            drawn.tokens,
            drawn.logits,
            drawn.rescored,
            step.seeds,
        ),
        *(float(step.scale), float(step.cap), step.rounding, ws.rounding_mode(step), count, padded, size, width),
        *(ws.record_length(width, padded), ws.CONSTANTS),
    )
    _draw[batch, -(-count // ws.SCANNED.value)](*arguments, False, num_warps=ws.PARTS.value, maxnreg=255)
    _draw[batch, 1](*arguments, True, num_warps=ws.PARTS.value, maxnreg=255)
    return drawn


def fill_probe(step: Step) -> None:
    assert step.probe is not None
    table = step.sampling_table(pin_memory=step.probe.is_cuda).to(step.probe.device, non_blocking=True)
    (batch, size), count = step.states.shape, step.rows.shape[0]
    _fill_probe[batch, -(-count // ws.SCANNED.value)](
        *(step.states, step.rows, step.bias, step.finals, step.probe, step.probe.stride(0), table),
        *(float(step.scale), float(step.cap), ws.rounding_mode(step), count, size, ws.CONSTANTS),
        num_warps=ws.PARTS.value,
        maxnreg=128,
    )


@triton.jit(do_not_specialize=["probe_stride"], do_not_specialize_on_alignment=["states", "probe"])
def _fill_probe(
    states: tl.tensor,  # [M, H]
    rows: tl.tensor,  # `rows` to `probe_stride` are as in `_draw`.
    bias: tl.tensor,
    finals: tl.tensor,
    probe: tl.tensor,
    probe_stride: tl.tensor,
    samplings: tl.tensor,  # `Step.sampling_table`
    scale: tl.tensor,
    cap: tl.tensor,
    ROUNDING: tl.constexpr,
    V: tl.constexpr,
    H: tl.constexpr,
    CONSTANTS: tl.constexpr,
) -> None:
    state, row = tl.program_id(0).to(tl.int64), scanned_rows(tl.program_id(1), tl.num_programs(1))
    probe_row = tl.load(samplings + state * ws.SAMPLING_FIELDS + ws.PROBE_ROW)
    logit = probed(probe, probe_stride, probe_row, row, V)
    places = tl.where(logit != logit, tl.cumsum((logit != logit).to(tl.int32), 0), 0)
    count = tl.max(places)
    for start in range(0, count, ws.AT_ONCE):
        some, wanted = next_chosen(row, places, start), start + tl.arange(0, ws.AT_ONCE) < count
        products = exact_products(states + state * H, rows, some, wanted, H)
        exact = exact_finals(products, bias, finals, some, scale, cap, ROUNDING)
        tl.store(probe + probe_row.to(tl.int64) * probe_stride + some, exact, wanted)


@triton.jit
def _listed(keys: tl.tensor, start: tl.tensor, count: tl.tensor) -> tl.tensor:
    at = start + tl.arange(0, 64)
    return tl.load(keys + at, at < count, ws.NO_LOGIT)


@triton.jit
def _ranks(
    keys: tl.tensor, count: tl.tensor, mine: tl.tensor, best: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For 64 keys of a list: the number of higher logits, and the mass of the tokens that top-p would cut later."""
    higher, mass = tl.zeros((64,), tl.int32), tl.zeros((64,), tl.float32)
    for start in range(0, count, 64):
        theirs = _listed(keys, start, count)
        is_higher = value_of(theirs)[None, :] > value_of(mine)[:, None]
        wins_tie = (value_of(theirs)[None, :] == value_of(mine)[:, None]) & (
            row_of(theirs)[None, :] > row_of(mine)[:, None]
        )
        higher += tl.sum(is_higher.to(tl.int32), 1)
        mass += tl.sum(tl.where(is_higher | wins_tie, tl.exp((value_of(theirs) - best) / temperature)[None, :], 0.0), 1)
    return higher, mass


@triton.jit
def _scores(
    logits: tl.tensor, row: tl.tensor, temperature: tl.tensor, is_greedy: tl.tensor, noise: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    if not is_greedy:
        logits = logits / temperature + gumbel_noise(noise, row, V)
    return logits


@triton.jit
def _choose(
    record: tl.tensor, keys: tl.tensor, count: tl.tensor, known: tl.tensor, noise: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The plain sampler on a list of exact logits. The list holds every token whose logit is at least `known`.

    Returns the token's key, its score, a *floor* below which no token matters, and a *depth*. The token is right if
    the list has every token from that depth up, and every token above the floor that has a better score.
    """
    temperature, top_k = tl.load(record + ws.TEMPERATURE), tl.load(record + ws.TOP_K).to(tl.int32)
    top_p, min_p = tl.load(record + ws.TOP_P), tl.load(record + ws.MIN_P)
    is_greedy = temperature == 0
    temperature, top_k = tl.where(is_greedy, 1.0, temperature), tl.where(is_greedy, 0, top_k)
    best = tl.full((), -ws.LARGEST_FLOAT, tl.float32)
    for start in range(0, count, 64):
        best = tl.maximum(best, tl.max(value_of(_listed(keys, start, count))))
    min_p_floor = tl.where(is_greedy, best, tl.maximum(best + temperature * tl.log(min_p), -ws.LARGEST_FLOAT))

    # Top-p is a share of `total`. Tokens that tie with the k-th may yet drop out, so they count once it is known.
    kth, ranked = best, tl.where(top_k > 0, count, 0)
    for start in range(0, ranked, 64):
        mine = _listed(keys, start, count)
        higher, _ = _ranks(keys, count, mine, best, temperature)
        kth = tl.minimum(kth, tl.min(tl.where(higher < top_k, value_of(mine), best)))
    kth = tl.where((top_k > 0) & (count >= top_k), tl.maximum(kth, -ws.LARGEST_FLOAT), -ws.LARGEST_FLOAT)
    floor, is_after_min_p = (
        tl.maximum(kth, min_p_floor),
        (tl.load(record + ws.TOP_P_ORDER).to(tl.int32) & ws.AFTER_MIN_P) != 0,
    )
    counted_from, total = tl.where(is_after_min_p, floor, kth), tl.zeros((), tl.float32)
    for start in range(0, ranked, 64):
        logit = value_of(_listed(keys, start, count))
        is_counted = (logit > counted_from) | ((logit == counted_from) & (known <= counted_from))
        total += tl.sum(tl.where(is_counted, tl.exp((logit - best) / temperature), 0.0))

    # The first pass finds the token. The second finds the least mass above any better score that top-p cuts.
    score, key = tl.full((), -ws.INFINITY, tl.float32), tl.full((), ws.NO_LOGIT, tl.int64)
    least_cut = tl.full((), ws.INFINITY, tl.float32)
    for is_second_pass in tl.static_range(2):
        for start in range(0, tl.where((top_p < 1) | (is_second_pass == 0), count, 0), 64):
            mine = _listed(keys, start, count)
            _, above = _ranks(keys, tl.where(top_p < 1, count, 0), mine, best, temperature)
            is_cut = (above > 0) & (above >= top_p * total)
            scores = _scores(value_of(mine), row_of(mine), temperature, is_greedy, noise, V)
            scores = tl.where(value_of(mine) >= floor, scores, -ws.INFINITY)
            if is_second_pass:
                least_cut = tl.minimum(least_cut, tl.min(tl.where(is_cut & (scores > score), above, ws.INFINITY)))
            else:
                scores = tl.where(is_cut, -ws.INFINITY, scores)
                highest = tl.max(scores)
                its_key = tl.max(tl.where((scores == highest) & (scores > -ws.INFINITY), mine, ws.NO_LOGIT))
                key = tl.where(highest > score, its_key, tl.where(highest == score, tl.maximum(key, its_key), key))
                score = tl.maximum(score, highest)

    # A cut token with a better score stays cut if top_k more tokens, each as likely as one at the depth, can't save it.
    depth = best + temperature * tl.log((least_cut / top_p - total) / tl.maximum(top_k, 1))
    depth -= tl.where(known == ws.INFINITY, ws.MARGIN, 0.0)  # Tokens yet to be listed will lower the depth.
    depth = tl.minimum(tl.where(depth == depth, depth, -ws.INFINITY), tl.where(top_k > 0, value_of(key), best))
    has_cut_off = is_greedy | (top_k > 0) | (min_p > 0)
    lowest = tl.where(top_p < 1, counted_from, floor)
    return key, score, lowest, tl.where(has_cut_off, tl.maximum(depth, lowest), ws.INFINITY)


@triton.jit
def _add_to_list(
    record: tl.tensor,
    head: tl.tensor,
    noise: tl.tensor,
    row: tl.tensor,
    score: tl.tensor,
    floor: tl.tensor,
    depth: tl.tensor,
    ROUNDING: tl.constexpr,
    V: tl.constexpr,
    N: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    """List the rows that reach `depth`, or both `floor` and `score`. Returns the number of rows rescored."""
    rows, bias, finals, errors, lead_scales, banned, probe, probe_stride, scale, cap, rounding = head
    temperature, probe_row = tl.load(record + ws.TEMPERATURE), tl.load(record + ws.PROBE_ROW)
    estimates = tl.load(record + ws.STATE + 2 * D + row, row < V, 0.0)
    bound = final_of(upper_bounds(record, estimates, errors, lead_scales, row, V), scale, cap) + 2e-5 * cap
    bound *= tl.where(bound < 0, 1 - rounding, 1 + rounding)
    edited = probed(probe, probe_stride, probe_row, row, V)
    bound = tl.where(edited == ws.PROBE, bound, edited)
    bound = tl.where(bound == bound, bound, ws.INFINITY)
    may_win = _scores(bound, row, temperature, temperature == 0, noise, V) >= score
    chosen = (row < V) & (bound >= floor) & ((bound >= depth) | may_win)
    if banned is not None:
        chosen &= tl.load(banned + row, row < V, 0) == 0

    keys = (record + ws.STATE + 2 * D + N).to(tl.pointer_type(tl.int64))
    length = (record + ws.LISTED).to(tl.pointer_type(tl.int32))
    places = tl.where(chosen, tl.cumsum(chosen.to(tl.int32), 0), 0)
    count = tl.max(places)
    for start in range(0, count, ws.AT_ONCE):
        some, wanted = next_chosen(row, places, start), start + tl.arange(0, ws.AT_ONCE) < count
        its_edit = probed(probe, probe_stride, probe_row, some, V)
        products = exact_products(record + ws.STATE, rows, some, wanted & (its_edit == ws.PROBE), H)
        logits = tl.where(
            its_edit == ws.PROBE, exact_finals(products, bias, finals, some, scale, cap, ROUNDING), its_edit
        )
        wanted &= tl.where(logits < floor, 0, 1) == 1
        # An argmax takes the first NaN, so NaN becomes 1e30, which wins too but overflows no sum.
        logits = tl.where(logits < ws.INFINITY, logits, 1e30)
        first = tl.atomic_add(length, tl.sum(wanted.to(tl.int32)), sem="relaxed")
        tl.store(keys + first + tl.cumsum(wanted.to(tl.int32), 0) - 1, key_of(logits, some), wanted)
    return tl.sum((chosen & (edited == ws.PROBE)).to(tl.int32))


@triton.jit(do_not_specialize=_REQUEST_VALUES, do_not_specialize_on_alignment=_REQUEST_TENSORS)
def _draw(
    rows: tl.tensor,  # [V, H]
    bias: tl.tensor,  # [V], or None
    finals: tl.tensor,  # `Step.finals`, or None
    errors: tl.tensor,  # [N] bf16
    lead_scales: tl.tensor,  # [N] bf16
    banned: tl.tensor,  # [N] uint8, or None
    probe: tl.tensor,  # `probe` and `probe_stride` are as in `probed`.
    probe_stride: tl.tensor,
    noise_kind: tl.tensor,  # `noise_kind` to `positions` are from `noise_arguments`.
    table: tl.tensor,
    noise_seeds: tl.tensor,
    positions: tl.tensor,
    work: tl.tensor,
    tokens: tl.tensor,  # `tokens`, `token_logits` and `rescored` are the fields of `Drawn`.
    token_logits: tl.tensor,
    rescored: tl.tensor,
    seeds: tl.tensor,  # `seeds`, `scale`, `cap` and `rounding` are as in `Step`.
    scale: tl.tensor,
    cap: tl.tensor,
    rounding: tl.tensor,
    ROUNDING: tl.constexpr,  # From `cuda_workspace.rounding_mode`
    V: tl.constexpr,
    N: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    RECORD: tl.constexpr,
    CONSTANTS: tl.constexpr,
    IS_LAST: tl.constexpr,
) -> None:
    """In the first launch each program lists its share of one state's rows. In the last, it draws the state's token."""
    state, programs = tl.program_id(0).to(tl.int64), (V + ws.SCANNED - 1) // ws.SCANNED
    record = work + state * RECORD
    head = (rows, bias, finals, errors, lead_scales, banned, probe, probe_stride, scale, cap, rounding)
    noise = noise_of_state(noise_kind, table, noise_seeds, positions, state, V)
    seed_keys = (record + ws.SEEDS).to(tl.pointer_type(tl.int64))
    _, score, floor, depth = _choose(record, seed_keys, seeds, tl.full((), ws.INFINITY, tl.float32), noise, V)
    is_searched = tl.load(record + ws.LARGEST) < ws.INFINITY  # A state with a NaN gets token 0, as from an argmax.
    if not IS_LAST:
        if is_searched:
            row = scanned_rows(tl.program_id(1), programs)
            count = _add_to_list(record, head, noise, row, score, floor, depth, ROUNDING, V, N, H, D)
            tl.atomic_add(rescored + state, count, sem="relaxed")
    else:
        keys = (record + ws.STATE + 2 * D + N).to(tl.pointer_type(tl.int64))
        length = (record + ws.LISTED).to(tl.pointer_type(tl.int32))
        key, its_score, _, its_depth = _choose(record, keys, tl.load(length), depth, noise, V)
        if is_searched & (depth > floor) & (depth < ws.INFINITY) & ((its_score < score) | (its_depth < depth)):
            count = tl.load(rescored + state)
            tl.debug_barrier()  # Every thread has read the length.
            tl.store(length, 0)
            tl.debug_barrier()
            for program in range(programs):
                row = scanned_rows(program, programs)
                count += _add_to_list(record, head, noise, row, score, floor, floor, ROUNDING, V, N, H, D)
            tl.debug_barrier()  # Every thread now reads the keys that some of them stored.
            listed = tl.atomic_add(length, 0, sem="relaxed")
            key, _, _, _ = _choose(record, keys, listed, floor, noise, V)
            tl.store(rescored + state, count)
        tl.store(tokens + state, row_of(key))
        tl.store(token_logits + state, value_of(key))
