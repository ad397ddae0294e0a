"""Scores a candidate that reads the same tokens as its reference, position by position."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.inference.runner import Placement
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.keepset.origin import ranking_of
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.verify.copies import CopiedValue, Copies, Greedy, find_copied_values, show_misses
from logitsurgery.surgery.verify.evidence import Evidence, Findings, GreedyPair, is_head_sound
from logitsurgery.surgery.verify.figures import Figures, summarise, summarise_gated, summarise_sources
from logitsurgery.surgery.verify.gates import HEAD_GATES, Quality, gated_value
from logitsurgery.surgery.verify.positions import Positions, compare_positions, missed_values
from logitsurgery.surgery.verify.reference import Reference
from logitsurgery.surgery.verify.scores import Scores, TopLogprobs
from logitsurgery.surgery.verify.sizes import Disagreement, PruningLoss, SizeCurves, assess
from logitsurgery.surgery.verify.texts import Text, overlap_warnings

Reachable = tuple[int, ...] | range | None  # The tokens that a head can emit, or None if that is unknown.


@dataclass(frozen=True)
class Candidate:
    """The model under test, once it has run on the reference's text."""

    scores: Scores
    greedy: Greedy  # Continues each prompt, up to a limit on new tokens.
    answers: list[list[int]]  # The greedy answers to the text's prompts.
    reachable: Reachable
    findings: Findings


@stage("Working out the figures")
def score(
    options: VerifyOptions,
    unscored: Evidence,
    reference: Reference,
    candidate: Candidate,
    keepset: Keepset | None,
    vocabulary: Vocabulary,
) -> Evidence:
    """Adds the figures to `unscored`, which says what was tested and what the checks of its files found."""
    text, findings = reference.text, unscored.findings + candidate.findings
    at, token_mass = _compare(reference, candidate, vocabulary.size, Placement.choose(options.device).device)
    reachable = None if candidate.reachable is None else set(candidate.reachable)
    quality = quality_of(at, text, find_copied_values(text, vocabulary), reachable)
    loss = None
    if keepset and isinstance(candidate.reachable, tuple) and is_head_sound(findings):
        is_quantized = unscored.tested.quantization is not None
        loss = _pruning_loss(options, text, at, token_mass, quality, keepset, vocabulary, is_quantized)
    masks = {name: text.source_of == index for index, name in enumerate(text.sources)}
    answers = zip(text.prompts, reference.answers, candidate.answers, strict=True)
    warnings = [*text.warnings, *findings.warnings, *overlap_warnings(keepset, text, vocabulary)]
    if options.listed_only:
        warnings.append("--listed-only: the gates took the better bounds, which see only the listed tokens.")
    return replace(
        unscored,
        findings=Findings(findings.problems, warnings),
        quality=quality,
        kept=len(keepset.keep_ids) if keepset else None,
        by_source={name: summarise(at[mask], text.document_of[mask]) for name, mask in masks.items()},
        copy_misses=show_misses(quality.copies.missed, candidate.greedy, vocabulary),
        unavailable=_unavailable(quality.figures, reference, candidate, has_copies=bool(quality.copies.gated_rates)),
        greedy=[_pair_up(prompt, ours, theirs, reachable, vocabulary) for prompt, ours, theirs in answers],
        disagreement=_causes(at[text.gated], reachable),
        pruning_loss=loss,
    )


def quality_of(at: Positions, text: Text, values: Sequence[CopiedValue], reachable: Container[int] | None) -> Quality:
    return Quality(
        gates=HEAD_GATES,
        figures=summarise_gated(at, text),
        by_source=summarise_sources(at, text),
        copies=Copies(values, missed_values(values, at, reachable)),
        unscored=text.unscored,
    )


def _compare(
    reference: Reference, candidate: Candidate, vocab: int, device: torch.device
) -> tuple[Positions, np.ndarray]:
    text, kept = reference.text, None
    if candidate.reachable is not None:
        kept = torch.zeros(vocab, dtype=torch.bool, device=device)
        kept[torch.tensor(candidate.reachable, device=device)] = True
    targets, sources = torch.tensor(text.targets), torch.from_numpy(np.stack(list(text.gated_sources.values())))
    return compare_positions(reference.scores, candidate.scores, targets.to(device), sources.to(device), kept, vocab)


