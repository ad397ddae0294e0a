"""Puts a reference's and a candidate's scores together into figures, gates and advice."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.keepset.origin import ranking_of, seen_sources
from logitsurgery.surgery.verify.scoring.candidates import Candidate, Findings
from logitsurgery.surgery.verify.scoring.compare import compare
from logitsurgery.surgery.verify.scoring.reference import Reference
from logitsurgery.surgery.verify.scoring.scores import Listed
from logitsurgery.surgery.verify.scoring.texts import BUILT_IN
from logitsurgery.surgery.verify.verdict.advice import advise, assess
from logitsurgery.surgery.verify.verdict.figures import Figures, summarise
from logitsurgery.surgery.verify.verdict.gates import Limits
from logitsurgery.surgery.verify.verdict.greedy import pair_up
from logitsurgery.surgery.verify.verdict.result import VerifyResult

_FEW_POSITIONS = 1000


def unscored(names: dict[str, Any], limits: Limits, findings: Findings) -> VerifyResult:
    """The result for a checkpoint too broken to run."""
    return VerifyResult(passed=False, gates=limits.judge(Figures()), problems=findings.problems, **names)


def reach_verdict(
    names: dict[str, Any],
    reference: Reference,
    candidate: Candidate,
    keepset: Keepset | None,
    vocabulary: Vocabulary,
    limits: Limits,
    findings: Findings,
    device: torch.device,
) -> VerifyResult:
    text, vocab = reference.text, vocabulary.size
    sources = list(dict.fromkeys(window.source for window in text.windows))
    sizes = [len(window.positions) for window in text.windows]
    source_of = np.repeat([sources.index(window.source) for window in text.windows], sizes)
    document_of = np.repeat([window.key for window in text.windows], sizes)
    built_in = np.array([name.startswith(BUILT_IN) for name in sources])
    gated = ~built_in[source_of] | built_in.all()

    kept = None
    if candidate.reachable is not None:
        kept = torch.zeros(vocab, dtype=torch.bool, device=device)
        kept[torch.tensor(candidate.reachable, device=device)] = True
    targets = torch.tensor([token for window in text.windows for token in window.targets], device=device)
    at, token_mass = compare(
        reference.scores, candidate.scores, targets, torch.from_numpy(gated).to(device), kept, vocab
    )

    figures = summarise(at[gated], document_of[gated])
    if figures.inexact_positions is not None:  # The contract holds on any text, so the built-in prompts count too.
        figures = replace(figures, inexact_positions=int(at.inexact.sum()))
    each = {name: summarise(at[source_of == i], document_of[source_of == i]) for i, name in enumerate(sources)}
    by_source = {name: one for name, one in each.items() if not name.startswith(BUILT_IN)}
    gates = limits.judge(figures)
    damage = None
    if keepset and isinstance(candidate.reachable, tuple) and not _head_is_wrong(findings):
        damage = assess(at[gated], token_mass, ranking_of(keepset, vocab), len(keepset.keep_ids), limits, vocabulary)
    if damage and (figures.bounds["kl_kept"][0] or 0) > limits.max_kl:
        damage = replace(damage, passing_size=None)  # no K mends the kept logits
    reachable = set(candidate.reachable) if candidate.reachable is not None else None
    answers = zip(text.prompts, reference.answers, candidate.answers, strict=True)
    result = VerifyResult(
        **vars(figures),
        **names,
        **(vars(damage) if damage else {}),
        passed=not findings.problems and all(gate.passed for gate in gates),
        gates=gates,
        problems=findings.problems,
        kept=len(keepset.keep_ids) if keepset else None,
        by_source=by_source,
        built_in={name.removeprefix(BUILT_IN): one for name, one in each.items() if name not in by_source},
        perplexity_flattered=bool(
            figures.lost_mass and (figures.perplexity or np.inf) < (figures.reference_perplexity or 0)
        ),
        unavailable=_unavailable(figures, reference, candidate),
        greedy=[pair_up(prompt, ours, theirs, reachable, vocabulary) for prompt, ours, theirs in answers],
        advice=[] if _head_is_wrong(findings) else advise(figures, gates, candidate, damage),
    )
    return replace(
        result,
        warnings=[*text.warnings, *findings.warnings, *_cautions(result, reference, keepset, limits, vocabulary)],
    )


def _head_is_wrong(findings: Findings) -> bool:
    """Then the figures describe the fault, and advice on keepsets or schemes would mislead."""
    return any(problem.cause != "dropped stop token" for problem in findings.problems)


def _unavailable(figures: Figures, reference: Reference, candidate: Candidate) -> dict[str, str]:
    served = isinstance(candidate.scores, Listed)
    listed = served or isinstance(reference.scores, Listed)
    not_finite = "the candidate gave NaN or infinite logits"
    steps = "a decode step does not give the logprob of the text's own token" if served else not_finite
    reasons = {
        "kl_kept": "a server lists only its top tokens, which bounds KL from below alone" if listed else not_finite,
        "max_logit_error": "servers and recorded references give logprobs, not logits" if listed else not_finite,
        "target_miss_rate": steps,
        "perplexity": steps if figures.target_miss_rate is None else "no target token can be emitted",
    }
    unavailable = {name: reason for name, reason in reasons.items() if getattr(figures, name) is None}
    if candidate.reachable is None:
        unavailable["lost_mass"] = "a server does not say which tokens it dropped, so without --keepset this is a bound"
    return unavailable


def _cautions(
    result: VerifyResult, reference: Reference, keepset: Keepset | None, limits: Limits, vocabulary: Vocabulary
) -> list[str]:
    cautions: list[str] = []
    seen: list[str] = []
    if keepset:
        seen, cautions = seen_sources(keepset, reference.text.windows, set(reference.text.locations), vocabulary)
    if seen:
        cautions.append(
            f"This text was used to build the keepset ({', '.join(seen)}), so the figures are too good. Verify on "
            "unseen text, or omit --corpus to use the held-out documents."
        )
    if result.perplexity_flattered:
        cautions.append(
            "Perplexity fell, but only because the dropped tokens' probability was shared out among the kept ones. "
            "Renormalising flatters it; it is no sign of quality."
        )
    failing = [name for name, one in result.by_source.items() if not all(gate.passed for gate in limits.judge(one))]
    if result.passed and failing:
        cautions.append(f"The text passes as a whole, but {', '.join(failing)} alone would fail.")
    if result.positions < _FEW_POSITIONS:
        cautions.append(f"{result.positions} positions are too few to trust a rate of one in a hundred.")
    if limits.listed_only:
        cautions.append("--listed-only: the gates took the better bounds, which see only the listed tokens.")
    return cautions
