"""The candidate is the model under test, a checkpoint or a server. It is scored on the reference's text."""

import gc
from dataclasses import dataclass
from functools import partial

import torch

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.inference.apis import DROPPED
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.scoring.copying import Greedy
from logitsurgery.surgery.scoring.reference import Reference, sample_ids
from logitsurgery.surgery.scoring.scores import FullLogits, Scores, TopLogprobs, ask_server, run_body
from logitsurgery.surgery.verify.checks import structure
from logitsurgery.surgery.verify.checks.findings import Findings
from logitsurgery.surgery.verify.checks.served import TokenProbe, probe_tokens

Reachable = tuple[int, ...] | range | None


@dataclass(frozen=True)
class Candidate:
    scores: Scores
    greedy: Greedy  # Continues each prompt, up to a limit on new tokens.
    answers: list[list[int]]  # Its greedy answers to the text's prompts.
    reachable: Reachable  # The tokens that it can emit, or None if that is unknown.
    kind: str  # "pruned", "rescue", "full" or "server".
    findings: Findings
    is_rescued: bool


@dataclass(frozen=True)
class ServerQuery:
    """How to ask a server."""

    top: int  # The number of tokens that the server lists at each position.
    is_rescued: bool


@stage("Checking the candidate as it loads")
def from_checkpoint(
    checkpoint: Checkpoint,
    reference: Reference,
    same_body: bool,
    stop_ids: list[int],
    placement: Placement,
    rescue: RescueSettings | None = None,
) -> Candidate:
    gc.collect()  # The reference's body is freed before this one is loaded.
    runner, marker, findings = Runner(checkpoint, placement, rescue), checkpoint.marker, Findings()
    if runner.not_rescued_because:
        message = f"It serves on its own head, because {runner.not_rescued_because}."
        findings += Findings.of_problem("not rescued", message)
    ids, sample = sample_ids(reference.text), reference.sample_hidden
    shares_states = same_body and sample is not None and _gives_those_logits(runner, ids, sample)
    if not shares_states and not _gives_those_logits(runner, ids, runner.hidden(ids)):
        message = "Loaded and called as a whole, the model's logits are NaN, or are not those of its stored head."
        findings += Findings.of_problem("loaded logits", message)
    if shares_states and isinstance(reference.scores, FullLogits):
        hidden = reference.scores.hidden
    else:
        hidden = run_body(runner, reference.text.windows, "Running the candidate")
    greedy = partial(runner.greedy, stop_ids=stop_ids)
    return Candidate(
        FullLogits(hidden, runner.head, runner.device),
        greedy,
        greedy(reference.text.prompts, reference.text.new_tokens),
        marker.keep_ids if marker and marker.drops_tokens else range(checkpoint.vocab_size),
        "rescue" if rescue else kind_of(checkpoint),
        findings,
        is_rescued=rescue is not None,
    )


def kind_of(checkpoint: Checkpoint) -> str:
    return checkpoint.marker.kind if checkpoint.marker else "full"


def _gives_those_logits(runner: Runner, ids: list[int], hidden: torch.Tensor) -> bool:
    """The figures come from the head alone. This ties them to what the whole model, as loaded, returns."""
    tolerance = 4 * max(torch.finfo(hidden.dtype).eps, 1e-4)
    return all(
        torch.allclose(whole.clamp(min=DROPPED), head.clamp(min=DROPPED), rtol=tolerance, atol=tolerance)
        for whole, head in zip(runner.logits(ids), runner.head(hidden), strict=True)
    )


def from_server(
    server: Server,
    reference: Reference,
    vocabulary: Vocabulary,
    keepset: Keepset | None,
    stop_ids: list[int],
    query: ServerQuery,
) -> Candidate:
    probe = probe_tokens(server, vocabulary, keepset, stop_ids)
    reachable, findings = _read_probe(probe, keepset, vocabulary.size, query.is_rescued)
    scores = ask_server(server, reference.text.windows, query.top)
    if isinstance(reachable, tuple) and not findings.problems:
        findings += _check_scores(scores, torch.tensor(reference.text.targets), set(reachable))
    if int(scores.top_ids.max()) >= vocabulary.size:
        raise SurgeryError(f"{server.url} serves a larger vocabulary than the reference's {vocabulary.size}.")
    stop_problems = structure.check_stop_tokens([token for token in stop_ids if token in probe.dropped], vocabulary)
    greedy = partial(server.greedy, stop_ids=stop_ids)
    answers = greedy(reference.text.prompts, reference.text.new_tokens)
    return Candidate(scores, greedy, answers, reachable, "server", Findings(stop_problems) + findings, query.is_rescued)


def _read_probe(probe: TokenProbe, keepset: Keepset | None, vocab: int, is_rescued: bool) -> tuple[Reachable, Findings]:
    """The tokens that the server can emit, and whether those are the keepset's."""
    if keepset is None:
        if probe.dropped:
            return None, Findings()
        if is_rescued:
            return range(vocab), Findings()
        return None, Findings(warnings=["The server drops no token. If its head is rescued, pass --decode-steps."])
    kept = set(keepset.keep_ids)
    if probe.dropped or probe.scored <= kept:
        return keepset.keep_ids, _other_keepset((probe.scored - kept) | (probe.dropped & kept))
    if is_rescued:  # A rescued head scores every token too.
        return range(vocab), Findings()
    message = (
        "The server scores tokens that the keepset drops. Is it still serving the original model? If its head "
        "is rescued, give --keepset the checkpoint's folder, or pass --decode-steps."
    )
    return range(vocab), Findings.of_problem("served keepset", message)


def _check_scores(scores: TopLogprobs, targets: torch.Tensor, kept: set[int]) -> Findings:
    listed = set(scores.top_ids[scores.top_logprobs.isfinite()].tolist())
    dropped = set(targets[scores.target_logprobs.isneginf()].tolist())
    return _other_keepset((listed - kept) | (dropped & kept))


def _other_keepset(tokens: set[int]) -> Findings:
    if not tokens:
        return Findings()
    message = f"The server does not serve the given keepset: they disagree on tokens such as {sorted(tokens)[:5]}."
    return Findings.of_problem("served keepset", message)
