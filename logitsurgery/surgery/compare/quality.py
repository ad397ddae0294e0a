"""Each head's figures, for little more than the cost of the full head's.

The full head runs once at each position. A pruned head's figures follow from that alone. A quantized head is run only
on the tokens that a recorded reference would hold: the likeliest ones, and a sample of the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from logitsurgery.surgery.checkpoint.schemes import Scheme
from logitsurgery.surgery.io.blocks import RowBuffer
from logitsurgery.surgery.io.progress import progress, stage
from logitsurgery.surgery.quantize.head import rounded_rows, rounded_states
from logitsurgery.surgery.scoring.copies import CopiedValue
from logitsurgery.surgery.scoring.copying import Copies, missed_values
from logitsurgery.surgery.scoring.damage import SizeCurves, of_exact_rows
from logitsurgery.surgery.scoring.figures import Figures, summarise_gated, summarise_sources
from logitsurgery.surgery.scoring.gates import Gate, Limits, judge_draws
from logitsurgery.surgery.scoring.positions import Positions, kl_from_draws
from logitsurgery.surgery.scoring.scores import DRAWS, TOP, FullLogits, TopLogprobs, chunks
from logitsurgery.surgery.scoring.texts import Text
from logitsurgery.surgery.scoring.trimmed import TrimmedQuality

_GATHERED = 16  # The listed rows of this many positions are gathered at a time, so that they stay in the cache.


@dataclass(frozen=True)
class Quality:
    figures: Figures
    copy_miss_rate: float | None
    gates: list[Gate]


@dataclass(frozen=True)
class Scored:
    """What the full head says about the text."""

    text: Text
    values: Sequence[CopiedValue]
    logits: FullLogits
    listed: TopLogprobs
    token_mass: np.ndarray  # [S, V] holds each token's probability, summed over each source.
    of_rescue: dict[str, Tensor]  # The rescued head's columns, or none if the model can't be rescued.


@torch.inference_mode()
def score(logits: FullLogits, text: Text, values: Sequence[CopiedValue], vocab: int) -> Scored:
    """The rescued head is run here too, since it must be checked against all of the full head's logits."""
    head, device, count = logits.head, logits.device, len(text.targets)
    targets = torch.tensor(text.targets, device=device)
    sources = torch.from_numpy(np.stack(list(text.gated_sources.values()))).to(device)
    random, lists, of_rescue = torch.Generator().manual_seed(0), RowBuffer(count), RowBuffer(count)
    mass = torch.zeros(len(sources), vocab, dtype=torch.float64, device=device)
    with progress("Scoring the full and the rescued head", "positions", count) as advance:
        for rows in chunks(count, vocab):
            states = logits.hidden[rows].to(device)
            dense = head(states)
            listed = TopLogprobs.of_logits(dense, targets[rows], TOP, DRAWS, random)
            lists.add(len(states), listed.tensors())
            mass += sources[:, rows].float() @ dense.softmax(1)
            if columns := logits.screen_figures(rows):
                of_rescue.add(len(states), {"inexact": columns["inexact"].cpu()})
            advance(len(states))
    return Scored(text, values, logits, TopLogprobs(**lists.tensors), mass.cpu().numpy(), of_rescue.tensors)


def of_full(scored: Scored, limits: Limits) -> Quality:
    figures = of_exact_rows(int(scored.text.gated.sum()), 1.0, 0.0)
    gates = replace(limits, min_positions=0).judge(dict.fromkeys(scored.text.gated_sources, figures))
    return Quality(figures, Copies(scored.values, []).miss_rate, gates)


def of_rescue(scored: Scored, limits: Limits) -> Quality:
    """A rescued head's logprobs are the dense product's, so only its draws can differ."""
    full = of_full(scored, limits)
    return replace(full, gates=[*full.gates, judge_draws(int(scored.of_rescue["inexact"].sum()))])


def size_curves(scored: Scored, ranking: np.ndarray) -> SizeCurves:
    return SizeCurves.measure(ranking, scored.text, scored.token_mass, scored.listed.best.numpy(), scored.values)


def of_pruned(curves: SizeCurves, size: int, limits: Limits) -> Quality:
    at = curves.at(size)
    figures = of_exact_rows(sum(curves.positions.values()), at.top1_agreement, at.lost_mass)
    return Quality(figures, at.copy_miss_rate, curves.gates(size, limits))


def of_trimmed(found: TrimmedQuality, limits: Limits) -> Quality:
    gates = [*limits.judge_trimmed(found.gated), limits.judge_copies(found.copies.gated_rates)]
    return Quality(found.figures, found.copies.copies.miss_rate, gates)


@torch.inference_mode()
@stage("Scoring a quantized head")
def of_quantized(scored: Scored, scheme: Scheme, scale_dtype: torch.dtype, limits: Limits) -> Quality:
    head, device, ids = scored.logits.head, scored.logits.device, scored.listed.all_ids
    tokens, places = ids.unique(return_inverse=True)
    weight, bias = rounded_rows(head.module.weight, tokens, scheme, scale_dtype), head.module.bias
    logits = torch.empty(ids.shape)
    for start in range(0, len(ids), _GATHERED):
        rows = slice(start, start + _GATHERED)
        states = rounded_states(scored.logits.hidden[rows].to(device), scheme)
        gathered = torch.nn.functional.embedding(places[rows].to(device), weight)  # [N, listed, H]
        product = (states[:, None] @ gathered.mT)[:, 0]
        if bias is not None:
            product += bias[ids[rows]]
        logits[rows] = head.transform(product.float()).cpu()
    best = ids.masked_fill(logits < logits.amax(1, keepdim=True), scored.token_mass.shape[1]).amin(1)
    at = _positions(scored.listed, best, logits)
    copies = Copies(scored.values, missed_values(scored.values, at, None))
    gates = [*limits.judge(summarise_sources(at, scored.text)), limits.judge_copies(copies.gated_rates)]
    return Quality(summarise_gated(at, scored.text), copies.miss_rate, gates)


def _positions(listed: TopLogprobs, best: Tensor, logits: Tensor) -> Positions:
    """For a head that drops no token. `logits` are its own for `listed.all_ids`."""
    kl, variance = kl_from_draws(listed, logits, torch.ones_like(logits, dtype=torch.bool))
    zeros, unknown = np.zeros(len(best)), np.full(len(best), np.nan)
    return Positions(
        reference_best=listed.best.numpy(),
        candidate_best=best.numpy(),
        reference_logprob=listed.target_logprobs.numpy(),
        candidate_logprob=unknown,
        lost_low=zeros,
        lost_high=zeros,
        lost_variance=zeros,
        kl_low=kl.numpy(),
        kl_high=kl.numpy(),
        kl_variance=variance.numpy(),
        logit_error=unknown,
        inexact=unknown,
        rescored=unknown,
    )