def _causes(at: Positions, reachable: set[int] | None) -> Disagreement | None:
    if reachable is None:
        return None
    is_dropped, differs = ~np.isin(at.reference_best, list(reachable)), at.reference_best != at.candidate_best
    return Disagreement(float((differs & is_dropped).mean()), float((differs & ~is_dropped).mean()))


def _pruning_loss(
    options: VerifyOptions,
    text: Text,
    at: Positions,
    token_mass: np.ndarray,
    quality: Quality,
    keepset: Keepset,
    vocabulary: Vocabulary,
    is_quantized: bool,
) -> PruningLoss:
    # A larger K fixes a position whose top token is dropped, but not a position where the kept logits disagree. Advice
    # for a quantized head assumes unquantized rows, for which the kept logits always agree.
    kept, values, by_source = len(keepset.keep_ids), quality.copies.values, quality.by_source.values()
    winnable = ~np.isin(at.reference_best, keepset.keep_ids) | (at.reference_best == at.candidate_best) | is_quantized
    firsts = np.where(winnable, at.reference_best, -1)
    curves = SizeCurves.measure(ranking_of(keepset, vocabulary.size), text, token_mass, firsts, values)
    is_lost = ~winnable & (at.reference_best == text.targets)
    sizes = [
        np.inf if is_lost[one.positions].any() else size for one, size in zip(values, curves.value_sizes, strict=True)
    ]
    gated_lost = np.array([gated_value(figures, "lost_mass", options) or 0 for figures in by_source])
    curves = replace(curves, value_sizes=sizes, margins=np.maximum(gated_lost - curves.lost[:, kept], 0))

    loss = assess(curves, at.reference_best[text.gated], kept, options, vocabulary)
    if is_quantized and curves.passes(kept, options):
        return replace(loss, passing=curves.at(kept))
    if not is_quantized and any((figures.bounds["kl_kept"][0] or 0) > options.max_kl for figures in by_source):
        return replace(loss, passing=None)  # No K fixes the kept logits.
    return loss


def _pair_up(
    prompt: list[int], ours: list[int], theirs: list[int], reachable: Container[int] | None, vocabulary: Vocabulary
) -> GreedyPair:
    text = vocabulary.text
    at = next((index for index, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    if at is None:
        at = min(len(ours), len(theirs))
        why = None if ours == theirs else "One of them stopped here."
    elif reachable is not None and ours[at] not in reachable:
        why = f"The reference wrote {text(ours[at])!r} (id {ours[at]}), which is dropped."
    else:
        because = "it is dropped, or the logits differ" if reachable is None else "both are kept, so the logits differ"
        why = f"The candidate chose {text(theirs[at])!r} over {text(ours[at])!r}: {because}."
    return GreedyPair(text(*prompt), text(*ours[:at]), text(*ours[at:]), text(*theirs[at:]), at if why else None, why)


def _unavailable(figures: Figures, reference: Reference, candidate: Candidate, has_copies: bool) -> dict[str, str]:
    """For each figure that is missing, the reason."""
    served = isinstance(candidate.scores, TopLogprobs)
    listed = served or isinstance(reference.scores, TopLogprobs)
    not_finite = "the candidate gave NaN or infinite logits"
    steps = "a decode step does not give the logprob of the text's own token" if served else not_finite
    reasons = {
        "kl_kept": "a server lists only its top tokens, which bounds KL from below alone" if listed else not_finite,
        "max_logit_error": "servers and recorded references give logprobs, not logits" if listed else not_finite,
        "target_miss_rate": steps,
        "perplexity": steps if figures.target_miss_rate is None else "no target token can be emitted",
    }
    missing = {name: reason for name, reason in reasons.items() if getattr(figures, name) is None}
    if candidate.reachable is None:
        missing["lost_mass"] = "a server does not say which tokens it dropped, so without --keepset this is a bound"
    if not has_copies:
        missing["copy_miss_rate"] = (
            "the text lacks the prompts that copy values. An older reference must be recorded anew"
        )
    return missing
