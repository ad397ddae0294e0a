"""Compares a reference with a candidate, position by position. Where either is only a list, the result is a range."""

import math
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.verify.scoring.scores import Computed, Listed, Scores, chunks

_FLOAT_SLACK = 1e-5  # taken off lower bounds on KL, so that rounding alone never makes one positive


@dataclass(frozen=True)
class Positions:
    """One value a position. NaN means unknown."""

    reference_best: np.ndarray
    candidate_best: np.ndarray
    reference_logprob: np.ndarray  # of the text's own next token
    candidate_logprob: np.ndarray
    lost_low: np.ndarray
    lost_high: np.ndarray
    lost_variance: np.ndarray  # where the figure is estimated from the reference's tail draws
    kl_low: np.ndarray
    kl_high: np.ndarray
    kl_variance: np.ndarray
    logit_error: np.ndarray
    inexact: np.ndarray  # 1 where a rescued head's top k were not the dense head's.
    rescored: np.ndarray  # The rows that it rescored.

    def __getitem__(self, which: np.ndarray) -> "Positions":
        return Positions(**{field.name: getattr(self, field.name)[which] for field in fields(self)})


@torch.inference_mode()
def compare(
    reference: Scores, candidate: Scores, targets: Tensor, gated: Tensor, kept: Tensor | None, vocab: int
) -> tuple[Positions, np.ndarray]:
    """Also returns the reference's probability for each token, summed over the `gated` positions.

    `kept` ([V] bool, on the device to work on) is what the candidate can emit; None if that is unknown.
    """
    device = targets.device
    # Made beforehand: small results kept between the chunks' large buffers fragment the heap by gigabytes.
    arrays = {field.name: np.zeros(len(targets)) for field in fields(Positions)}
    arrays.update(inexact=np.full(len(targets), np.nan), rescored=np.full(len(targets), np.nan))
    token_mass = torch.zeros(vocab, dtype=torch.float64, device=device)
    with progress("Comparing", "positions", len(targets)) as advance:
        for rows in chunks(len(targets), vocab):
            ours, theirs = reference[rows].to(device), candidate[rows].to(device)
            screen = (
                candidate.screen_figures(rows, theirs)
                if isinstance(candidate, Computed) and isinstance(theirs, Tensor)
                else {}
            )
            found, mass = _compare_chunk(ours, theirs, targets[rows], gated[rows].float(), kept, vocab)
            token_mass += mass
            for name, values in {**found, **screen}.items():
                arrays[name][rows] = values.double().cpu().numpy()
            advance(rows.stop - rows.start)
    arrays.update({name: arrays[name].astype(np.int64) for name in ("reference_best", "candidate_best")})
    return Positions(**arrays), token_mass.cpu().numpy()


def _compare_chunk(
    reference: Tensor | Listed,
    candidate: Tensor | Listed,
    targets: Tensor,
    gated: Tensor,
    kept: Tensor | None,
    vocab: int,
) -> tuple[dict[str, Tensor], Tensor]:
    found = {"logit_error": torch.full_like(gated, math.nan)}
    if isinstance(reference, Listed):
        found.update(reference_best=reference.best, reference_logprob=reference.target_logprobs)
        ids, weights = _weighted_tokens(reference)
        mass = gated.new_zeros(vocab).index_add_(0, ids.flatten(), (weights * gated[:, None]).flatten())
        if kept is not None:
            found.update(_lost_from_list(reference, kept))
    else:
        logprobs = reference.log_softmax(1)
        found.update(reference_best=reference.max(1).indices, reference_logprob=_at(logprobs, targets))
        probabilities = logprobs.exp()
        mass = gated @ probabilities
        if kept is not None:
            found["lost_low"] = found["lost_high"] = probabilities @ (~kept).float()
        if isinstance(candidate, Tensor):
            assert kept is not None
            return {**found, **_exact(reference, candidate, targets, kept)}, mass

    # The tokens whose logprob both sides know.
    if isinstance(candidate, Tensor):
        assert isinstance(reference, Listed)
        theirs = candidate.log_softmax(1)
        found.update(candidate_best=candidate.max(1).indices, candidate_logprob=_at(theirs, targets))
        log_p, log_q = reference.top_logprobs, theirs.gather(1, reference.top_ids.long())
    else:
        found.update(candidate_best=candidate.best, candidate_logprob=candidate.target_logprobs)
        if kept is not None:
            found["candidate_logprob"] = candidate.target_logprobs.masked_fill(~kept[targets], -math.inf)
        log_q = candidate.top_logprobs
        if isinstance(reference, Listed):
            same = candidate.top_ids[:, :, None] == reference.top_ids[:, None, :]
            log_p = reference.top_logprobs[:, None, :].masked_fill(~same, -math.inf).amax(2)
        else:
            log_p = logprobs.gather(1, candidate.top_ids.long())
    shared = log_p.isfinite() & log_q.isfinite()
    log_p, log_q = (values.double().masked_fill(~shared, -math.inf) for values in (log_p, log_q))
    if kept is None:  # all that is certain is that the listed tokens can be emitted
        found.update(lost_low=torch.zeros_like(gated), lost_high=(1 - log_p.exp().sum(1)).clamp(min=0))

    sampled = isinstance(reference, Listed) and reference.tail_ids.shape[1] > 0
    least_lost, most_lost = found["lost_low"], found["lost_high"]
    if isinstance(reference, Listed) and sampled and kept is not None:  # the bound must not lean on an estimate
        least_lost = _listed_lost(reference, kept)
        most_lost = least_lost + reference.rest_mass * ~kept.all()
    low = _kl_lower_bound(log_p, log_q, least_lost.double(), most_lost.double())
    complete = shared.sum(1) == (vocab if kept is None else kept.sum())
    found.update(kl_low=low, kl_high=(low + 2 * _FLOAT_SLACK).masked_fill(~complete, math.inf))
    if isinstance(reference, Listed) and isinstance(candidate, Tensor) and sampled:
        assert kept is not None
        estimate, variance = _kl_from_draws(reference, theirs, kept)
        estimate = torch.maximum(estimate, low).nan_to_num(nan=math.inf, posinf=math.inf)
        found.update(kl_low=estimate, kl_high=estimate, kl_variance=variance.nan_to_num())
    return found, mass


