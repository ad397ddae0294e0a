"""What pruning cost, token by token and at other K, and what to do about a failed gate."""

import unicodedata
from collections import Counter
from dataclasses import dataclass

import numpy as np

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.keepset.coverage import STEP
from logitsurgery.surgery.verify.scoring.candidates import Candidate
from logitsurgery.surgery.verify.scoring.compare import Positions
from logitsurgery.surgery.verify.verdict.figures import Figures
from logitsurgery.surgery.verify.verdict.gates import Gate, Limits

_SCRIPT_OF = {"CJK": "Han", "IDEOGRAPHIC": "Han", "FULLWIDTH": "Latin"}  # where a character's name does not say


@dataclass(frozen=True)
class MissedToken:
    id: int
    text: str
    top1_misses: int  # positions where it was the reference's first choice
    lost_mass: float


@dataclass(frozen=True)
class AtSize:
    size: int
    top1_agreement: float
    lost_mass: float


@dataclass(frozen=True)
class Damage:
    """Pruning's part in the figures."""

    missed_tokens: list[MissedToken]  # the worst first; as many as it takes to pass, and at least every first choice
    by_size: list[AtSize]
    passing_size: int | None


def assess(
    at: Positions, token_mass: np.ndarray, ranking: np.ndarray, kept: int, limits: Limits, vocabulary: Vocabulary
) -> Damage:
    """`ranking` orders the vocabulary, and its first `kept` tokens are the keepset."""
    count, vocab = len(at.reference_best), len(ranking)
    mass = token_mass / count
    is_dropped = np.ones(vocab, bool)
    is_dropped[ranking[:kept]] = False
    dropped_best = is_dropped[at.reference_best]
    winnable = dropped_best | (at.reference_best == at.candidate_best)
    agreement = np.append(0, np.bincount(at.reference_best[winnable], minlength=vocab)[ranking].cumsum()) / count
    lost = np.append(mass[ranking][::-1].cumsum()[::-1], 0)

    most = len(vocabulary.pieces)
    larger = range(kept // STEP * STEP + STEP, most + 1, STEP)
    passing = (k for k in larger if agreement[k] >= limits.min_agreement and lost[k] <= limits.max_lost_mass)
    sizes = {kept, *(int(size) // STEP * STEP for size in np.geomspace(max(STEP, kept / 4), most, 24))}
    by_size = [AtSize(size, float(agreement[size]), float(lost[size])) for size in sorted(sizes) if 0 < size <= vocab]

    misses = np.bincount(at.reference_best[dropped_best], minlength=vocab)
    order = np.lexsort((-mass, -misses))
    order = order[is_dropped[order] & np.isin(order, list(vocabulary.pieces))]
    needed = np.searchsorted(mass[order].cumsum(), lost[kept] - limits.max_lost_mass) + (
        lost[kept] > limits.max_lost_mass
    )
    worst = order[: max(needed, np.count_nonzero(misses))].tolist()
    missed = [MissedToken(token, vocabulary.text(token), int(misses[token]), float(mass[token])) for token in worst]
    return Damage(missed, by_size, next(passing, None))


def advise(figures: Figures, gates: list[Gate], candidate: Candidate, damage: Damage | None) -> list[str]:
    failed = {gate.figure: gate for gate in gates if not gate.passed}
    unsure = [name for name, gate in failed.items() if _only_unsure(figures, gate)]
    advice = [
        f"{name} may well be fine, but a list of top tokens can't prove it: the bounds are "
        f"{figures.bounds[name][0]:.2g} to {figures.bounds[name][1] or float('inf'):.2g}. Verify the checkpoint "
        "itself against the model or a locally recorded reference, or accept the lower bound with --listed-only."
        for name in unsure
    ]
    failed = {name: gate for name, gate in failed.items() if name not in unsure}
    misses = sum(token.top1_misses for token in damage.missed_tokens) / figures.positions if damage else 0
    if damage and damage.missed_tokens and ("lost_mass" in failed or ("top1_agreement" in failed and misses)):
        advice += _pruning_advice(figures, damage, misses)
    agreement = failed.get("top1_agreement")
    unexplained = agreement and (agreement.value or 0) + misses < (agreement.limit or 0)
    if "kl_kept" in failed or unexplained:
        if candidate.kind == "rescue":
            advice.append("The screen breaks its contract, which should not happen. Do not serve it, and report this.")
        elif candidate.quantization:
            advice.append(
                f"Quantization ({candidate.quantization}) changed the kept logits. Add --calibration, use a smaller "
                "--group-size or an 8-bit scheme such as w8a16, or use `prune --rescue`."
            )
        elif candidate.reachable is None:
            advice.append("Pass the served keepset with --keepset, to tell dropped tokens from changed logits.")
        else:
            advice.append(
                "The kept logits differ, which pruning alone does not cause. If the head is quantized, try another "
                "scheme. Otherwise check that both sides are the same model and run in the same --dtype."
            )
    return advice


def _only_unsure(figures: Figures, gate: Gate) -> bool:
    low = figures.bounds.get(gate.figure, (None, None))[0]
    return low is not None and gate.limit is not None and low <= gate.limit


def _pruning_advice(figures: Figures, damage: Damage, misses: float) -> list[str]:
    worst, recovered = damage.missed_tokens[:8], sum(token.lost_mass for token in damage.missed_tokens)
    lost = figures.bounds["lost_mass"][0] or 0
    advice = [
        f"Dropped tokens are the cause: they hold {lost:.1%} of the reference's probability, and its first choice at "
        f"{misses:.1%} of positions. Most missed: {', '.join(repr(token.text) for token in worst)}."
    ]
    if figures.target_miss_rate is not None and figures.target_miss_rate < lost / 4:
        advice.append(
            "The keepset holds this text's own tokens but not what the model would write instead, so perplexity and "
            "target_miss_rate look fine while answers change. Build it from more text, or with --generate."
        )
    if script := _main_script(damage.missed_tokens):
        advice.append(f"Most missed tokens are {script}, which the keepset barely covers: add --keep-script {script}.")
    advice.append(
        f"Adding the {len(damage.missed_tokens):,} worst tokens recovers {misses:.1%} of agreement and "
        f"{recovered:.1%} of probability on this text: verify --save-missed missed.json, then build-keepset --keep "
        "missed.json with a larger --size. Verify on other text afterwards."
    )
    if damage.passing_size:
        advice.append(
            f"K = {damage.passing_size:,} would pass on this text: build-keepset --size {damage.passing_size}."
        )
    advice.append("`logitsurgery prune --rescue --keep-all` keeps the model's own answers, and needs no keepset.")
    return advice


def _main_script(missed: list[MissedToken]) -> str | None:
    scripts: Counter[str] = Counter()
    for token in missed:
        letter = next(filter(str.isalpha, token.text), None) if "\\x" not in token.text else None
        if letter and (name := unicodedata.name(letter, "").partition(" ")[0]):
            scripts[_SCRIPT_OF.get(name, name.title())] += token.top1_misses
    name, count = scripts.most_common(1)[0] if scripts else ("Latin", 0)
    return name if name != "Latin" and count > scripts.total() / 2 else None
