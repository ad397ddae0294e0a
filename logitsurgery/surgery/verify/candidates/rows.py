"""Compares a head's stored rows with the source's, and says in what way they are wrong."""

from collections.abc import Sequence

import torch
from torch import Tensor

from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.stored_head import StoredHead, open_rows
from logitsurgery.surgery.checkpoint.tensors import batches
from logitsurgery.surgery.verify.evidence import Problem

# A row is wrong if it differs from the source's by more than this share of its norm. Four-bit rounding moves a row by
# 0.1 to 0.3, and another token's row lies at about 1.
_FAR = 0.6
_EXAMPLES = 64


def check_rows(checkpoint: Checkpoint, head: StoredHead, original: StoredHead) -> list[Problem]:
    """`original` has all V rows."""
    marker = checkpoint.marker
    assert marker is not None
    if head.layout.hidden_size != original.layout.hidden_size:
        return [Problem("head rows", "The head's width differs from the source's.")]
    problems = compare_rows(*open_rows(checkpoint), original)
    if marker.rescue and marker.replaces_head:  # Checkpoint format 1 stores the kept rows a second time.
        problems = compare_rows(head, marker.keep_ids, original) + problems
    return problems


def compare_rows(head: StoredHead, ids: Sequence[int], original: StoredHead) -> list[Problem]:
    exact = head.method == original.method == "dense"
    wrong: list[int] = []
    slopes = []
    for batch in batches(range(len(ids)), 8 * head.layout.hidden_size):
        ours, theirs = head.floats(batch).float(), original.floats([ids[row] for row in batch]).float()
        lengths = theirs.norm(dim=1)
        close = (ours - theirs).norm(dim=1) <= (0 if exact else _FAR * lengths.clamp(min=0.2 * lengths.mean()))
        wrong += (batch[0] + (~close).nonzero()[:, 0]).tolist()
        slopes.append((ours * theirs).sum(1) / lengths.square())
    if wrong:
        return [_diagnose(head, ids, wrong, original)]
    slope = float(torch.cat(slopes).nanmedian())
    if abs(slope - 1) > 0.1:
        return [Problem("wrong scales", f"The head's scales are wrong: its rows are {slope:.2f} times the source's.")]
    bias, original_bias = head.layout.tensors.get("bias"), original.layout.tensors.get("bias")
    if bool(bias) != bool(original_bias) or (bias and original_bias and not bias.read().equal(original_bias.rows(ids))):
        return [Problem("head bias", "The head's bias differs from the source's. Prune the source model again.")]
    return []


def _diagnose(head: StoredHead, ids: Sequence[int], wrong: list[int], original: StoredHead) -> Problem:
    rows = wrong[:: max(1, len(wrong) // _EXAMPLES)]
    ours, own = head.floats(rows).float(), torch.tensor([ids[row] for row in rows])
    found, distance = _nearest(ours, original)
    elsewhere = (found != own) & (distance < _FAR / 2 * ours.norm(dim=1))
    example = f"{len(wrong):,} of {len(ids):,} rows are wrong"
    fix = "Prune the source model again."
    if elsewhere.float().mean() > 0.5:
        first = int(elsewhere.nonzero()[0])
        example += f"; the row for token {own[first]} is the source's row for {found[first]}"
        row_of = {token: row for row, token in enumerate(ids)}
        by_row = torch.tensor([row_of.get(token, -len(ids)) for token in found.tolist()]) - torch.tensor(rows)
        for offsets in ((found - own)[elsewhere], by_row[elsewhere]):
            shift = int(offsets.mode().values)
            if len(offsets) > 2 and (offsets == shift).float().mean() > 0.9:
                amount = "one" if abs(shift) == 1 else abs(shift)
                return Problem("ids off", f"The head's ids are off by {amount}: {example}. {fix}")
        return Problem("shuffled rows", f"The head's rows are shuffled: {example}. {fix}")
    aligned = torch.cosine_similarity(ours, original.floats(own.tolist()).float()).median() > 0.7
    if aligned and (
        head.method != "dense" or not torch.isclose(ours.norm(), original.floats(own.tolist()).float().norm(), 0.02)
    ):
        return Problem(
            "wrong scales", f"The head's scales are wrong: {example}, though they point the right way. {fix}"
        )
    return Problem("head rows", f"The head's values differ from the source's: {example} (first: token {own[0]}). {fix}")


def _nearest(rows: Tensor, original: StoredHead) -> tuple[Tensor, Tensor]:
    blocks = batches(range(len(original)), 8 * original.layout.hidden_size)
    distance, found = torch.cat([torch.cdist(rows, original.floats(block).float()) for block in blocks], 1).min(1)
    return found, distance
