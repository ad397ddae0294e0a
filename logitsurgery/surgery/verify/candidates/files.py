"""The checks that need no forward pass: do a folder's parts agree with each other, and with its source's?"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.config import levels, named_levels
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.runtime_patch.format.marker import KEY
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.layout import Layout, same_bytes
from logitsurgery.surgery.checkpoint.origin import local_original
from logitsurgery.surgery.checkpoint.stored_head import StoredHead, open_head, open_rows
from logitsurgery.surgery.checkpoint.tensors import Stored
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.keepset.origin import read_with_sources
from logitsurgery.surgery.verify.candidates.rows import check_rows
from logitsurgery.surgery.verify.evidence import Findings, Problem

_STEERING = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")
_OUR_KEYS = (
    "logitsurgery",
    "tie_word_embeddings",
    "quantization_config",
    "transformers_version",
    "transformers_weights",
)


def open_sound_head(checkpoint: Checkpoint) -> StoredHead:
    """The head, if the config, the marker, the index and the tensors agree well enough to load. Raises otherwise."""
    marker, head = checkpoint.marker, open_head(checkpoint)
    expected = len(marker.stored_tokens) if marker else checkpoint.vocab_size
    if len(head) != expected:
        raise SurgeryError(f"The head has {len(head)} rows, but the config describes {expected}.")
    if marker is None:
        return head
    for level in levels(checkpoint.config):
        if KEY not in level or (marker.replaces_head and level.get("tie_word_embeddings") is not False):
            raise SurgeryError(
                "tie_word_embeddings must be false, beside the logitsurgery block, at every config level."
            )
    if marker.full_vocab != checkpoint.vocab_size:
        raise SurgeryError(
            f"The marker's vocabulary is {marker.full_vocab}, but vocab_size is {checkpoint.vocab_size}."
        )
    if bool(marker.quantization) != (head.method != "dense"):
        raise SurgeryError(f"The marker's quantization is {marker.quantization}, but the head is {head.method}.")
    unlisted = checkpoint.tensors.keys() - checkpoint.index["weight_map"].keys() if checkpoint.index else set()
    if unlisted:
        raise SurgeryError(f"The index does not list {min(unlisted)}.")
    open_rows(checkpoint)
    return head


def check_keepset(checkpoint: Checkpoint, vocabulary: Vocabulary) -> tuple[Keepset | None, list[Problem]]:
    """The keepset in the checkpoint's marker, with the origin from keepset.json if that file has the same ids."""
    if checkpoint.marker is None or not checkpoint.marker.keep_ids:
        return None, []
    from_marker = Keepset(checkpoint.marker.keep_ids, checkpoint.marker.full_vocab)
    try:
        beside = read_with_sources(checkpoint.folder / "keepset.json", checkpoint.vocab_size, vocabulary)
    except SurgeryError as error:
        return from_marker, [Problem("keepset", str(error))]
    if beside.keep_ids == from_marker.keep_ids:
        return beside, []
    differing = sorted(set(beside.keep_ids) ^ set(from_marker.keep_ids))
    message = f"keepset.json and the marker in config.json differ in {len(differing)} ids (first {differing[:5]})."
    return from_marker, [Problem("keepset", message)]


def check_stop_tokens(dropped: Sequence[int], vocabulary: Vocabulary) -> list[Problem]:
    return [
        Problem(
            "dropped stop token",
            f"The stop token {token} {vocabulary.text(token)!r} is dropped, so answers may never end. Add it with "
            "--keep, or use build-keepset, which always keeps it.",
        )
        for token in dropped
    ]


def _check_side_files(candidate: Checkpoint, original: Checkpoint) -> Findings:
    """Checks the files that steer generation. A missing file is a problem; an edited file only gets a warning."""
    problems, warnings = [], []
    for name in filter(original.files.__contains__, _STEERING):
        if name not in candidate.files:
            problems.append(Problem("side file", f"{name} is missing. Copy it from {original.name}."))
        elif (candidate.folder / name).read_bytes() != (original.folder / name).read_bytes():
            warnings.append(f"{name} differs from the source's.")
    return Findings(problems, warnings)


def _body(checkpoint: Checkpoint, layout: Layout) -> dict[str, Stored]:
    return {name: tensor for name, tensor in checkpoint.tensors.items() if not layout.owns(name)}


