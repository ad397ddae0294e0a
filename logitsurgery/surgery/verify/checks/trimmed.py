"""Checks a trimmed model's files against its source's: each must be what trimming to the stored ids gives."""

import hashlib
from collections.abc import Mapping

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint
from logitsurgery.surgery.checkpoint.stored_head import open_head
from logitsurgery.surgery.checkpoint.tensors import Stored, Streamed
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.trim.gguf import trimmed_gguf
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.trim.settings import id_settings
from logitsurgery.surgery.trim.side_files import settings_files
from logitsurgery.surgery.trim.tensors import sliced, token_tables
from logitsurgery.surgery.verify.checks.findings import Findings, Problem
from logitsurgery.surgery.verify.checks.rows import compare_rows

_AGAIN = "Trim the source model again."
_OLD_TOKENIZERS = ("vocab.json", "merges.txt", "tekken.json", ".model", ".tiktoken")
Described = Mapping[str, tuple[object, Stored | Streamed]]  # Each tensor's type and shape, and its bytes, by name.


def check_trimmed(candidate: Checkpoint, source: Checkpoint, vocabulary: Vocabulary, ids: IdMap) -> Findings:
    """Both are folders, or both are GGUF files. `vocabulary` is the source's."""
    try:
        if isinstance(candidate, GgufCheckpoint) and isinstance(source, GgufCheckpoint):
            return Findings(_check_gguf(candidate, source, vocabulary, ids))
        return Findings(_check_folder(candidate, source, ids))
    except SurgeryError as error:
        return Findings.of_problem("structure", str(error))


def _check_gguf(candidate: GgufCheckpoint, source: GgufCheckpoint, vocabulary: Vocabulary, ids: IdMap) -> list[Problem]:
    expected = trimmed_gguf(source.gguf, vocabulary, ids)
    theirs, ours = (
        {name: ((tensor.kind, tensor.shape), tensor.content) for name, tensor in model.tensors.items()}
        for model in (expected, candidate.gguf)
    )
    problems = _compare_tensors(ours, theirs)
    for key, field in expected.fields.items():
        matters = not key.startswith(("general.", "quantize.", "logitsurgery.", "tokenizer.chat_template"))
        if matters and candidate.gguf.fields.get(key) != field:
            problems.append(Problem("settings", f"The field {key} is not the source's, renumbered. {_AGAIN}"))
    return problems


def _check_folder(candidate: Checkpoint, source: Checkpoint, ids: IdMap) -> list[Problem]:
    expected = {**source.tensors, **sliced(token_tables(source, candidate, ids), ids)}
    stored, problems = dict(candidate.tensors), []
    if candidate.marker and candidate.marker.replaces_head:
        head = open_head(candidate)
        rows = [ids.old(token) for token in candidate.marker.keep_ids]
        problems += compare_rows(head, rows, open_head(source))
        expected = {name: tensor for name, tensor in expected.items() if not head.layout.owns(name)}
        stored = {name: tensor for name, tensor in stored.items() if not head.layout.owns(name)}
    ours, theirs = ({name: ((one.dtype, one.shape), one) for name, one in side.items()} for side in (stored, expected))
    problems += _compare_tensors(ours, theirs)
    configs = settings_files(candidate)
    for name, config in settings_files(source).items():
        problems += _stale_ids(name, configs.get(name, {}), config, ids)
    for name in candidate.files:
        if name in source.files and name.endswith(_OLD_TOKENIZERS) and _same_file(candidate, source, name):
            problems.append(
                Problem("side file", f"{name} holds the old vocabulary, and some tools read it. Delete it.")
            )
    return problems


def _same_file(candidate: Checkpoint, source: Checkpoint, name: str) -> bool:
    return (candidate.folder / name).read_bytes() == (source.folder / name).read_bytes()


def _stale_ids(name: str, ours: dict[str, object], theirs: dict[str, object], ids: IdMap) -> list[Problem]:
    """A setting may have gained an id, such as another stop token. It may not lack one."""
    found, problems = id_settings(ours), []
    for key, old in id_settings(theirs).items():
        expected = list(map(ids.new, old))
        gained = set(found.get(key, ())) - set(expected)
        if not set(expected) <= set(found.get(key, ())) or any(token >= len(ids.kept) for token in gained):
            problems.append(Problem("settings", f"{key} in {name} should hold {expected[:8]}. {_AGAIN}"))
    return problems


def _compare_tensors(ours: Described, theirs: Described) -> list[Problem]:
    if odd := ours.keys() ^ theirs.keys():
        return [Problem("changed body", f"The tensor {min(odd)} is in only one of the model and its source. {_AGAIN}")]
    for name, (form, tensor) in theirs.items():
        if ours[name][0] == form and _digest(ours[name][1]) == _digest(tensor):
            continue
        if isinstance(tensor, Streamed):
            return [Problem("token rows", f"{name} does not hold the source's rows for the kept tokens. {_AGAIN}")]
        return [Problem("changed body", f"The tensor {name} differs from the source's. {_AGAIN}")]
    return []


def _digest(tensor: Stored | Streamed) -> bytes:
    digest = hashlib.sha256()
    for chunk in tensor.chunks():
        digest.update(chunk)
    return digest.digest()
