"""Rescue's steps after the screen, on CUDA. As torch operators they take longer than the screen itself.

The best C estimates lie in the C blocks with the highest maxima, so only those blocks are searched. Nothing is sorted:
a value's rank is the count of greater ones. Ties go to the higher id, which gives every rank one owner.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = tl.constexpr(128)  # tokens
_SPAN = tl.constexpr(16)  # blocks that one program takes
_NEVER = tl.constexpr(-(2**31))  # the order of what is no candidate
_MOST_CANDIDATES = 64  # beyond it, the searched blocks outgrow the registers


def assemble(
    logits: Tensor,
    hidden: Tensor,
    kept: Tensor,
    estimates: Tensor,
    columns: Tensor,
    mean: Tensor,
    bias: Tensor | None,
    candidates: int,
) -> Tensor:
    """Fill `logits` from `kept` and `estimates`, and return the [M, candidates] best dropped ids.

    `columns` gives each token's column in `estimates`, or the complement of its column in `kept`.
    """
    (batch, vocab), size = logits.shape, hidden.shape[1]
    spans = triton.cdiv(vocab, _BLOCK.value * _SPAN.value)
    blocks = spans * _SPAN.value
    order = logits.new_empty((batch, blocks * _BLOCK.value), dtype=torch.int32)
    maxima = logits.new_empty((batch, blocks), dtype=torch.int64)
    hidden, kept, estimates = hidden.contiguous(), kept.contiguous(), estimates.contiguous()
    with torch.cuda.device(logits.device):
        _assemble[spans, batch](
            *(logits, order, maxima, hidden, kept, estimates, columns, mean, bias),
            *(vocab, kept.shape[1], estimates.shape[1], size, triton.next_power_of_2(size)),
            num_warps=8,
        )
        if candidates > _MOST_CANDIDATES:
            return order.topk(candidates, sorted=False).indices
        searched = min(candidates, blocks)
        winners, best = order.new_empty((batch, searched)), maxima.new_empty((batch, candidates))
        _best_blocks[spans, batch](winners, maxima, searched, blocks, triton.next_power_of_2(blocks), num_warps=8)
        _best_tokens[searched, batch](
            best, winners, order, candidates, blocks, searched, triton.next_power_of_2(searched), num_warps=8
        )
    return best


def rescore(logits: Tensor, hidden: Tensor, ids: Tensor, rows: Tensor, bias: Tensor | None) -> None:
    """Overwrite the logits of `ids` with their products with the original `rows`."""
    size = hidden.shape[1]
    with torch.cuda.device(logits.device):
        _rescore[ids.shape[1], len(ids)](
            *(logits, hidden.contiguous(), ids, rows, bias),
            *(logits.shape[1], *rows.stride(), size, triton.next_power_of_2(size)),
        )


@triton.jit
def _key(order: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return order.to(tl.int64) << 32 | ids


@triton.jit
def _dot(first: tl.tensor, second: tl.tensor, step: tl.constexpr, H: tl.constexpr, H2: tl.constexpr) -> tl.tensor:
    at = tl.arange(0, H2)
    return tl.sum(tl.load(first + at, at < H, 0).to(tl.float32) * tl.load(second + at * step, at < H, 0).to(tl.float32))


@triton.jit
def _assemble(
    logits: tl.tensor,
    order: tl.tensor,
    maxima: tl.tensor,
    hidden: tl.tensor,
    kept: tl.tensor,
    estimates: tl.tensor,
    columns: tl.tensor,
    mean: tl.tensor,
    bias: tl.tensor,
    V: tl.constexpr,
    KEPT: tl.constexpr,
    ESTIMATES: tl.constexpr,
    H: tl.constexpr,
    H2: tl.constexpr,
) -> None:
    position, blocks = tl.program_id(1).to(tl.int64), tl.num_programs(0) * _SPAN
    block = tl.program_id(0) * _SPAN + tl.arange(0, _SPAN)
    ids = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    column = tl.load(columns + ids, ids < V, -1)
    dropped = column >= 0
    value = tl.load(estimates + position * ESTIMATES + column, dropped, 0).to(tl.float32)
    exact = tl.load(kept + position * KEPT + ~column, ~dropped, 0)
    value += _dot(hidden + position * H, mean, 1, H, H2)
    if bias is not None:
        value += tl.load(bias + ids, dropped, 0).to(tl.float32)
    tl.store(logits + position * V + ids, tl.where(dropped, value.to(exact.dtype), exact), ids < V)

    bits = value.to(tl.int32, bitcast=True)  # becomes an integer that sorts as the float does, even for a NaN
    ordered = tl.where(dropped, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), _NEVER + 1), _NEVER)
    tl.store(order + position * blocks * _BLOCK + ids, ordered)
    tl.store(maxima + position * blocks + block, _key(tl.max(ordered, 1), block))


@triton.jit
def _best_blocks(
    winners: tl.tensor, maxima: tl.tensor, SEARCHED: tl.constexpr, BLOCKS: tl.constexpr, BLOCKS2: tl.constexpr
) -> None:
    position, every = tl.program_id(1), tl.arange(0, BLOCKS2)
    block = tl.program_id(0) * _SPAN + tl.arange(0, _SPAN)
    mine = tl.load(maxima + position * BLOCKS + block)
    others = tl.load(maxima + position * BLOCKS + every, every < BLOCKS, -(2**63))
    rank = tl.sum((others[None, :] > mine[:, None]).to(tl.int32), 1)
    tl.store(winners + position * SEARCHED + rank, block, rank < SEARCHED)


@triton.jit
def _best_tokens(
    best: tl.tensor,
    winners: tl.tensor,
    order: tl.tensor,
    C: tl.constexpr,
    BLOCKS: tl.constexpr,
    SEARCHED: tl.constexpr,
    SEARCHED2: tl.constexpr,
) -> None:
    """Each program ranks the tokens of one winning block, from its best down, until one misses the cut."""
    position, place = tl.program_id(1).to(tl.int64), tl.arange(0, SEARCHED2)[:, None]
    block = tl.load(winners + position * SEARCHED + place, place < SEARCHED, 0)
    ids = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    keys = _key(tl.load(order + position * BLOCKS * _BLOCK + ids, place < SEARCHED, _NEVER), ids)
    mine = tl.where(place == tl.program_id(0), keys, -(2**63))
    key = tl.max(mine)
    rank = tl.sum((keys > key).to(tl.int32))
    while rank < C:
        tl.store(best + position * C + rank, key & 0x7FFFFFFF)
        key = tl.max(tl.where(mine < key, mine, -(2**63)))
        rank = tl.sum((keys > key).to(tl.int32))


@triton.jit
def _rescore(
    logits: tl.tensor,
    hidden: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    bias: tl.tensor,
    V: tl.constexpr,
    ROW_STEP: tl.constexpr,
    COLUMN_STEP: tl.constexpr,
    H: tl.constexpr,
    H2: tl.constexpr,
) -> None:
    position = tl.program_id(1).to(tl.int64)
    token = tl.load(ids + position * tl.num_programs(0) + tl.program_id(0))
    value = _dot(hidden + position * H, rows + token * ROW_STEP, COLUMN_STEP, H, H2)
    if bias is not None:
        value += tl.load(bias + token).to(tl.float32)
    tl.store(logits + position * V + token, value)