def _first_difference(
    candidate: Checkpoint, layout: Layout, original: Checkpoint, original_layout: Layout
) -> str | None:
    """The first way in which two bodies differ, if any."""
    ours, theirs = _body(candidate, layout), _body(original, original_layout)
    odd = ours.keys() ^ theirs.keys()
    if odd:
        return f"The body tensor {min(odd)} is in only one of the checkpoint and {original.name}."
    for name, tensor in ours.items():
        if tensor != theirs[name] and not same_bytes(tensor, theirs[name]):
            return f"The body tensor {name} differs from that of {original.name}."
    return None


def body_digest(checkpoint: Checkpoint, layout: Layout) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(_body(checkpoint, layout).items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        for chunk in tensor.chunks():
            digest.update(chunk)
    return f"sha256:{digest.hexdigest()}"


def _changed_settings(candidate: Checkpoint, original: Checkpoint) -> list[str]:
    """The config's keys that differ, except the keys that surgery changes."""

    def flat(checkpoint: Checkpoint) -> dict[str, object]:
        by_prefix = named_levels(checkpoint.config)
        settings = {prefix + key: value for prefix, level in by_prefix.items() for key, value in level.items()}
        return {
            key: value
            for key, value in settings.items()
            if key.rpartition(".")[2] not in _OUR_KEYS and f"{key}." not in by_prefix
        }

    ours, theirs = flat(candidate), flat(original)
    return sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))


@dataclass(frozen=True)
class FileCheck:
    findings: Findings
    same_body: bool  # Whether one run of the body can serve both models.


@stage("Comparing the files with the source's")
def against_model(checkpoint: Checkpoint, head: StoredHead, reference: Checkpoint) -> FileCheck:
    difference = _body_difference(checkpoint, head, reference)
    same_body = not difference and not _changed_settings(checkpoint, reference)
    if checkpoint.marker is None:
        return FileCheck(Findings(), same_body)
    if not difference:
        return FileCheck(_against_original(checkpoint, head, reference), same_body)
    original = local_original(checkpoint)
    if original is None or _body_difference(checkpoint, head, original):
        return FileCheck(_changed_body(difference) + _against_original(checkpoint, head, reference), same_body)
    return FileCheck(_other_body(original) + _against_original(checkpoint, head, original), same_body)


@stage("Comparing the files with the reference")
def against_recording(checkpoint: Checkpoint, head: StoredHead, model: str, digest: str | None) -> FileCheck:
    """A recorded reference holds a digest of the body, and no rows. But the original may still be at hand."""
    if checkpoint.marker is None:
        return FileCheck(Findings(), same_body=False)
    original = local_original(checkpoint)
    if digest is None or digest == body_digest(checkpoint, head.layout):
        findings = _against_original(checkpoint, head, original) if original else Findings()
    elif original and not _body_difference(checkpoint, head, original):
        findings = _other_body(original) + _against_original(checkpoint, head, original)
    else:
        findings = _changed_body(f"A body tensor differs from that of {model} when it was recorded.")
    return FileCheck(findings, same_body=False)


def _body_difference(checkpoint: Checkpoint, head: StoredHead, other: Checkpoint) -> str | None:
    return _first_difference(checkpoint, head.layout, other, open_head(other).layout)


def _other_body(original: Checkpoint) -> Findings:
    warning = (
        f"The reference has another body than {original.name}, which this checkpoint was made from. The figures "
        "include that difference."
    )
    return Findings(warnings=[warning])


def _changed_body(difference: str) -> Findings:
    return Findings.of_problem("changed body", f"{difference} Surgery changes only the head.")


def _against_original(checkpoint: Checkpoint, head: StoredHead, original: Checkpoint) -> Findings:
    """Compares the generation and tokenizer settings, the head's rows and the config with the original's."""
    findings, original_head = _check_side_files(checkpoint, original), open_head(original)
    if len(original_head) == checkpoint.vocab_size:
        findings += Findings(check_rows(checkpoint, head, original_head))
    settings = _changed_settings(checkpoint, original)
    if settings:
        findings += Findings(warnings=[f"The config differs from the source's in: {', '.join(settings[:8])}."])
    return findings
