"""Whether a trimmed model's files are what this release gets by trimming the source to the stored ids."""

import filecmp
import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint
from logitsurgery.surgery.checkpoint.gguf_file import GgufTensor
from logitsurgery.surgery.checkpoint.sentencepiece_model import FILE as SENTENCEPIECE
from logitsurgery.surgery.checkpoint.stored_head import open_head
from logitsurgery.surgery.checkpoint.tensors import Stored, Streamed, batches
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.keepset.pieces import Pieces
from logitsurgery.surgery.trim.engines import refuse_if_engines_know
from logitsurgery.surgery.trim.gguf import trimmed_gguf
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.trim.keep import required_for_trimming
from logitsurgery.surgery.trim.sentencepiece import trimmed_sentencepiece
from logitsurgery.surgery.trim.settings import id_settings, settings_in
from logitsurgery.surgery.trim.side_files import renumbered_settings, settings_files
from logitsurgery.surgery.trim.tensors import sliced, token_tables
from logitsurgery.surgery.verify.candidates.rows import compare_rows
from logitsurgery.surgery.verify.evidence import Findings, Problem

_AGAIN = "Trim the source model again."
_OLD_TOKENIZERS = ("vocab.json", "merges.txt", "tekken.json", ".model", ".tiktoken")
_NO_EFFECT = {"transformers_version", "_name_or_path", "_from_model_config", "is_local", "local_files_only"}
_OF_THE_HEAD = {"logitsurgery", "tie_word_embeddings", "transformers_weights"}
_OF_QUANTIZING = {"quantization_config", "dtype", "torch_dtype"}
Described = Mapping[str, tuple[object, Stored | Streamed]]  # Each tensor's type and shape, and its bytes, by name.


def check_kept(source: Checkpoint, vocabulary: Vocabulary, ids: IdMap) -> Findings:
    """Whether the source may be trimmed to these ids at all. An earlier release's checks were looser."""
    try:
        refuse_if_engines_know(source, vocabulary, ids)
        required = set().union(*required_for_trimming(source, vocabulary, Pieces(vocabulary)).values())
    except SurgeryError as error:
        return Findings.of_problem("structure", str(error))
    if dropped := sorted(token for token in required if token not in ids):
        shown = ", ".join(repr(vocabulary.text(token)) for token in dropped[:4])
        message = f"It lacks {len(dropped):,} tokens that an engine, a template or a processor needs: {shown}. {_AGAIN}"
        return Findings.of_problem("needed tokens", message)
    return Findings()


@stage("Comparing the files with the source's")
def check_files(candidate: Checkpoint, source: Checkpoint, vocabulary: Vocabulary, ids: IdMap) -> Findings:
    """`candidate` and `source` are both folders, or both GGUF files. `vocabulary` is the source's."""
    try:
        if isinstance(candidate, GgufCheckpoint) and isinstance(source, GgufCheckpoint):
            return _check_gguf(candidate, source, vocabulary, ids)
        return _check_weights(candidate, source, ids) + Findings(_check_side_files(candidate, source, vocabulary, ids))
    except SurgeryError as error:
        return Findings.of_problem("structure", str(error))


def _check_gguf(candidate: GgufCheckpoint, source: GgufCheckpoint, vocabulary: Vocabulary, ids: IdMap) -> Findings:
    expected, found, problems = trimmed_gguf(source.gguf, vocabulary, ids), candidate.gguf, []
    for key in sorted(expected.fields.keys() | found.fields.keys()):
        is_description = key.startswith(("general.", "quantize.", "split.", "logitsurgery."))
        matters = not is_description or key.startswith(("general.architecture", "general.sampling"))
        if matters and found.fields.get(key) != expected.fields.get(key):
            problems.append(Problem("settings", f"The field {key} is not the source's, renumbered. {_AGAIN}"))
    theirs, ours = (
        {name: ((tensor.kind, tensor.shape), tensor.content) for name, tensor in model.tensors.items()}
        for model in (expected, found)
    )
    if ours.keys() != theirs.keys() or all(
        found.tensors[name].kind == one.kind for name, one in expected.tensors.items()
    ):
        return Findings([*_compare_tensors(ours, theirs), *problems])
    for name, tensor in expected.tensors.items():
        is_table = isinstance(tensor.content, Streamed)
        rows = ids.kept if is_table else range(tensor.stored.shape[0])
        if found.tensors[name].shape != tensor.shape or not _is_rounded(
            found.tensors[name], source.gguf.tensors[name], rows
        ):
            problems.insert(0, _differs(name, is_table))
            break
    return Findings(problems, ["The two files are quantized otherwise, so the figures include that rounding."])


def _is_rounded(ours: GgufTensor, theirs: GgufTensor, rows: Any) -> bool:
    """Whether `ours` equals the `rows` of `theirs`, to within the rounding error of the coarser type."""
    bits = min(8 * one.stored.nbytes / math.prod(one.shape) for one in (ours, theirs))
    tolerance = np.clip(8 * 2**-bits, 0.01, 0.9)
    for batch in batches(range(len(rows)), 8 * ours.stored.row_bytes):
        found = ours.values(list(batch)).reshape(len(batch), -1)
        expected = theirs.values([rows[at] for at in batch]).reshape(found.shape)
        error, size = (np.sqrt(np.square(values).mean(1)) for values in (found - expected, expected))
        if not (error <= tolerance * size + 1e-4).all():  # A block's scale has 16 bits, which loses a tiny row.
            return False
    return True


