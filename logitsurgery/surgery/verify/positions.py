"""Compares a reference with a candidate at each position. If either has only top-k logprobs, results are ranges."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.verify.copies import CopiedValue
from logitsurgery.surgery.verify.scores import FullLogits, Scores, TopLogprobs, chunks

_FLOAT_SLACK = 1e-5  # Taken off lower bounds on KL, so that rounding alone never makes a bound positive.
Columns = dict[str, Tensor]  # Fields of `Positions`, for one chunk.


@dataclass(frozen=True)
class Positions:
    """Each array has one value per position. NaN means unknown."""

    reference_best: np.ndarray
    candidate_best: np.ndarray
    reference_logprob: np.ndarray  # The logprob of the text's own next token.
    candidate_logprob: np.ndarray
    lost_low: np.ndarray
    lost_high: np.ndarray
    lost_variance: np.ndarray  # Above 0 where lost mass is estimated from the reference's tail draws.
    kl_low: np.ndarray
    kl_high: np.ndarray
    kl_variance: np.ndarray
    logit_error: np.ndarray
    inexact: np.ndarray  # 1 where a rescued head drew another token than the dense head.
    rescored: np.ndarray  # The number of rows that a rescued head rescored.

    def __getitem__(self, which: np.ndarray) -> "Positions":
        return Positions(**{field.name: getattr(self, field.name)[which] for field in fields(self)})


@torch.inference_mode()
def compare_positions(
    reference: Scores, candidate: Scores, targets: Tensor, sources: Tensor, kept: Tensor | None, vocab: int
) -> tuple[Positions, np.ndarray]:
    """Also returns the reference's probability for each token, summed over each source, as [S, V].

    `sources` ([S, N] bool) marks each source's positions. `kept` ([V] bool, on the device to work on) is what the
    candidate can emit; None if that is unknown.
    """
    device = targets.device
    # Allocate the columns first: small results kept between large buffers fragment the heap by gigabytes.
    arrays = {field.name: np.zeros(len(targets)) for field in fields(Positions)}
    arrays.update({name: np.full(len(targets), np.nan) for name in ("logit_error", "inexact", "rescored")})
    token_mass = torch.zeros(len(sources), vocab, dtype=torch.float64, device=device)
    with progress("Comparing", "positions", len(targets)) as advance:
        for rows in chunks(len(targets), vocab):
            ours, theirs = reference[rows].to(device), candidate[rows].to(device)
            found, mass = _read_reference(ours, targets[rows], sources[:, rows].float(), kept, vocab)
            token_mass += mass
            if isinstance(candidate, FullLogits) and isinstance(theirs, Tensor):
                found |= candidate.screen_figures(rows)
            found |= _compare_chunk(ours, theirs, targets[rows], kept, found, vocab)
            for name, values in found.items():
                arrays[name][rows] = values.double().cpu().numpy()
            advance(rows.stop - rows.start)
    arrays.update({name: arrays[name].astype(np.int64) for name in ("reference_best", "candidate_best")})
    return Positions(**arrays), token_mass.cpu().numpy()


def _read_reference(
    reference: Tensor | TopLogprobs, targets: Tensor, sources: Tensor, kept: Tensor | None, vocab: int
) -> tuple[Columns, Tensor]:
    """The columns that need no candidate, and each token's probability summed over each source."""
    if isinstance(reference, TopLogprobs):
        found = {"reference_best": reference.best, "reference_logprob": reference.target_logprobs}
        if kept is not None:
            found |= _lost_from_list(reference, kept)
        ids, weights = _weighted_tokens(reference)
        by_source = (sources[:, :, None] * weights).flatten(1)
        return found, sources.new_zeros(len(sources), vocab).index_add_(1, ids.flatten(), by_source)
    logprobs = reference.log_softmax(1)
    found = {"reference_best": reference.max(1).indices, "reference_logprob": _at(logprobs, targets)}
    probabilities = logprobs.exp_()
    if kept is not None:
        found["lost_low"] = found["lost_high"] = probabilities @ (~kept).float()
    return found, sources @ probabilities


def _compare_chunk(
    reference: Tensor | TopLogprobs,
    candidate: Tensor | TopLogprobs,
    targets: Tensor,
    kept: Tensor | None,
    known: Columns,
    vocab: int,
) -> Columns:
    """Dispatches on whether each side has logits or a top-k list. `known` holds the reference's own columns."""
    if isinstance(candidate, TopLogprobs):
        if isinstance(reference, TopLogprobs):
            found = _list_against_list(reference, candidate, kept, known, vocab)
        else:
            found = _logits_against_list(reference, candidate, kept, known, vocab)
        return found | _read_list(candidate, targets, kept)
    assert kept is not None
    if isinstance(reference, TopLogprobs):
        return _list_against_logits(reference, candidate, targets, kept, known)
    return _logits_against_logits(reference, candidate, targets, kept)


