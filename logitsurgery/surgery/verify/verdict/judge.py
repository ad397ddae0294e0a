"""Puts the reference's and the candidate's scores together into figures, gates and advice."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.keepset.origin import ranking_of
from logitsurgery.surgery.scoring.copies import CopiedValue, find_copied_values
from logitsurgery.surgery.scoring.copying import miss_rate, missed_values, show_misses
from logitsurgery.surgery.scoring.damage import Damage, Disagreement, SizeCurves, assess
from logitsurgery.surgery.scoring.figures import Figures, summarise, summarise_gated
from logitsurgery.surgery.scoring.gates import Limits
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
        gates=limits.judge(Figures()) + limits.judge_copies(None),
        problems=findings.problems,
        warnings=findings.warnings,
    )


def reach_verdict(case: Case) -> VerifyResult:
    reference, candidate, text, limits = case.reference, case.candidate, case.reference.text, case.limits
    findings, vocabulary = case.findings + candidate.findings, case.vocabulary
    at, token_mass = _compare(case)
    figures, each = summarise_gated(at, text), _by_source(at, text)
    reachable = None if candidate.reachable is None else set(candidate.reachable)
    values = find_copied_values(text, vocabulary)
    missed = missed_values(values, at, reachable)
    copy_miss_rate = miss_rate(len(missed), values)
    gates = limits.judge(figures) + limits.judge_copies(copy_miss_rate)
    # If the head is wrong, the figures describe that fault, and advice on keepsets or schemes would mislead.
    head_is_sound = all(problem.cause == "dropped stop token" for problem in findings.problems)
    damage = _damage(case, figures, at[text.gated], token_mass, values) if head_is_sound else None
    causes = _causes(at[text.gated], reachable)
    answers = zip(text.prompts, reference.answers, candidate.answers, strict=True)
    is_perplexity_lower = (figures.perplexity or np.inf) < (figures.reference_perplexity or 0)
    result = VerifyResult(
        **vars(figures),
        passed=not findings.problems and all(gate.passed for gate in gates),
        candidate=case.setup.candidate,
        reference=case.setup.reference,
        tested=case.setup.tested,
        gates=gates,
        problems=findings.problems,
        kept=len(case.keepset.keep_ids) if case.keepset else None,
        by_source={name: one for name, one in each.items() if not name.startswith(BUILT_IN)},
        built_in={name.removeprefix(BUILT_IN): one for name, one in each.items() if name.startswith(BUILT_IN)},
        copied_values=len(values),
        copy_miss_rate=copy_miss_rate,
        copy_misses=show_misses(missed, candidate.greedy, vocabulary),
        perplexity_flattered=bool(figures.lost_mass and is_perplexity_lower),
        unavailable=unavailable(figures, reference, candidate, has_copies=bool(values)),
        greedy=[pair_up(prompt, ours, theirs, reachable, vocabulary) for prompt, ours, theirs in answers],
        missed_tokens=damage.missed_tokens if damage else [],
        by_size=damage.by_size if damage else [],
        disagreement=causes,
        passing_size=damage.passing.size if damage and damage.passing else None,
        advice=advise(figures, gates, case.setup, damage, causes, bool(missed)) if head_is_sound else [],
    )
    overlap = overlap_warnings(case.keepset, text, vocabulary)
    return replace(result, warnings=[*text.warnings, *findings.warnings, *overlap, *cautions(result, limits)])


def _compare(case: Case) -> tuple[Positions, np.ndarray]:
    text, vocab, device, kept = case.reference.text, case.vocabulary.size, case.device, None
    if case.candidate.reachable is not None:
        kept = torch.zeros(vocab, dtype=torch.bool, device=device)
        kept[torch.tensor(case.candidate.reachable, device=device)] = True
    targets, gated = torch.tensor(text.targets, device=device), torch.from_numpy(text.gated).to(device)
    return compare_positions(case.reference.scores, case.candidate.scores, targets, gated, kept, vocab)


def _causes(at: Positions, reachable: set[int] | None) -> Disagreement | None:
    if reachable is None:
        return None
    is_dropped, differs = ~np.isin(at.reference_best, list(reachable)), at.reference_best != at.candidate_best
    return Disagreement(float((differs & is_dropped).mean()), float((differs & ~is_dropped).mean()))


def _by_source(at: Positions, text: Text) -> dict[str, Figures]:
    masks = {name: text.source_of == index for index, name in enumerate(text.sources)}
    return {name: summarise(at[mask], text.document_of[mask]) for name, mask in masks.items()}


def _damage(
    case: Case, figures: Figures, at: Positions, token_mass: np.ndarray, values: Sequence[CopiedValue]
) -> Damage | None:
    keepset, vocab, count = case.keepset, case.vocabulary.size, figures.positions
    if keepset is None or not isinstance(case.candidate.reachable, tuple):
        return None
    # A larger K wins a position whose first choice is dropped, but not one where the kept logits disagree. The advice
    # on a quantized head is for unquantized rows, which lose no such position.
    is_quantized = case.setup.tested.quantization is not None
    winnable = ~np.isin(at.reference_best, keepset.keep_ids) | (at.reference_best == at.candidate_best) | is_quantized
    firsts = np.bincount(at.reference_best[winnable], minlength=vocab) / count
    curves = SizeCurves.measure(ranking_of(keepset, vocab), token_mass / count, firsts, values)
    damage = assess(curves, at.reference_best, len(keepset.keep_ids), case.limits, case.vocabulary)
    if is_quantized and curves.passes(len(keepset.keep_ids), case.limits):
        return replace(damage, passing=curves.at(len(keepset.keep_ids)))
    if not is_quantized and (figures.bounds["kl_kept"][0] or 0) > case.limits.max_kl:
        return replace(damage, passing=None)  # No K mends the kept logits.
    return damage
