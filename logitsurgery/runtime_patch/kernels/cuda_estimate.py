"""`Kernel.estimate` in Triton, in two launches. `cuda_workspace.py` names the sizes and the fields of a record."""

import triton
import triton.language as tl

from logitsurgery.runtime_patch.kernels import cuda_workspace as ws
from logitsurgery.runtime_patch.kernels.cuda_shared import (
    add_products,
    final_of,
    first_copy,
    is_ordinary,
    key_of,
    probe_argument,
    probed,
)
from logitsurgery.runtime_patch.kernels.interface import SAMPLING_FIELDS, Estimates, Step
from logitsurgery.runtime_patch.kernels.screen import ROW_TILE, Screen

STATE_TILES = (8, 16, 32)  # The product takes this many states at a time. Each size is compiled on its own.
# A thread's registers for each tile. With no limit given, ptxas aims at a round number, and spills to reach it.
_REGISTERS = {8: 96, 16: 144, 32: 224}


def estimate(screen: Screen, step: Step, bits: int) -> Estimates:
    basis, (codes, lead_codes), (batch, size) = screen.basis, screen.packed, step.states.shape
    width, count, (tiles, blocks, _, _) = basis.width, step.rows.shape[0], codes.shape
    record = ws.record_length(width, tiles * ROW_TILE)
    work = screen.scale.new_empty((batch * (record + SAMPLING_FIELDS),))
    if step.is_uniform:
        common = tuple(map(float, step.samplings[0].numbers))
    else:
        common = (-1.0,) * (SAMPLING_FIELDS - 1)
        work[batch * record :].copy_(step.sampling_table(pin_memory=work.is_cuda).view(-1), non_blocking=True)
    _move[(batch,)](
        *(step.states, basis.column_scale, basis.lead, basis.lead_balance, basis.signs, basis.left, basis.right, work),
        *(common, len(step.edited)),
        *(size, width, max(16, 1 << (width // ws.SIDE.value - 1).bit_length()), record, ws.CONSTANTS),
        num_warps=ws.PARTS.value,
        num_stages=1,
        maxnreg=255,
    )
    tile = next((tile for tile in STATE_TILES if batch <= tile), STATE_TILES[-1])
    # With four warps, Triton turns to wgmma on Hopper, and there Triton 3.6 got a product of unpacked codes wrong.
    _product[-(-batch // tile), tiles](
        *(
            codes,
            lead_codes,
            screen.scale,
            screen.lead_scale,
            step.bias,
            step.banned,
            *probe_argument(step, work),
            work,
        ),
        *(
            int(step.draws),
            float(step.scale),
            float(step.cap),
            batch,
            count,
            width,
            record,
            bits,
            blocks,
            tile,
            ws.CONSTANTS,
        ),
        num_warps=2,
        num_stages=3,
        maxnreg=_REGISTERS[tile],
    )
    values = work.as_strided((batch, tiles * ROW_TILE), (record, 1), ws.STATE.value + 2 * width)
    return Estimates(values, work.as_strided((batch, 2), (record, 1), ws.REST_LENGTH.value), work)


@triton.jit
def _halves(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two fp16 tensors that add up to `values`. Tensor cores then multiply them nearly as precisely as fp32."""
    high = values.to(tl.float16)
    return high, (values - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _start_record(work: tl.tensor, common: tl.tensor, edited: tl.tensor, RECORD: tl.constexpr) -> None:
    """Write a state's sampling, and clear the fields that later launches add to."""
    state, field = tl.program_id(0).to(tl.int64), tl.arange(0, 8)
    record, is_field = work + state * RECORD, field < ws.SAMPLING_FIELDS
    sampling = tl.full((8,), 1, tl.float32) * tl.where(edited > 0, state, -1).to(tl.float32)
    for one in tl.static_range(ws.SAMPLING_FIELDS - 1):
        sampling = tl.where(field == one, common[one], sampling)
    own = tl.load(work + tl.num_programs(0).to(tl.int64) * RECORD + ws.SAMPLING_FIELDS * state + field, is_field)
    tl.store(record + field, tl.where(common[0] < 0, own, sampling), is_field)
    tl.store(record + ws.LISTED, 0.0)
    keys = (record + ws.KEYS).to(tl.pointer_type(tl.int64))
    tl.store(keys + tl.arange(0, ws.GROUPS), tl.full((ws.GROUPS,), ws.NO_KEY, tl.int64))


@triton.jit
def _scaled(
    state: tl.tensor, unit: tl.tensor, column_scale: tl.tensor, column: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    """Some columns of `state / unit`, as `Basis.column_scale` scales them."""
    values = tl.load(state + column, column < H, 0.0).to(tl.float32)
    return values / unit * tl.load(column_scale + column, column < H, 0.0)


@triton.jit
def _split_off_lead(
    record: tl.tensor,
    state: tl.tensor,
    unit: tl.tensor,
    column_scale: tl.tensor,
    lead: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Write the products of `state / unit` with `Basis.lead` to the record, and the rest that the lead leaves."""
    within = tl.arange(0, ws.PARTS)[:, None] * 32 + tl.arange(0, 32)[None, :]
    vector = tl.arange(0, 2 * ws.DIRECTIONS)  # The directions and the mean row, padded to a size that a dot takes.
    sums = tl.zeros((ws.PARTS, 2 * ws.DIRECTIONS, ws.COPIES), tl.float32)
    for start in tl.range(0, H, ws.PARTS * 32, num_stages=2):
        column, row = (start + within)[:, None, :], vector[None, :, None]
        leads = tl.load(lead + row * D + column, (row <= ws.DIRECTIONS) & (column < D), 0.0)
        sums = add_products(leads, _scaled(state, unit, column_scale, start + within, H), sums)
    tl.store(record + ws.PROJECTIONS + vector, tl.sum(first_copy(sums), 0), vector <= ws.DIRECTIONS)
    tl.debug_barrier()  # Every thread now reads the projections that some of them stored.

    direction = tl.arange(0, ws.DIRECTIONS)
    projections = tl.broadcast_to(tl.load(record + ws.PROJECTIONS + direction)[None, :], (ws.PARTS, ws.DIRECTIONS))
    for start in tl.range(0, D, ws.PARTS * 32, num_stages=2):
        at = start + within
        directions = tl.load(lead + direction[None, None, :] * D + at[:, :, None], at[:, :, None] < D, 0.0)
        along = first_copy(add_products(directions, projections, tl.zeros((ws.PARTS, 32, ws.COPIES), tl.float32)))
        tl.store(record + ws.STATE + D + at, _scaled(state, unit, column_scale, at, H) - along, at < D)
    tl.debug_barrier()  # Every thread next reads the rest, which some of them stored.


@triton.jit
def _rotate(
    matrix: tl.tensor, signs: tl.tensor, left: tl.tensor, right: tl.tensor, D: tl.constexpr, HEIGHT: tl.constexpr
) -> tl.tensor:
    """`basis.rotate` for one [HEIGHT, 64] matrix, none of whose values is beyond 1."""
    down, across, height = tl.arange(0, HEIGHT), tl.arange(0, ws.SIDE), D // ws.SIDE
    at, inside = down[:, None] * ws.SIDE + across[None, :], (down[:, None] < height) & (down[None, :] < height)
    for index in range(ws.ROUNDS):
        high, low = _halves(matrix * tl.load(signs + index * D + at, at < D, 0.0))
        after = tl.load(right + (index * ws.SIDE + across[:, None]) * ws.SIDE + across[None, :]).to(tl.float16)
        # The second product is done on the transposes, which takes fewer registers.
        high, low = _halves(tl.trans(tl.dot(high, after, tl.dot(low, after))))
        before = tl.load(left + (index * height + down[None, :]) * height + down[:, None], inside, 0.0).to(tl.float16)
        matrix = tl.trans(tl.dot(high, before, tl.dot(low, before)))
    return matrix


@triton.jit(do_not_specialize=["edited"], do_not_specialize_on_alignment=["states"])
def _move(
    states: tl.tensor,  # [M, H]
    column_scale: tl.tensor,  # `column_scale` to `right` are the fields of `Basis`.
    lead: tl.tensor,
    lead_balance: tl.tensor,
    signs: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    work: tl.tensor,
    common: tl.tensor,  # The `Sampling.numbers` that all states share, or -1 if each has its own after the records.
    edited: tl.tensor,  # The number of states that have a row of the probe
    H: tl.constexpr,
    D: tl.constexpr,
    HEIGHT: tl.constexpr,  # D / 64, padded to a size that a dot takes
    RECORD: tl.constexpr,
    CONSTANTS: tl.constexpr,
) -> None:
    """A program moves one state into the screen's basis, rounds it to 8 bits, and starts its record."""
    _start_record(work, common, edited, RECORD)
    state, record = states + tl.program_id(0).to(tl.int64) * H, work + tl.program_id(0).to(tl.int64) * RECORD
    at = tl.arange(0, HEIGHT)[:, None] * ws.SIDE + tl.arange(0, ws.SIDE)[None, :]
    direction = tl.arange(0, ws.DIRECTIONS)
    values = tl.load(state + at, at < H, 0.0)
    tl.store((record + ws.STATE).to(tl.pointer_type(states.dtype.element_ty)) + at, values, at < D)
    values = values.to(tl.float32)
    largest = tl.max(tl.where(values == values, tl.abs(values), ws.INFINITY))
    tl.store(record + ws.LARGEST, largest)
    unit = tl.where(is_ordinary(largest), largest, 1.0)  # The state is divided by this, so that nothing overflows.

    _split_off_lead(record, state, unit, column_scale, lead, H, D)
    tl.store(record + ws.SHARED, tl.load(record + ws.PROJECTIONS + ws.DIRECTIONS) * unit)
    balanced = tl.load(record + ws.PROJECTIONS + direction) * tl.load(lead_balance + direction)
    lead_unit = tl.maximum(tl.max(tl.abs(balanced)), 1e-30)
    balanced /= lead_unit
    tl.store(record + ws.LEAD + direction, balanced)
    tl.store(record + ws.LEAD_UNIT, lead_unit * unit)
    tl.store(record + ws.LEAD_LENGTH, lead_unit * tl.sqrt(tl.sum(balanced * balanced)) * unit)

    # The codes overwrite the rest. `tl.max` waits for every thread, so all have read the rest before any writes a code.
    rest = tl.load(record + ws.STATE + D + at, at < D, 0.0)
    rest_unit = tl.maximum(tl.max(tl.abs(rest)), 1e-30)
    rest = _rotate(rest / rest_unit, signs, left, right, D, HEIGHT)

    step = tl.max(tl.abs(rest)) / 127
    codes = tl.floor(rest / step + 0.5)
    codes = tl.where(tl.abs(codes) <= 127, codes, 0.0)  # A state of zeros or NaNs gets codes of 0.
    tl.store((record + ws.STATE + D).to(tl.pointer_type(tl.int8)) + at, codes.to(tl.int8), at < 2 * D)
    step *= rest_unit
    tl.store(record + ws.CODE_STEP, step * unit)
    tl.store(record + ws.CODE_SUM, tl.sum(codes))
    tl.store(record + ws.REST_LENGTH, step * tl.sqrt(tl.sum(codes * codes)) * unit)


@triton.constexpr_function
def _unpacking_ptx(field: int, bits: int) -> str:
    return f"shr.u32 $0, $1, {field * bits}; and.b32 $0, $0, {(2**bits - 1) * 0x01010101};"


@triton.jit
def _field(packed: tl.tensor, FIELD: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """One field of each byte. Triton would unpack the bytes one by one, at about six times the instructions."""
    unpack: tl.constexpr = _unpacking_ptx(FIELD, BITS)
    return tl.inline_asm_elementwise(unpack, "=r,r", [packed], tl.int8, is_pure=True, pack=4)


@triton.jit
def _search(
    banned: tl.tensor,
    probe: tl.tensor,
    probe_stride: tl.tensor,
    work: tl.tensor,
    transform: tl.tensor,
    first: tl.tensor,
    batch: tl.tensor,
    V: tl.constexpr,
    D: tl.constexpr,
    RECORD: tl.constexpr,
) -> None:
    """For 8 states from `first` on, let each of the program's ranked rows compete to be the best of its group."""
    state = first + tl.arange(0, 8)[:, None]
    row, present = tl.program_id(1) * ws.ROW_TILE + tl.arange(0, ws.ROW_TILE)[None, :], state < batch
    record = work + state.to(tl.int64) * RECORD
    value = tl.load(record + ws.STATE + 2 * D + row, present, 0.0)
    edited = probed(probe, probe_stride, tl.load(record + ws.PROBE_ROW, present, -1.0), row, V)
    draws, scale, cap = transform
    if draws != 0:  # An edited token has its final logit in the probe, and competes with that logit.
        value = tl.where(edited == ws.PROBE, final_of(value, scale, cap), edited)
    else:
        value = tl.where(edited == ws.PROBE, value, -ws.INFINITY)
    competes = is_ordinary(tl.load(record + ws.LARGEST, present, 0.0)) & (row < V) & (value > -ws.INFINITY)
    if banned is not None:
        competes &= tl.load(banned + row) == 0
    keys = (work + ws.KEYS).to(tl.pointer_type(tl.int64)) + state.to(tl.int64) * (RECORD // 2) + row % ws.GROUPS
    tl.atomic_max(keys, key_of(value, row), competes, sem="relaxed")


@triton.jit(do_not_specialize=["probe_stride", "draws", "batch"], do_not_specialize_on_alignment=["probe"])
def _product(
    codes: tl.tensor,  # [N / 128, BLOCKS, 128, 32] uint8, from `TritonKernel.pack`
    lead_codes: tl.tensor,  # [N, 16] int8
    scale: tl.tensor,  # [N] fp32
    lead_scale: tl.tensor,  # [N] bf16
    bias: tl.tensor,  # [V], or None
    banned: tl.tensor,  # [N] uint8, or None
    probe: tl.tensor,  # `probe` and `probe_stride` are as in `probed`.
    probe_stride: tl.tensor,
    work: tl.tensor,
    draws: tl.tensor,  # `draws`, `logit_scale` and `cap` are as in `Step`.
    logit_scale: tl.tensor,
    cap: tl.tensor,
    batch: tl.tensor,  # M
    V: tl.constexpr,
    D: tl.constexpr,
    RECORD: tl.constexpr,
    BITS: tl.constexpr,
    BLOCKS: tl.constexpr,  # The number of blocks of 32 bytes in a row's codes
    TILE: tl.constexpr,  # The number of states that one program takes
    CONSTANTS: tl.constexpr,
) -> None:
    """A program estimates 128 rows for one tile of states, and searches them for seeds."""
    within, byte = tl.arange(0, ws.ROW_TILE)[:, None], tl.arange(0, 32)
    row, state = tl.program_id(1) * ws.ROW_TILE + within, tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    present, start = state < batch, state.to(tl.int64) * RECORD
    codes += tl.program_id(1).to(tl.int64) * (BLOCKS * ws.ROW_TILE * 32) + within * 32 + byte[None, :]
    state_codes = (work + ws.STATE + D).to(tl.pointer_type(tl.int8)) + 4 * start + byte[:, None]
    total = tl.zeros((ws.ROW_TILE, TILE), tl.int32)
    for block in range(BLOCKS):
        packed = tl.load(codes + block * (ws.ROW_TILE * 32))
        for field in tl.static_range(8 // BITS):
            columns = tl.load(state_codes + (block * (8 // BITS) + field) * 32, present, 0)
            total = tl.dot(_field(packed, field, BITS), columns, total, out_dtype=tl.int32)

    record, direction = work + start, tl.arange(0, ws.DIRECTIONS)
    # Twice the product with the centred codes, which keeps it a whole number.
    doubled = 2 * total - (2**BITS - 1) * tl.load(record + ws.CODE_SUM, present, 0.0).to(tl.int32)
    value = doubled.to(tl.float32) * (tl.load(record + ws.CODE_STEP, present, 0.0) / 2) * tl.load(scale + row)
    row_leads = tl.load(lead_codes + row * ws.DIRECTIONS + direction[None, :]).to(tl.float16)
    high, low = _halves(tl.load(record + ws.LEAD + direction[:, None], present, 0.0))
    lead = tl.dot(row_leads, high, tl.dot(row_leads, low)) * tl.load(record + ws.LEAD_UNIT, present, 0.0)
    value += lead * tl.load(lead_scale + row).to(tl.float32) + tl.load(record + ws.SHARED, present, 0.0)
    if bias is not None:
        value += tl.load(bias + row, row < V, 0.0).to(tl.float32)
    tl.store(record + ws.STATE + 2 * D + row, value, present)

    # Searching the whole tile at once would take every register, so the program reads its estimates back in parts.
    tl.debug_barrier()
    for first in range(tl.program_id(0) * TILE, tl.minimum(batch, (tl.program_id(0) + 1) * TILE), 8):
        _search(banned, probe, probe_stride, work, (draws, logit_scale, cap), first, batch, V, D, RECORD)