def _read_list(candidate: TopLogprobs, targets: Tensor, kept: Tensor | None) -> Columns:
    logprobs = candidate.target_logprobs
    if kept is not None:
        logprobs = logprobs.masked_fill(~kept[targets], -math.inf)
    return {"candidate_best": candidate.best, "candidate_logprob": logprobs}


def _logits_against_list(
    reference: Tensor, candidate: TopLogprobs, kept: Tensor | None, known: Columns, vocab: int
) -> Columns:
    """A local model against a server."""
    log_p = reference.log_softmax(1).gather(1, candidate.top_ids.long())
    return _bounds(log_p, candidate.top_logprobs, kept, known, vocab)


def _list_against_list(
    reference: TopLogprobs, candidate: TopLogprobs, kept: Tensor | None, known: Columns, vocab: int
) -> Columns:
    """A recorded reference against a server."""
    same = candidate.top_ids[:, :, None] == reference.top_ids[:, None, :]
    log_p = reference.top_logprobs[:, None, :].masked_fill(~same, -math.inf).amax(2)
    return _bounds(log_p, candidate.top_logprobs, kept, _certain_lost(reference, kept, known), vocab)


def _list_against_logits(
    reference: TopLogprobs, candidate: Tensor, targets: Tensor, kept: Tensor, known: Columns
) -> Columns:
    """A recorded reference against a local model."""
    logprobs = candidate.log_softmax(1)
    log_q = logprobs.gather(1, reference.top_ids.long())
    found = _bounds(reference.top_logprobs, log_q, kept, _certain_lost(reference, kept, known), len(kept))
    found.update(candidate_best=candidate.max(1).indices, candidate_logprob=_at(logprobs, targets))
    if reference.tail_ids.shape[1]:
        estimate, variance = kl_from_draws(reference, logprobs.gather(1, reference.all_ids), kept[reference.all_ids])
        estimate = torch.maximum(estimate, found["kl_low"]).nan_to_num(nan=math.inf, posinf=math.inf)
        found.update(kl_low=estimate, kl_high=estimate, kl_variance=variance)
    return found


def _certain_lost(reference: TopLogprobs, kept: Tensor | None, known: Columns) -> Columns:
    """Strict bounds on the lost mass, since a bound on KL must not lean on the estimate from the draws."""
    if kept is None:
        return known
    least = _listed_lost(reference, kept)
    return {"lost_low": least, "lost_high": least + reference.rest_mass * ~kept.all()}


def _bounds(log_p: Tensor, log_q: Tensor, kept: Tensor | None, lost: Columns, vocab: int) -> Columns:
    """Bounds on KL from the tokens whose logprob both sides know. Without `kept`, bounds on the lost mass too."""
    shared = log_p.isfinite() & log_q.isfinite()
    log_p, log_q = (values.double().masked_fill(~shared, -math.inf) for values in (log_p, log_q))
    found: Columns = {}
    if kept is None:  # All that is certain is that the listed tokens can be emitted.
        most = (1 - log_p.exp().sum(1)).clamp(min=0)
        lost = found = {"lost_low": torch.zeros_like(most), "lost_high": most}
    low = _kl_lower_bound(log_p, log_q, lost["lost_low"].double(), lost["lost_high"].double())
    complete = shared.sum(1) == (vocab if kept is None else kept.sum())
    return found | {"kl_low": low, "kl_high": (low + 2 * _FLOAT_SLACK).masked_fill(~complete, math.inf)}


def _at(logprobs: Tensor, targets: Tensor) -> Tensor:
    return logprobs.gather(1, targets[:, None])[:, 0]


def _logits_against_logits(reference: Tensor, candidate: Tensor, targets: Tensor, kept: Tensor) -> Columns:
    """Two local models, for which every figure is exact."""
    ids = kept.nonzero()[:, 0]
    target_logit = _at(candidate, targets)
    if len(ids) < len(kept):
        reference, candidate = (logits.gather(1, ids.expand(len(logits), -1)) for logits in (reference, candidate))
    log_p, log_q = reference.log_softmax(1), candidate.log_softmax(1)
    absent = reference.isneginf()  # The reference may be pruned too.
    kl = (log_p.exp() * (log_p - log_q)).masked_fill_(absent, 0).sum(1).clamp(min=0)
    kl = kl.nan_to_num(nan=math.inf, posinf=math.inf)  # A NaN logit must fail the gate.
    best = candidate.max(1)
    return {
        "candidate_best": ids[best.indices],
        "candidate_logprob": target_logit - best.values + _at(log_q, best.indices),
        "kl_low": kl,
        "kl_high": kl,
        "logit_error": (reference - candidate).abs_().masked_fill_(absent, 0).amax(1),
    }