def _at(logprobs: Tensor, targets: Tensor) -> Tensor:
    return logprobs.gather(1, targets[:, None])[:, 0]


def _exact(reference: Tensor, candidate: Tensor, targets: Tensor, kept: Tensor) -> dict[str, Tensor]:
    ids = kept.nonzero()[:, 0]
    target_logit = _at(candidate, targets)
    if len(ids) < len(kept):
        reference, candidate = (logits.gather(1, ids.expand(len(logits), -1)) for logits in (reference, candidate))
    log_p, log_q = reference.log_softmax(1), candidate.log_softmax(1)
    absent = reference.isneginf()  # the reference may be pruned too
    kl = (log_p.exp() * (log_p - log_q)).masked_fill_(absent, 0).sum(1).clamp(min=0)
    kl = kl.nan_to_num(nan=math.inf, posinf=math.inf)  # a NaN logit must fail the gate
    best = candidate.max(1)
    return {
        "candidate_best": ids[best.indices],
        "candidate_logprob": target_logit - best.values + _at(log_q, best.indices),
        "kl_low": kl,
        "kl_high": kl,
        "logit_error": (reference - candidate).abs_().masked_fill_(absent, 0).amax(1),
    }


def _weighted_tokens(reference: Listed) -> tuple[Tensor, Tensor]:
    """The listed tokens with their probabilities, then the draws, which share the rest equally."""
    share = reference.rest_mass[:, None].expand(reference.tail_ids.shape) / max(1, reference.tail_ids.shape[1])
    ids = torch.cat([reference.top_ids, reference.tail_ids], 1).long()
    return ids, torch.cat([reference.top_logprobs.exp(), share], 1)


def _listed_lost(reference: Listed, kept: Tensor) -> Tensor:
    return (reference.top_logprobs.exp() * ~kept[reference.top_ids.long()]).sum(1)


def _lost_from_list(reference: Listed, kept: Tensor) -> dict[str, Tensor]:
    listed, draws = _listed_lost(reference, kept), reference.tail_ids.shape[1]
    rest = reference.rest_mass * ~kept.all()
    if not draws:
        return {"lost_low": listed, "lost_high": listed + rest}
    estimate = listed + rest * (~kept[reference.tail_ids.long()]).float().mean(1)
    return {"lost_low": estimate, "lost_high": estimate, "lost_variance": rest.square() / (4 * draws)}  # the worst case


def _kl_lower_bound(log_p: Tensor, log_q: Tensor, least_lost: Tensor, most_lost: Tensor) -> Tensor:
    """KL over the shared tokens plus one bucket for all others. Merging outcomes never raises a KL."""
    mass_p, mass_q = log_p.logsumexp(1, keepdim=True), log_q.logsumexp(1, keepdim=True)
    within = ((log_p - mass_p).exp() * (log_p - mass_p - log_q + mass_q)).nan_to_num(0).sum(1)
    mass_p, q = mass_p[:, 0].exp(), mass_q[:, 0].exp().clamp(1e-30, 1 - 1e-6)
    # The shared tokens' part of the renormalised reference depends on the lost mass. Take the most lenient value.
    least, most = ((mass_p / (1 - lost).clamp(min=1e-30)).clamp(max=1) for lost in (least_lost, most_lost))
    p = torch.sigmoid(q.logit() - within).clamp(least * (1 - 1e-6), most)
    return (p * within + torch.xlogy(p, p / q) + torch.xlogy(1 - p, (1 - p) / (1 - q)) - _FLOAT_SLACK).clamp(min=0)


def _kl_from_draws(reference: Listed, log_q: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """KL = E[d] + log E[exp(-d)] for d = log p - log q, which is exactly 0 when the kept logits are exact."""
    ids, weights = _weighted_tokens(reference)
    log_p = torch.cat([reference.top_logprobs, reference.tail_logprobs], 1)
    weights = (weights * kept[ids]).double()
    gap = (log_p.double() - log_q.gather(1, ids)).masked_fill(weights == 0, 0)
    total = weights.sum(1, keepdim=True).clamp(min=1e-300)
    gap = (gap - (weights * gap).sum(1, keepdim=True) / total).masked_fill(weights == 0, 0)
    ratio = (-gap).exp()
    mean_ratio = ((weights * ratio).sum(1, keepdim=True) / total).clamp(min=1)
    influence = (weights / total * (gap + ratio / mean_ratio - 1))[:, reference.top_ids.shape[1] :]
    return mean_ratio[:, 0].log(), influence.square().sum(1)
