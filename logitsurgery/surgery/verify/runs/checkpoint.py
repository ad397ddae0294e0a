"""`verify` for a checkpoint: its files are checked first, and then it is run."""

from dataclasses import replace

from logitsurgery.errors import NewerFormat, SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.stored_head import StoredHead
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary, stop_tokens
from logitsurgery.surgery.corpus.corpus import CONTEXT
from logitsurgery.surgery.inference.rescue import rescue_settings
from logitsurgery.surgery.inference.runner import CannotRun
from logitsurgery.surgery.scoring.reference import Reference
from logitsurgery.surgery.verify.candidate import from_checkpoint, kind_of
from logitsurgery.surgery.verify.checks import files, structure
from logitsurgery.surgery.verify.checks.findings import Findings
from logitsurgery.surgery.verify.runs.describe import bare_setup, describe
from logitsurgery.surgery.verify.runs.job import (
    VerifyJob,
    check_same_tokenizer,
    checked_model,
    name_of,
    open_reference,
    score_reference,
)
from logitsurgery.surgery.verify.verdict.judge import Case, reach_verdict, unscored
from logitsurgery.surgery.verify.verdict.result import VerifyResult


def verify_checkpoint(job: VerifyJob, checkpoint: Checkpoint, rescue: bool) -> VerifyResult:
    findings, settings = Findings(warnings=checkpoint.warnings), rescue_settings(checkpoint, rescue)
    bare = bare_setup(job, checkpoint.name, kind_of(checkpoint))
    try:
        head = structure.open_sound_head(checkpoint)
    except NewerFormat:
        raise
    except SurgeryError as error:
        return unscored(bare, job.limits, findings + Findings.of_problem("structure", str(error)))
    original = _original(job, checkpoint, head, rescue)
    vocabulary = load_vocabulary(checkpoint)
    check_same_tokenizer(original, vocabulary, checkpoint.name)
    stop_ids = _stop_ids(checkpoint, original, vocabulary)
    keepset, of_tokens = _check_tokens(checkpoint, vocabulary, stop_ids)
    of_files = _check_files(checkpoint, head, original)
    findings += of_tokens + of_files.findings

    reference = score_reference(job, original, vocabulary, keepset, stop_ids, CONTEXT)
    try:
        candidate = from_checkpoint(checkpoint, reference, of_files.same_body, stop_ids, job.placement, settings)
        case = Case(
            setup=describe(job, checkpoint.name, candidate, original, checkpoint, str(checkpoint.folder)),
            reference=reference,
            candidate=candidate,
            keepset=keepset,
            vocabulary=vocabulary,
            findings=findings,
            limits=job.limits,
            device=job.placement.device,
        )
        return reach_verdict(case)
    except CannotRun as error:
        if not findings.problems:
            raise
        bare = replace(bare, reference=name_of(job, original))
        return unscored(bare, job.limits, findings + Findings.of_problem("structure", str(error)))


def _original(job: VerifyJob, checkpoint: Checkpoint, head: StoredHead, rescue: bool) -> Checkpoint | Reference:
    if rescue and head.label:
        raise SurgeryError(
            f"The head of {checkpoint.name} is already quantized ({head.label}), so it can't be rescued."
        )
    if rescue and job.reference is None and checkpoint.marker is None:
        return checked_model(job, checkpoint)
    return open_reference(job, checkpoint)


def _stop_ids(checkpoint: Checkpoint, original: Checkpoint | Reference, vocabulary: Vocabulary) -> list[int]:
    ids = stop_tokens(checkpoint, vocabulary)
    if isinstance(original, Checkpoint):
        ids |= stop_tokens(original, vocabulary)
    return sorted(ids)


def _check_tokens(
    checkpoint: Checkpoint, vocabulary: Vocabulary, stop_ids: list[int]
) -> tuple[Keepset | None, Findings]:
    keepset, problems = structure.check_keepset(checkpoint, vocabulary)
    if checkpoint.marker and checkpoint.marker.drops_tokens:
        problems += structure.check_stop_tokens(sorted(set(stop_ids) - checkpoint.marker.keep_set), vocabulary)
    return keepset, Findings(problems)


def _check_files(checkpoint: Checkpoint, head: StoredHead, original: Checkpoint | Reference) -> files.FileCheck:
    if isinstance(original, Checkpoint):
        return files.against_model(checkpoint, head, original)
    return files.against_recording(checkpoint, head, original.model, original.body_digest)
