"""Puts the reference's and the candidate's scores together into figures, gates and advice."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.keepset.origin import ranking_of
from logitsurgery.surgery.scoring.copies import CopiedValue, find_copied_values
from logitsurgery.surgery.scoring.copying import Copies, missed_values, show_misses
from logitsurgery.surgery.scoring.damage import Damage, Disagreement, SizeCurves, assess
from logitsurgery.surgery.scoring.figures import Figures, summarise, summarise_gated, summarise_sources
from logitsurgery.surgery.scoring.gates import BySource, Gate, Limits, is_inconclusive, judge_draws
from logitsurgery.surgery.scoring.positions import Positions, compare_positions
from logitsurgery.surgery.scoring.reference import Reference
from logitsurgery.surgery.scoring.texts import BUILT_IN, Text
from logitsurgery.surgery.verify.candidate import Candidate
from logitsurgery.surgery.verify.checks.findings import Findings
from logitsurgery.surgery.verify.verdict.advice import advise
from logitsurgery.surgery.verify.verdict.cautions import cautions, overlap_warnings, unavailable
from logitsurgery.surgery.verify.verdict.greedy import pair_up
from logitsurgery.surgery.verify.verdict.result import VerifyResult
from logitsurgery.surgery.verify.verdict.setup import Setup


@dataclass(frozen=True, kw_only=True)
class Case:
    """All that a verdict rests on."""

    setup: Setup
    reference: Reference
    candidate: Candidate
    keepset: Keepset | None
    vocabulary: Vocabulary
    findings: Findings  # From the checks before scoring. The candidate has findings of its own.
    limits: Limits
    device: torch.device


def unscored(setup: Setup, limits: Limits, findings: Findings) -> VerifyResult:
    """The result for a checkpoint too broken to run."""
    return VerifyResult(
        passed=False,
        candidate=setup.candidate,
        reference=setup.reference,
        tested=setup.tested,
        gates=[*limits.judge({}), limits.judge_copies({})],
        problems=findings.problems,
        warnings=findings.warnings,
    )


@stage("Working out the figures")
def reach_verdict(case: Case) -> VerifyResult:
    reference, candidate, text, limits = case.reference, case.candidate, case.reference.text, case.limits
    findings, vocabulary = case.findings + candidate.findings, case.vocabulary
    at, token_mass = _compare(case)
    figures, each = summarise_gated(at, text), _by_source(at, text)
    reachable = None if candidate.reachable is None else set(candidate.reachable)
    values, gated = find_copied_values(text, vocabulary), summarise_sources(at, text)
    copies = Copies(values, missed_values(values, at, reachable))
    gates = _gates(case, figures, gated, copies)
    # If the head is wrong, the figures describe that fault, and advice on keepsets or schemes would mislead.
    head_is_sound = all(problem.cause == "dropped stop token" for problem in findings.problems)
    damage = _damage(case, gated, at, token_mass, values) if head_is_sound else None
    causes = _causes(at[text.gated], reachable)
    answers = zip(text.prompts, reference.answers, candidate.answers, strict=True)
    is_perplexity_lower = (figures.perplexity or np.inf) < (figures.reference_perplexity or 0)
    result = VerifyResult(
        **vars(figures),
        passed=not findings.problems and all(gate.passed for gate in gates),
        inconclusive=not findings.problems and is_inconclusive(gates),
        candidate=case.setup.candidate,
        reference=case.setup.reference,
        tested=case.setup.tested,
        gates=gates,
        problems=findings.problems,
        kept=len(case.keepset.keep_ids) if case.keepset else None,
        by_source={name: one for name, one in each.items() if not name.startswith(BUILT_IN)},
        built_in={name.removeprefix(BUILT_IN): one for name, one in each.items() if name.startswith(BUILT_IN)},
        copied_values=len(values),
        copy_miss_rate=copies.miss_rate,
        copy_misses=show_misses(copies.missed, candidate.greedy, vocabulary),
        perplexity_flattered=bool(figures.lost_mass and is_perplexity_lower),
        unavailable=unavailable(figures, reference, candidate, has_copies=bool(copies.gated_rates)),
        greedy=[pair_up(prompt, ours, theirs, reachable, vocabulary) for prompt, ours, theirs in answers],
        missed_tokens=damage.missed_tokens if damage else [],
        by_size=damage.by_size if damage else [],
        disagreement=causes,
        passing_size=damage.passing.size if damage and damage.passing else None,
        advice=advise(figures, gated, gates, case.setup, damage, causes, bool(copies.missed)) if head_is_sound else [],
    )
    overlap = overlap_warnings(case.keepset, text, vocabulary)
    return replace(result, warnings=[*text.warnings, *findings.warnings, *overlap, *cautions(result, limits)])


def _gates(case: Case, figures: Figures, by_source: BySource, copies: Copies) -> list[Gate]:
    if not case.candidate.is_rescued:
        limits = replace(case.limits, unscored=case.reference.text.unscored)
        return [*limits.judge(by_source), limits.judge_copies(copies.gated_rates)]
    # Rescue has no rate to estimate, and no value to lose: its logits are the dense head's. One wrong draw fails it.
    gates = replace(case.limits, min_positions=0).judge(by_source)
    return gates if figures.inexact_positions is None else [*gates, judge_draws(figures.inexact_positions)]


def _compare(case: Case) -> tuple[Positions, np.ndarray]:
    text, vocab, device, kept = case.reference.text, case.vocabulary.size, case.device, None
    if case.candidate.reachable is not None:
        kept = torch.zeros(vocab, dtype=torch.bool, device=device)
        kept[torch.tensor(case.candidate.reachable, device=device)] = True
    targets, sources = torch.tensor(text.targets), torch.from_numpy(np.stack(list(text.gated_sources.values())))
    scores = case.reference.scores, case.candidate.scores
    return compare_positions(*scores, targets.to(device), sources.to(device), kept, vocab)


def _causes(at: Positions, reachable: set[int] | None) -> Disagreement | None:
    if reachable is None:
        return None
    is_dropped, differs = ~np.isin(at.reference_best, list(reachable)), at.reference_best != at.candidate_best
    return Disagreement(float((differs & is_dropped).mean()), float((differs & ~is_dropped).mean()))


def _by_source(at: Positions, text: Text) -> dict[str, Figures]:
    masks = {name: text.source_of == index for index, name in enumerate(text.sources)}
    return {name: summarise(at[mask], text.document_of[mask]) for name, mask in masks.items()}


def _damage(
    case: Case, by_source: BySource, at: Positions, token_mass: np.ndarray, values: Sequence[CopiedValue]
) -> Damage | None:
    keepset, limits, text = case.keepset, case.limits, case.reference.text
    if keepset is None or not isinstance(case.candidate.reachable, tuple):
        return None
    # A larger K wins a position whose first choice is dropped, but not one where the kept logits disagree. The advice
    # on a quantized head is for unquantized rows, which lose no such position.
    kept, is_quantized = len(keepset.keep_ids), case.setup.tested.quantization is not None
    winnable = ~np.isin(at.reference_best, keepset.keep_ids) | (at.reference_best == at.candidate_best) | is_quantized
    firsts = np.where(winnable, at.reference_best, -1)
    curves = SizeCurves.measure(ranking_of(keepset, case.vocabulary.size), text, token_mass, firsts, values)
    is_lost = ~winnable & (at.reference_best == text.targets)
    sizes = [
        np.inf if is_lost[one.positions].any() else size for one, size in zip(values, curves.value_sizes, strict=True)
    ]
    gated_lost = np.array([limits.bound(figures, "lost_mass") or 0 for figures in by_source.values()])
    curves = replace(curves, value_sizes=sizes, margins=np.maximum(gated_lost - curves.lost[:, kept], 0))

    damage = assess(curves, at.reference_best[text.gated], kept, limits, case.vocabulary)
    if is_quantized and curves.passes(kept, limits):
        return replace(damage, passing=curves.at(kept))
    if not is_quantized and any((one.bounds["kl_kept"][0] or 0) > limits.max_kl for one in by_source.values()):
        return replace(damage, passing=None)  # No K mends the kept logits.
    return damage
