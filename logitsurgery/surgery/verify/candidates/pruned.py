"""A folder whose head is pruned, quantized or unchanged. Its files are checked first, and then the model is run."""

import gc
from dataclasses import replace
from functools import partial

import torch

from logitsurgery.errors import NewerFormat, SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.stored_head import StoredHead
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary, stop_tokens
from logitsurgery.surgery.corpus.corpus import CONTEXT
from logitsurgery.surgery.inference.apis import DROPPED
from logitsurgery.surgery.inference.runner import CannotRun, Placement, Runner
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.verify.candidates.facts import unscored, with_facts
from logitsurgery.surgery.verify.candidates.files import (
    FileCheck,
    against_model,
    against_recording,
    check_keepset,
    check_stop_tokens,
    open_sound_head,
)
from logitsurgery.surgery.verify.evidence import Evidence, Findings
from logitsurgery.surgery.verify.reference import (
    Original,
    Reference,
    check_same_tokenizer,
    name_of,
    open_original_of,
    sample_ids,
    score_reference,
)
from logitsurgery.surgery.verify.scores import FullLogits, run_body
from logitsurgery.surgery.verify.scoring import Candidate, score


def examine(
    options: VerifyOptions,
    checkpoint: Checkpoint,
    rescue: RescueSettings | None = None,
    original: Original | None = None,
) -> Evidence:
    """`rescued.py` passes `rescue` and `original`. By default the options or the checkpoint name the original."""
    kind = "rescue" if rescue else checkpoint.marker.kind if checkpoint.marker else "full"
    evidence = unscored(options, checkpoint.name, kind, Findings(warnings=checkpoint.warnings))
    try:
        head = open_sound_head(checkpoint)
    except NewerFormat:
        raise
    except SurgeryError as error:
        return _broken(evidence, error)
    original, vocabulary = original or open_original_of(options, checkpoint), load_vocabulary(checkpoint)
    check_same_tokenizer(original, vocabulary, checkpoint.name)
    stop_ids = _stop_ids(checkpoint, original, vocabulary)
    keepset, of_tokens = _check_tokens(checkpoint, vocabulary, stop_ids)
    of_files = _check_files(checkpoint, head, original)
    findings = evidence.findings + of_tokens + of_files.findings
    evidence = replace(evidence, reference=name_of(options, original), findings=findings)

    reference = score_reference(options, original, vocabulary, keepset, stop_ids, CONTEXT)
    try:
        placement = Placement.choose(options.device, options.dtype)
        candidate = run_checkpoint(checkpoint, reference, of_files.same_body, stop_ids, placement, rescue)
        described = with_facts(evidence, options, candidate, original, checkpoint, str(checkpoint.folder))
        return score(options, described, reference, candidate, keepset, vocabulary)
    except CannotRun as error:
        if not findings.problems:
            raise
        return _broken(evidence, error)


def _broken(evidence: Evidence, error: SurgeryError) -> Evidence:
    return replace(evidence, findings=evidence.findings + Findings.of_problem("structure", str(error)))


def _stop_ids(checkpoint: Checkpoint, original: Original, vocabulary: Vocabulary) -> list[int]:
    ids = stop_tokens(checkpoint, vocabulary)
    if isinstance(original, Checkpoint):
        ids |= stop_tokens(original, vocabulary)
    return sorted(ids)


def _check_tokens(
    checkpoint: Checkpoint, vocabulary: Vocabulary, stop_ids: list[int]
) -> tuple[Keepset | None, Findings]:
    keepset, problems = check_keepset(checkpoint, vocabulary)
    if checkpoint.marker and checkpoint.marker.drops_tokens:
        problems += check_stop_tokens(sorted(set(stop_ids) - checkpoint.marker.keep_set), vocabulary)
    return keepset, Findings(problems)


def _check_files(checkpoint: Checkpoint, head: StoredHead, original: Original) -> FileCheck:
    if isinstance(original, Checkpoint):
        return against_model(checkpoint, head, original)
    return against_recording(checkpoint, head, original.model, original.body_digest)


@stage("Checking the candidate as it loads")
def run_checkpoint(
    checkpoint: Checkpoint,
    reference: Reference,
    same_body: bool,
    stop_ids: list[int],
    placement: Placement,
    rescue: RescueSettings | None = None,
) -> Candidate:
    gc.collect()  # The reference's body is freed before the candidate's is loaded.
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
        findings,
    )


def _gives_those_logits(runner: Runner, ids: list[int], hidden: torch.Tensor) -> bool:
    """The figures come from the head alone. This checks the head against the logits of the whole loaded model."""
    tolerance = 4 * max(torch.finfo(hidden.dtype).eps, 1e-4)
    return all(
        torch.allclose(whole.clamp(min=DROPPED), head.clamp(min=DROPPED), rtol=tolerance, atol=tolerance)
        for whole, head in zip(runner.logits(ids), runner.head(hidden), strict=True)
    )
