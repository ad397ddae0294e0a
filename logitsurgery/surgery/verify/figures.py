"""Per-position values -> the figures that `verify` reports, with their bounds and confidence intervals."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from logitsurgery.surgery.verify.positions import Positions
from logitsurgery.surgery.verify.texts import Text

_SIGMAS = 5  # A figure that is estimated from tail draws gets a margin of this many standard errors.
_PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99, "p99.9": 99.9, "max": 100}
Range = tuple[float | None, float | None]


@dataclass(frozen=True, kw_only=True)
class Figures:
    """None means unknown or infinite. `lost_mass` and `kl_kept` are the worse ends of their bounds."""

    positions: int = 0
    documents: int = 0
    top1_agreement: float | None = None
    lost_mass: float | None = None
    target_miss_rate: float | None = None
    kl_kept: float | None = None
    max_logit_error: float | None = None
    # The next two fields are set for a rescued head that is run locally.
    inexact_positions: int | None = None  # Positions at which a greedy or a sampled token was not the dense head's.
    rows_rescored: float | None = None  # The mean for a position.
    bounds: dict[str, Range] = field(default_factory=dict)  # The range left open by top-k logprob lists.
    intervals: dict[str, Range] = field(default_factory=dict)  # 95% confidence intervals.
    kl_percentiles: dict[str, float | None] = field(default_factory=dict)
    # The next seven fields are set for a trimmed model, whose `top1_agreement` covers the tokens that both tokenizers
    # produce.
    reference_bits_per_byte: float | None = None
    bits_per_byte: float | None = None
    added_bits: float | None = None  # `bits_per_byte` minus `reference_bits_per_byte`.
    bits_growth: float | None = None
    token_growth: float | None = None
    cut_alike: float | None = None  # The share of the reference's tokens that are the trimmed model's too.
    shattered: float | None = None  # The share of positions in documents that need far more tokens.
    # The remaining fields cover only the positions whose target both models can emit.
    reference_perplexity: float | None = None
    perplexity: float | None = None
    mean_delta_p: float | None = None
    rms_delta_p: float | None = None


def summarise_gated(at: Positions, text: Text) -> Figures:
    figures = summarise(at[text.gated], text.document_of[text.gated])
    if figures.inexact_positions is None:
        return figures
    # Rescue promises the dense head's tokens on any text, so the built-in prompts count too.
    return replace(figures, inexact_positions=int(at.inexact.sum()))


def summarise_sources(at: Positions, text: Text) -> dict[str, Figures]:
    """The figures of each source that the gates judge."""
    return {name: summarise(at[mask], text.document_of[mask]) for name, mask in text.gated_sources.items()}


def summarise(at: Positions, documents: np.ndarray) -> Figures:
    """`documents` gives each position's document."""
    agrees = (at.reference_best == at.candidate_best).astype(float)
    missed = np.where(np.isnan(at.candidate_logprob), np.nan, np.isneginf(at.candidate_logprob))
    lost = _bounds(at.lost_low, at.lost_high, at.lost_variance)
    kl = _bounds(at.kl_low, at.kl_high, at.kl_variance)
    series = {"top1_agreement": agrees, "lost_mass": at.lost_high, "kl_kept": at.kl_high, "target_miss_rate": missed}
    intervals = {
        name: interval_by_document(values, documents, 0, math.inf if name == "kl_kept" else 1)
        for name, values in series.items()
    }

    for name in ("top1_agreement", "target_miss_rate"):
        intervals[name] = _at_least_binomial(intervals[name], series[name])

    both = np.isfinite(at.reference_logprob) & np.isfinite(at.candidate_logprob)
    ours, theirs = at.reference_logprob[both], at.candidate_logprob[both]
    text = {}
    if both.any() and not np.isnan(missed).any():
        change = np.exp(theirs) - np.exp(ours)
        text = {
            "reference_perplexity": _exp(-ours.mean()),
            "perplexity": _exp(-theirs.mean()),
            "mean_delta_p": float(change.mean()),
            "rms_delta_p": float(np.sqrt(np.square(change).mean())),
        }
        for name, values in (("perplexity", -theirs), ("perplexity_ratio", ours - theirs)):
            low, high = interval_by_document(values, documents[both], -math.inf, math.inf)
            intervals[name] = (_exp(low), _exp(high))
    percentiles = np.percentile(at.kl_high, list(_PERCENTILES.values())) if kl[1] is not None else ()
    return Figures(
        positions=len(agrees),
        documents=len(np.unique(documents)),
        top1_agreement=float(agrees.mean()),
        lost_mass=lost[1],
        target_miss_rate=finite(missed.mean()),
        kl_kept=kl[1],
        max_logit_error=finite(at.logit_error.max()),
        inexact_positions=None if np.isnan(at.inexact).any() else int(at.inexact.sum()),
        rows_rescored=finite(at.rescored.mean()),
        bounds={"lost_mass": lost, "kl_kept": kl},
        intervals=intervals,
        kl_percentiles=dict(zip(_PERCENTILES, map(finite, percentiles), strict=False)),
        **text,
    )


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _exp(value: float | None) -> float | None:
    return math.exp(value) if value is not None and value < 700 else None


def _bounds(low: np.ndarray, high: np.ndarray, variance: np.ndarray) -> Range:
    margin = _SIGMAS * math.sqrt(variance.sum()) / len(variance)
    return finite(np.maximum(low.mean() - margin, 0)), finite(high.mean() + margin)


def interval_by_document(values: np.ndarray, documents: np.ndarray, least: float, most: float) -> Range:
    """A 95% confidence interval for the mean, clustered by document, since a document's positions are correlated."""
    _, index, sizes = np.unique(documents, return_inverse=True, return_counts=True)
    if len(sizes) < 2 or not np.isfinite(values).all():
        return None, None
    mean, freedom = float(values.mean()), len(sizes) - 1
    residuals = np.bincount(index, values) - mean * sizes
    student = 1.96 + 2.4 / freedom + 3 / freedom**2 + 5.4 / freedom**4  # Student's t at 97.5%, to within 3%.
    margin = student * math.sqrt(np.square(residuals).sum() * len(sizes) / freedom) / len(values)
    return max(least, mean - margin), min(most, mean + margin)


def _at_least_binomial(interval: Range, outcomes: np.ndarray) -> Range:
    """Widens a rate's interval to at least Wilson's, since the clustered interval is a point if all documents agree."""
    low, high = interval
    if low is None or high is None:
        return interval
    rate, spread = float(outcomes.mean()), 1.96**2 / len(outcomes)
    centre = (rate + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * rate * (1 - rate) + spread**2 / 4) / (1 + spread)
    return max(0.0, min(low, centre - margin)), min(1.0, max(high, centre + margin))


def of_exact_rows(positions: int, top1_agreement: float, lost_mass: float) -> Figures:
    """The figures of a head whose rows are the original's, so that its kept logits are too."""
    bounds: dict[str, Range] = {"lost_mass": (lost_mass, lost_mass), "kl_kept": (0.0, 0.0)}
    return Figures(positions=positions, top1_agreement=top1_agreement, lost_mass=lost_mass, kl_kept=0.0, bounds=bounds)