def _weighted_tokens(reference: TopLogprobs) -> tuple[Tensor, Tensor]:
    """The listed tokens with their probabilities, then the draws, which share the rest equally."""
    share = reference.rest_mass[:, None].expand(reference.tail_ids.shape) / max(1, reference.tail_ids.shape[1])
    return reference.all_ids, torch.cat([reference.top_logprobs.exp(), share], 1)


def _listed_lost(reference: TopLogprobs, kept: Tensor) -> Tensor:
    return (reference.top_logprobs.exp() * ~kept[reference.top_ids.long()]).sum(1)


def _lost_from_list(reference: TopLogprobs, kept: Tensor) -> dict[str, Tensor]:
    listed, draws = _listed_lost(reference, kept), reference.tail_ids.shape[1]
    rest = reference.rest_mass * ~kept.all()
    if not draws:
        return {"lost_low": listed, "lost_high": listed + rest}
    estimate = listed + rest * (~kept[reference.tail_ids.long()]).float().mean(1)
    worst_variance = rest.square() / (4 * draws)
    return {"lost_low": estimate, "lost_high": estimate, "lost_variance": worst_variance}


def _kl_lower_bound(log_p: Tensor, log_q: Tensor, least_lost: Tensor, most_lost: Tensor) -> Tensor:
    """KL over the shared tokens plus one bucket for all others. Merging outcomes never raises a KL."""
    mass_p, mass_q = log_p.logsumexp(1, keepdim=True), log_q.logsumexp(1, keepdim=True)
    within = ((log_p - mass_p).exp() * (log_p - mass_p - log_q + mass_q)).nan_to_num(0).sum(1)
    mass_p, q = mass_p[:, 0].exp(), mass_q[:, 0].exp().clamp(1e-30, 1 - 1e-6)
    # The shared tokens' part of the renormalised reference depends on the lost mass. Take the most lenient value.
    ends = (least_lost - 1e-6, most_lost + 1e-6)  # Allow for rounding, which matters if nearly all mass is lost.
    least, most = ((mass_p / (1 - lost).clamp(min=1e-30)).clamp(max=1) for lost in ends)
    p = torch.sigmoid(q.logit() - within).clamp(least * (1 - 1e-6), most)
    return (p * within + torch.xlogy(p, p / q) + torch.xlogy(1 - p, (1 - p) / (1 - q)) - _FLOAT_SLACK).clamp(min=0)


def kl_from_draws(reference: TopLogprobs, log_q: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """KL = E[d] + log E[exp(-d)] for d = log p - log q, which is exactly 0 when the kept logits are exact.

    Returns the estimate and its variance. `log_q` and `kept` are for `reference.all_ids`, and `log_q` need not be
    normalised.
    """
    _, weights = _weighted_tokens(reference)
    log_p = torch.cat([reference.top_logprobs, reference.tail_logprobs], 1)
    weights = (weights * kept).double()
    gap = (log_p.double() - log_q).masked_fill(weights == 0, 0)
    total = weights.sum(1, keepdim=True).clamp(min=1e-300)
    gap = (gap - (weights * gap).sum(1, keepdim=True) / total).masked_fill(weights == 0, 0)
    ratio = (-gap).exp()
    mean_ratio = ((weights * ratio).sum(1, keepdim=True) / total).clamp(min=1)
    influence = (weights / total * (gap + ratio / mean_ratio - 1))[:, reference.top_ids.shape[1] :]
    kl = mean_ratio[:, 0].log().nan_to_num(nan=math.inf, posinf=math.inf)  # A NaN logit must fail the gate.
    return kl, influence.square().sum(1).nan_to_num()


def missed_values(values: Sequence[CopiedValue], at: Positions, reachable: Container[int] | None) -> list[CopiedValue]:
    """A value is missed if one of its tokens is dropped, or if only the original puts that token first."""

    def is_missed(token: int, position: int) -> bool:
        if np.isneginf(at.reference_logprob[position]):  # The reference is pruned too.
            return False
        if np.isneginf(at.candidate_logprob[position]) or (reachable is not None and token not in reachable):
            return True
        return bool(at.reference_best[position] == token != at.candidate_best[position])

    return [value for value in values if any(map(is_missed, value.tokens, value.positions))]
