"""Checks a checkpoint's files against those of the model that it is compared with."""

from dataclasses import dataclass

from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.origin import local_original
from logitsurgery.surgery.checkpoint.stored_head import StoredHead, open_head
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.verify.checks import structure
from logitsurgery.surgery.verify.checks.findings import Findings
from logitsurgery.surgery.verify.checks.rows import check_rows


@dataclass(frozen=True)
class FileCheck:
    findings: Findings
    same_body: bool  # Whether one run of the body can serve both models.


@stage("Comparing the files with the source's")
def against_model(checkpoint: Checkpoint, head: StoredHead, reference: Checkpoint) -> FileCheck:
    difference = _body_difference(checkpoint, head, reference)
    same_body = not difference and not structure.changed_settings(checkpoint, reference)
    if checkpoint.marker is None:
        return FileCheck(Findings(), same_body)
    if not difference:
        return FileCheck(_against_original(checkpoint, head, reference), same_body)
    original = local_original(checkpoint)
    if original is None or _body_difference(checkpoint, head, original):
        return FileCheck(_changed_body(difference) + _against_original(checkpoint, head, reference), same_body)
    return FileCheck(_other_body(original) + _against_original(checkpoint, head, original), same_body)


@stage("Comparing the files with the reference")
def against_recording(checkpoint: Checkpoint, head: StoredHead, model: str, body_digest: str | None) -> FileCheck:
    """A recorded reference holds a digest of the body, and no rows. But the original may still be at hand."""
    if checkpoint.marker is None:
        return FileCheck(Findings(), same_body=False)
    original = local_original(checkpoint)
    if body_digest is None or body_digest == structure.body_digest(checkpoint, head.layout):
        findings = _against_original(checkpoint, head, original) if original else Findings()
    elif original and not _body_difference(checkpoint, head, original):
        findings = _other_body(original) + _against_original(checkpoint, head, original)
    else:
        findings = _changed_body(f"A body tensor differs from that of {model} when it was recorded.")
    return FileCheck(findings, same_body=False)


def _body_difference(checkpoint: Checkpoint, head: StoredHead, other: Checkpoint) -> str | None:
    return structure.body_difference(checkpoint, head.layout, other, open_head(other).layout)


def _other_body(original: Checkpoint) -> Findings:
    warning = (
        f"The reference has another body than {original.name}, which this checkpoint was made from. The figures "
        "include that difference."
    )
    return Findings(warnings=[warning])


def _changed_body(difference: str) -> Findings:
    return Findings.of_problem("changed body", f"{difference} Surgery changes only the head.")


def _against_original(checkpoint: Checkpoint, head: StoredHead, original: Checkpoint) -> Findings:
    """The side files, the head's rows and the config."""
    findings, original_head = structure.check_side_files(checkpoint, original), open_head(original)
    if len(original_head) == checkpoint.vocab_size:
        findings += Findings(check_rows(checkpoint, head, original_head))
    settings = structure.changed_settings(checkpoint, original)
    if settings:
        findings += Findings(warnings=[f"The config differs from the source's in: {', '.join(settings[:8])}."])
    return findings
