"""Compares two runs on the same problems. Pairing removes the problems' own difficulty from the uncertainty."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitsurgery.surgery.evaluate.harness import Run

_RESAMPLES = 1000
_FEWEST_RESAMPLED = 10  # A bootstrap over fewer problems gives no interval to trust.
_FEWEST_LOST = 5  # About the fewest lost right answers at which the paired interval shows a loss.
Samples = list[dict[str, Any]]


@dataclass(frozen=True)
class Metric:
    """One metric of a task, for both models. A value of None is infinite or undefined."""

    name: str
    filter: str  # The harness's name for how an answer was extracted.
    higher_is_better: bool
    reference: float | None
    candidate: float | None
    difference: float | None  # The candidate's value minus the reference's.
    interval: tuple[float | None, float | None]  # The 95% confidence interval of the difference.
    significant_loss: bool
    # About how many problems it takes to show that every right answer was lost. None if this sample is enough.
    problems_needed: int | None = None


@dataclass(frozen=True)
class TaskResult:
    name: str
    output_type: str
    problems: int
    changed_answers: int | None  # None for a task that only scores a text.
    exercises_head: bool  # Whether the task uses the changed head as decoding does.
    note: str | None
    metrics: list[Metric]


def compare_task(name: str, task: Any, reference: Run, candidate: Run, kind: str) -> TaskResult:
    """Compare two runs of a task. `kind` is the candidate's head: "rescue", "pruned", "trimmed" or "other"."""
    ours, theirs = (sorted(run.samples[name], key=lambda one: one["doc_id"]) for run in (reference, candidate))
    output_type, metrics = task.get_config("output_type"), []
    for filter_name in dict.fromkeys(sample["filter"] for sample in ours):
        pair = [[sample for sample in side if sample["filter"] == filter_name] for side in (ours, theirs)]
        for metric in pair[0][0]["metrics"]:
            values = [[sample[metric] for sample in side] for side in pair]
            aggregate = task.aggregation().get(metric, np.mean)
            higher_is_better = task.higher_is_better().get(metric) is not False
            metrics.append(compare_metric(metric, filter_name, values[0], values[1], aggregate, higher_is_better))
    exercises_head, note = _relevance(output_type, kind, candidate.screened_steps)
    problems = len({sample["doc_id"] for sample in ours})
    return TaskResult(name, output_type, problems, _changed(output_type, ours, theirs), exercises_head, note, metrics)


def compare_metric(
    name: str,
    filter_name: str,
    ours: Sequence[Any],
    theirs: Sequence[Any],
    aggregate: Callable[[Any], Any],
    higher_is_better: bool,
) -> Metric:
    """Compare one metric. `ours` and `theirs` hold each problem's value for the reference and for the candidate.

    `aggregate` turns such values into the metric.
    """
    before, after = _aggregated(aggregate, ours), _aggregated(aggregate, theirs)
    needed = None
    is_right_or_wrong = all(np.isscalar(value) and value in (0, 1) for value in (*ours, *theirs))
    if not math.isfinite(before) or not math.isfinite(after):
        low = high = math.nan
    elif is_right_or_wrong and math.isclose(before, float(np.mean(ours))):
        low, high = _paired_proportions(np.array(ours, float), np.array(theirs, float))
        at_stake = sum(value == higher_is_better for value in ours)
        needed = _problems_needed(at_stake, len(ours))
    else:
        low, high = _paired_bootstrap(aggregate, ours, theirs)
        needed = _FEWEST_RESAMPLED if len(ours) < _FEWEST_RESAMPLED else None
    is_worse = high < 0 if higher_is_better else low > 0
    broke = math.isfinite(before) and not math.isfinite(after)
    values = (_finite(before), _finite(after), _finite(after - before))
    return Metric(
        name, filter_name, higher_is_better, *values, (_finite(low), _finite(high)), is_worse or broke, needed
    )


def _problems_needed(right: int, problems: int) -> int | None:
    """How many problems could show the loss of every right answer, or None if `problems` can.

    `right` counts the original's right answers. Zero counts as half a problem.
    """
    had = np.arange(problems) < right
    if _paired_proportions(had.astype(float), np.zeros(problems))[1] < 0:
        return None
    return max(problems + 1, math.ceil(_FEWEST_LOST * problems / (right or 0.5)))


def _aggregated(aggregate: Callable[[Any], Any], values: Sequence[Any]) -> float:
    try:
        return float(aggregate(list(values)))
    except OverflowError:  # A perplexity overflows where a dropped token has a finite fill.
        return math.inf


def _paired_proportions(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """Agresti and Min's interval. Half a problem is added to each of the four outcomes, so the width is never zero."""
    gained, lost = float((theirs > ours).sum()) + 0.5, float((theirs < ours).sum()) + 0.5
    count = len(ours) + 2
    centre = (gained - lost) / count
    margin = 1.96 * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    return max(-1.0, centre - margin), min(1.0, centre + margin)


def _paired_bootstrap(
    aggregate: Callable[[Any], Any], ours: Sequence[Any], theirs: Sequence[Any]
) -> tuple[float, float]:
    random, differences = np.random.default_rng(0), []
    for _ in range(_RESAMPLES):
        drawn = random.integers(len(ours), size=len(ours))
        before, after = (_aggregated(aggregate, [side[index] for index in drawn]) for side in (ours, theirs))
        # A head with fewer rows sums in another order. So tiny a difference is no loss, however consistent.
        differences.append(0.0 if math.isclose(before, after, rel_tol=1e-5) else after - before)
    low, high = np.percentile(differences, [2.5, 97.5])
    return float(low), float(high)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _changed(output_type: str, ours: Samples, theirs: Samples) -> int | None:
    if output_type not in ("generate_until", "multiple_choice"):
        return None

    def answer(sample: dict[str, Any]) -> Any:
        if output_type == "generate_until":
            return sample["resps"]
        return int(np.argmax([logprob for logprob, _ in sample["filtered_resps"]]))

    return len({one["doc_id"] for one, other in zip(ours, theirs, strict=True) if answer(one) != answer(other)})


def _relevance(output_type: str, kind: str, screened_steps: int) -> tuple[bool, str | None]:
    if output_type == "generate_until":
        if kind == "rescue" and not screened_steps:
            return False, "No decode step went through rescue's screen, so this task says nothing about it."
        return True, None
    if kind == "rescue":
        return False, "A log-likelihood task never reaches rescue's screen, so it says nothing about it."
    if kind == "pruned":
        return False, (
            "A log-likelihood task gives -inf to any answer with a dropped token, and flatters the others. "
            "Judge a pruned head by a task that generates."
        )
    return True, None