def _check_weights(candidate: Checkpoint, source: Checkpoint, ids: IdMap) -> Findings:
    if not candidate.marker and _quantization_of(candidate) != _quantization_of(source):
        return Findings(warnings=["It was quantized otherwise than its source, so only the figures test its tensors."])
    expected = {**source.tensors, **sliced(token_tables(source, candidate, ids), ids)}
    stored, problems = dict(candidate.tensors), []
    if candidate.marker and candidate.marker.replaces_head:
        head = open_head(candidate)
        rows = [ids.old(token) for token in candidate.marker.keep_ids]
        problems += compare_rows(head, rows, open_head(source))
        expected = {name: tensor for name, tensor in expected.items() if not head.layout.owns(name)}
        stored = {name: tensor for name, tensor in stored.items() if not head.layout.owns(name)}
    ours, theirs = ({name: ((one.dtype, one.shape), one) for name, one in side.items()} for side in (stored, expected))
    return Findings(problems + _compare_tensors(ours, theirs))


def _quantization_of(checkpoint: Checkpoint) -> Any:
    return checkpoint.config.get("quantization_config")


def _check_side_files(candidate: Checkpoint, source: Checkpoint, vocabulary: Vocabulary, ids: IdMap) -> list[Problem]:
    ignored = _NO_EFFECT | (_OF_THE_HEAD if candidate.marker else set())
    ignored |= _OF_QUANTIZING if _quantization_of(candidate) != _quantization_of(source) else set()
    found, problems = settings_files(candidate), []
    special = {ids.new(token) for token in vocabulary.tokenizer.added_tokens_decoder if token in ids}
    for name, expected in renumbered_settings(source, vocabulary, ids).items():
        problems += _wrong_settings(name, found.get(name, {}), expected, special, ignored)[:1]
    if source.sentencepiece:
        problems += _check_sentencepiece(candidate, trimmed_sentencepiece(source, vocabulary, ids))
    for name in filter(source.files.__contains__, candidate.files):
        is_checked = name == SENTENCEPIECE and source.sentencepiece
        if not is_checked and name.endswith(_OLD_TOKENIZERS) and _same_file(candidate, source, name):
            problems.append(
                Problem("side file", f"{name} holds the old vocabulary, and some tools read it. Delete it.")
            )
    return problems


def _check_sentencepiece(candidate: Checkpoint, expected: bytes) -> list[Problem]:
    if candidate.sentencepiece is None:
        fault = f"It has no {SENTENCEPIECE}, without which llama.cpp's converter makes a file that cuts text wrongly."
    elif candidate.sentencepiece.SerializeToString() != expected:
        fault = f"{SENTENCEPIECE} is not the source's, trimmed."
    else:
        return []
    return [Problem("side file", f"{fault} {_AGAIN}")]


def _same_file(candidate: Checkpoint, source: Checkpoint, name: str) -> bool:
    return filecmp.cmp(candidate.folder / name, source.folder / name, shallow=False)


def _wrong_settings(
    name: str, ours: dict[str, Any], expected: dict[str, Any], special: set[int], ignored: set[str]
) -> list[Problem]:
    """A setting may have gained a special token, such as another stop token. Nothing else may differ."""
    found_ids, expected_ids, problems = id_settings(ours), id_settings(expected), []
    for key, tokens in expected_ids.items():
        gained = set(found_ids.get(key, ())) - set(tokens)
        if not set(tokens) <= set(found_ids.get(key, ())) or not gained <= special:
            problems.append(Problem("settings", f"{key} in {name} should hold {tokens[:8]}. {_AGAIN}"))
    found, wanted = dict(settings_in(ours)), dict(settings_in(expected))
    # The tokenizer's own check covers its special tokens, which other tools may write differently on saving.
    keys = found.keys() & wanted.keys() if "token" in name else found.keys() | wanted.keys()
    for key in sorted(keys - expected_ids.keys()):
        is_special_token = "token" in name and key.endswith("_token")
        if found.get(key) != wanted.get(key) and ignored.isdisjoint(key.split(".")) and not is_special_token:
            was, now = (repr(side.get(key))[:60] for side in (wanted, found))
            problems.append(Problem("settings", f"{key} in {name} is {now}, where trimming gives {was}. {_AGAIN}"))
    return problems


def _compare_tensors(ours: Described, theirs: Described) -> list[Problem]:
    if odd := ours.keys() ^ theirs.keys():
        return [Problem("changed body", f"The tensor {min(odd)} is in only one of the model and its source. {_AGAIN}")]
    for name, (form, tensor) in theirs.items():
        if ours[name][0] != form or _digest(ours[name][1]) != _digest(tensor):
            return [_differs(name, is_table=isinstance(tensor, Streamed))]
    return []


def _differs(name: str, is_table: bool) -> Problem:
    if is_table:
        return Problem("token rows", f"{name} does not hold the source's rows for the kept tokens. {_AGAIN}")
    return Problem("changed body", f"The tensor {name} differs from the source's. {_AGAIN}")


def _digest(tensor: Stored | Streamed) -> bytes:
    digest = hashlib.sha256()
    for chunk in tensor.chunks():
        digest.update(chunk)
    return digest.digest()
