"""The checks that need no forward pass: do a checkpoint's parts agree with each other, and with its source?"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.surgery.checkpoint.layout import Layout, same_bytes
from logitsurgery.surgery.checkpoint.source import Source
from logitsurgery.surgery.checkpoint.stored_head import StoredHead, open_head
from logitsurgery.surgery.checkpoint.tensors import Stored, read_header
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.keepset.exchange import read_keepset
from logitsurgery.surgery.keepset.keepset import Keepset

_STEERING = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")
_OUR_KEYS = (
    "logitsurgery",
    "tie_word_embeddings",
    "quantization_config",
    "transformers_version",
    "transformers_weights",
)


@dataclass(frozen=True)
class Problem:
    """Something that fails the candidate whatever its figures."""

    cause: str
    message: str


def open_sound_head(source: Source) -> StoredHead:
    """The head, if the config, the marker, the index and the tensors agree well enough to load. Else it raises."""
    marker, head = source.marker, open_head(source)
    expected = marker.kept if marker else source.vocab_size
    if len(head) != expected:
        raise SurgeryError(f"The head has {len(head)} rows, but the config describes {expected}.")
    if marker is None:
        return head
    levels = [source.config, source.config.get("text_config") or source.config]
    if any(level.get("tie_word_embeddings") is not False or "logitsurgery" not in level for level in levels):
        raise SurgeryError("tie_word_embeddings must be false, beside the logitsurgery block, at every config level.")
    if marker.full_vocab != source.vocab_size:
        raise SurgeryError(f"The marker's vocabulary is {marker.full_vocab}, but vocab_size is {source.vocab_size}.")
    if bool(marker.quantization) != (head.method != "dense"):
        raise SurgeryError(f"The marker's quantization is {marker.quantization}, but the head is {head.method}.")
    if source.index and (unlisted := source.tensors.keys() - source.index["weight_map"].keys()):
        raise SurgeryError(f"The index does not list {min(unlisted)}.")
    if marker.rescue:
        screen = read_header(ModelFiles(str(source.folder)).need(marker.rescue.file))
        rows = {
            screen[name].shape[:1] if name in screen else ()
            for name in ("screen.codes", "screen.scales", "screen.zeros")
        }
        if rows != {(marker.full_vocab - marker.kept,)} or "screen.mean" not in screen:
            raise SurgeryError(f"{marker.rescue.file} does not hold a whole screen row for each dropped token.")
    return head


def check_keepset(source: Source, vocabulary: Vocabulary) -> tuple[Keepset | None, list[Problem]]:
    """The keepset that the checkpoint really has, with its origin if the copy beside it agrees."""
    if source.marker is None:
        return None, []
    from_marker = Keepset(source.marker.keep_ids, source.marker.full_vocab)
    try:
        beside = read_keepset(source.folder / "keepset.json", source.vocab_size, vocabulary)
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


def check_side_files(candidate: Source, original: Source, warnings: list[str]) -> list[Problem]:
    """The files that steer generation. One that is missing is a problem; one that was edited may be meant."""
    problems = []
    for name in filter(original.files.__contains__, _STEERING):
        if name not in candidate.files:
            problems.append(Problem("side file", f"{name} is missing. Copy it from {original.name}."))
        elif (candidate.folder / name).read_bytes() != (original.folder / name).read_bytes():
            warnings.append(f"{name} differs from the source's.")
    return problems


def _body(source: Source, layout: Layout) -> dict[str, Stored]:
    return {name: tensor for name, tensor in source.tensors.items() if not layout.owns(name)}


def body_difference(candidate: Source, layout: Layout, original: Source, original_layout: Layout) -> str | None:
    """The first way in which two bodies differ, if any."""
    ours, theirs = _body(candidate, layout), _body(original, original_layout)
    if odd := ours.keys() ^ theirs.keys():
        return f"The body tensor {min(odd)} is in only one of the checkpoint and {original.name}."
    changed = (name for name in ours if ours[name] != theirs[name] and not same_bytes(ours[name], theirs[name]))
    return (name := next(changed, None)) and f"The body tensor {name} differs from that of {original.name}."


def body_digest(source: Source, layout: Layout) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(_body(source, layout).items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        for chunk in tensor.chunks():
            digest.update(chunk)
    return f"sha256:{digest.hexdigest()}"


def changed_settings(candidate: Source, original: Source) -> list[str]:
    """The config's keys that differ, but for those that surgery changes."""

    def flat(source: Source) -> dict[str, object]:
        settings = {
            **source.config,
            **{f"text_config.{k}": v for k, v in (source.config.get("text_config") or {}).items()},
        }
        return {
            key: value for key, value in settings.items() if key.rpartition(".")[2] not in (*_OUR_KEYS, "text_config")
        }

    ours, theirs = flat(candidate), flat(original)
    return sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
