"""The candidate, a checkpoint or a server: checked for structure, then scored on the reference's text."""

import gc
from dataclasses import dataclass, field
from pathlib import Path

import torch

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.surgery.checkpoint.folder import Checkpoint, open_checkpoint
from logitsurgery.surgery.checkpoint.stored_head import StoredHead, open_head
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.inference.server import DROPPED, Server
from logitsurgery.surgery.verify.checks import structure
from logitsurgery.surgery.verify.checks.rows import check_rows
from logitsurgery.surgery.verify.checks.served import probe_reach
from logitsurgery.surgery.verify.checks.structure import Problem
from logitsurgery.surgery.verify.scoring.reference import Reference, sample_ids
from logitsurgery.surgery.verify.scoring.scores import Computed, Scores, ask_server, run_body


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Candidate:
    scores: Scores
    answers: list[list[int]]
    reachable: tuple[int, ...] | range | None  # the tokens that it can emit; None if unknown
    kind: str  # "pruned", "rescue", "full" or "server"
    quantization: str | None = None


def compare_files(
    checkpoint: Checkpoint, head: StoredHead, original: Checkpoint | Reference, findings: Findings
) -> bool:
    """Check a checkpoint against its reference's files, or their recorded digest. True if one body can serve both."""
    if isinstance(original, Reference):
        same = original.body_digest in (None, checkpoint.marker and structure.body_digest(checkpoint, head.layout))
        difference = None if same else f"A body tensor differs from that of {original.model} when it was recorded."
    else:
        original_head = open_head(original)
        difference = structure.body_difference(checkpoint, head.layout, original, original_head.layout)
    if checkpoint.marker is None:
        return (
            isinstance(original, Checkpoint) and not difference and not structure.changed_settings(checkpoint, original)
        )

    own_source = _own_source(checkpoint) if difference else None
    if own_source and not structure.body_difference(checkpoint, head.layout, own_source, open_head(own_source).layout):
        findings.warnings.append(
            f"The reference has another body than {own_source.name}, which this checkpoint was made from. The figures "
            "include that difference."
        )
        original, original_head = own_source, open_head(own_source)
    elif difference:
        findings.problems.append(Problem("changed body", f"{difference} Surgery changes only the head."))
    if isinstance(original, Reference):  # it holds no rows, but the source may still be at hand
        if (own_source := _own_source(checkpoint)) is None or difference:
            return False
        original, original_head, difference = own_source, open_head(own_source), "recorded"
    findings.problems += structure.check_side_files(checkpoint, original, findings.warnings)
    if len(original_head) == checkpoint.vocab_size:
        findings.problems += check_rows(checkpoint, head, original_head)
    if settings := structure.changed_settings(checkpoint, original):
        findings.warnings.append(f"The config differs from the source's in: {', '.join(settings[:8])}.")
    return not difference and not settings


def _own_source(checkpoint: Checkpoint) -> Checkpoint | None:
    name = checkpoint.marker.source.get("model") if checkpoint.marker else None
    return open_checkpoint(name, checkpoint.trust_remote_code) if name and Path(name, "config.json").exists() else None


def from_checkpoint(
    checkpoint: Checkpoint,
    reference: Reference,
    same_body: bool,
    stop_ids: list[int],
    placement: Placement,
    findings: Findings,
    rescue: RescueSettings | None = None,
) -> Candidate:
    gc.collect()  # the reference's body goes before this one comes
    runner, text, marker = Runner(checkpoint, placement, rescue), reference.text, checkpoint.marker
    if runner.not_rescued_because:
        message = f"It serves on its own head, because {runner.not_rescued_because}."
        findings.problems.append(Problem("not rescued", message))
    ids = sample_ids(text)
    sample = reference.sample_hidden
    if not (same_body and sample is not None and _gives_those_logits(runner, ids, sample)):
        same_body = False
        if not _gives_those_logits(runner, ids, runner.hidden(ids)):
            message = "Loaded and called as a whole, the model's logits are NaN, or are not those of its stored head."
            findings.problems.append(Problem("loaded logits", message))
    shared = reference.scores.hidden if same_body and isinstance(reference.scores, Computed) else None
    hidden = run_body(runner, text.windows, "Running the candidate") if shared is None else shared
    return Candidate(
        Computed(hidden, runner.head, runner.device),
        runner.greedy(text.prompts, text.new_tokens, stop_ids),
        marker.keep_ids if marker and marker.drops_tokens else range(checkpoint.vocab_size),
        "rescue" if rescue else marker.kind if marker else "full",
        marker.quantization if marker else None,
    )


def _gives_those_logits(runner: Runner, ids: list[int], hidden: torch.Tensor) -> bool:
    """The figures come from the head alone. This ties them to what the whole model, as loaded, returns."""
    whole, head = runner.logits(ids).clamp(min=DROPPED), runner.head.dense(hidden).clamp(min=DROPPED)
    tolerance = 4 * max(torch.finfo(hidden.dtype).eps, 1e-4)
    return torch.allclose(whole, head, rtol=tolerance, atol=tolerance)


def from_server(
    server: Server,
    reference: Reference,
    vocabulary: Vocabulary,
    keepset: Keepset | None,
    stop_ids: list[int],
    top: int,
    decode_steps: bool,
    findings: Findings,
) -> Candidate:
    reach = probe_reach(server, vocabulary, keepset, stop_ids)
    findings.problems += structure.check_stop_tokens(
        [token for token in stop_ids if token in reach.dropped], vocabulary
    )
    reachable: tuple[int, ...] | range | None = keepset.keep_ids if keepset else None
    if keepset is None and decode_steps and not reach.dropped:
        reachable = range(vocabulary.size)
    kept = set(reachable or ()) if keepset else set()
    if keepset and not reach.dropped and reach.scored - kept:
        # A rescued head does this too. It must be asked a step at a time, since it answers prompt_logprobs from its
        # dense product, which is perfect by construction.
        reachable = range(vocabulary.size)
        if not decode_steps:
            message = (
                "The server scores tokens that the keepset drops. Is it still serving the original model? If its head "
                "is rescued, give --keepset the checkpoint's folder, or pass --decode-steps."
            )
            findings.problems.append(Problem("served keepset", message))
    elif keepset and (wrong := sorted((reach.scored - kept) | (reach.dropped & kept))):
        findings.problems.append(_other_keepset(wrong))
    elif not keepset and not reach.dropped and not decode_steps:
        findings.warnings.append("The server drops no token. If its head is rescued, pass --decode-steps.")
    text = reference.text
    scores = ask_server(server, text.windows, top, decode_steps)
    if isinstance(reachable, tuple) and not any(problem.cause == "served keepset" for problem in findings.problems):
        targets = torch.tensor([token for window in text.windows for token in window.targets])
        listed = set(scores.top_ids[scores.top_logprobs.isfinite()].tolist())
        if wrong := sorted((listed - kept) | (set(targets[scores.target_logprobs.isneginf()].tolist()) & kept)):
            findings.problems.append(_other_keepset(wrong))
    if int(scores.top_ids.max()) >= vocabulary.size:
        raise SurgeryError(f"{server.url} serves a larger vocabulary than the reference's {vocabulary.size}.")
    return Candidate(scores, server.greedy(text.prompts, text.new_tokens, stop_ids), reachable, "server")


def _other_keepset(tokens: list[int]) -> Problem:
    message = f"The server does not serve the given keepset: they disagree on tokens such as {tokens[:5]}."
    return Problem("served keepset", message)
