"""A trimmed model, as a folder, a GGUF file or a server. Its source may be any of those too.

Each of the model's files must match what this release gets by trimming the source to the stored ids.
"""

import filecmp
import gc
import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint, model_name
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint, is_gguf, open_model
from logitsurgery.surgery.checkpoint.gguf_file import GgufTensor
from logitsurgery.surgery.checkpoint.origin import home_of, name_in, original_name
from logitsurgery.surgery.checkpoint.sentencepiece_model import FILE as SENTENCEPIECE
from logitsurgery.surgery.checkpoint.stored_head import open_head
from logitsurgery.surgery.checkpoint.tensors import Stored, Streamed, batches
from logitsurgery.surgery.checkpoint.trim_map import TrimMap, read_trim_map
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary, stop_tokens
from logitsurgery.surgery.corpus.corpus import CONTEXT
from logitsurgery.surgery.inference.runner import CannotRun, Placement, Runner
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.outputs import check_output_file
from logitsurgery.surgery.io.paths import command, short
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.keepset.origin import anchored, sources_of
from logitsurgery.surgery.keepset.pieces import Pieces
from logitsurgery.surgery.options.fields import is_url
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.trim.engines import refuse_if_engines_know
from logitsurgery.surgery.trim.gguf import trimmed_gguf
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.trim.keep import required_for_trimming
from logitsurgery.surgery.trim.sentencepiece import trimmed_sentencepiece
from logitsurgery.surgery.trim.settings import id_settings, settings_in
from logitsurgery.surgery.trim.side_files import renumbered_settings, settings_files
from logitsurgery.surgery.trim.tensors import sliced, token_tables
from logitsurgery.surgery.trim.tokenizer import tokenizer_fault
from logitsurgery.surgery.verify.candidates.rows import compare_rows
from logitsurgery.surgery.verify.evidence import Evidence, Findings, Problem, Tested
from logitsurgery.surgery.verify.gates import Quality, trimmed_gates
from logitsurgery.surgery.verify.reference import output_files
from logitsurgery.surgery.verify.servers import check_served_tokenizer
from logitsurgery.surgery.verify.spans import LONGEST_WINDOW
from logitsurgery.surgery.verify.texts import choose_text, overlap_warnings
from logitsurgery.surgery.verify.trimmed_scoring import (
    Baseline,
    Copier,
    Scorer,
    in_old_ids,
    local_scorer,
    score_trimmed,
    served_scorer,
)

_AGAIN = "Trim the source model again."
_OLD_TOKENIZERS = ("vocab.json", "merges.txt", "tekken.json", ".model", ".tiktoken")
_NO_EFFECT = {"transformers_version", "_name_or_path", "_from_model_config", "is_local", "local_files_only"}
_OF_THE_HEAD = {"logitsurgery", "tie_word_embeddings", "transformers_weights"}
_OF_QUANTIZING = {"quantization_config", "dtype", "torch_dtype"}
Described = Mapping[str, tuple[object, Stored | Streamed]]  # Each tensor's type and shape, and its bytes, by name.


@dataclass(frozen=True)
class _Side:
    """The trimmed model or its source."""

    model: Checkpoint
    vocabulary: Vocabulary
    server: Server | None  # The server that runs the model. None if the model is run locally.

    @property
    def name(self) -> str:
        return self.server.url if self.server else self.model.name

    @property
    def context(self) -> int:
        served = self.server.context - 2 if self.server and self.server.context else LONGEST_WINDOW
        return min(self.model.context_length, served, LONGEST_WINDOW)

    def scorer(self, options: VerifyOptions) -> Scorer:
        stop_ids = sorted(stop_tokens(self.model, self.vocabulary))
        if self.server:
            return served_scorer(self.server, stop_ids)
        gc.collect()  # The other model is freed before this side's is loaded.
        return local_scorer(
            Runner(self.model, Placement.choose(options.device, options.dtype)), stop_ids, self.vocabulary.size
        )


def compares_with_untrimmed(options: VerifyOptions, model: Checkpoint, is_rescued_now: bool) -> bool:
    """Whether trimming is under test, and not a later rescue or quantization of the trimmed model's head."""
    trim_map = read_trim_map(model)
    if trim_map is None or (is_rescued_now and options.reference is None):
        return False
    if options.reference is None:
        return original_name(model) == name_in(trim_map.source, home_of(model))
    if is_url(options.reference) or isinstance(model, GgufCheckpoint):
        return True
    is_recording = model_name(options.reference).endswith(".safetensors")
    return not is_recording and open_model(options.reference, options.trust_remote_code).vocab_size != model.vocab_size


def examine(options: VerifyOptions, model: Checkpoint, server: Server | None = None) -> Evidence:
    trim_map = read_trim_map(model)
    assert trim_map is not None
    ids, source = IdMap(trim_map.source_ids, trim_map.source_vocab), _open_source(options, model, trim_map)
    reference = _Side(source, load_vocabulary(source), _reference_server(options))
    candidate = _Side(model, load_vocabulary(model), server)
    if (reference.vocabulary.size, reference.vocabulary.fingerprint) != (ids.vocab, trim_map.source_fingerprint):
        raise SurgeryError(f"{model.name} was trimmed from a model with another tokenizer than {source.name}.")
    keepset = Keepset(tuple(ids.kept), ids.vocab, origin=anchored(trim_map.origin, home_of(model)))
    inputs = [source.folder, model.folder, *(corpus.get("location") for corpus in sources_of(keepset))]
    for output in output_files(options):
        check_output_file(output, inputs, source.folder)
    for side in (reference, candidate):
        if side.server:
            check_served_tokenizer(side.server, side.vocabulary, side.model.name)

    findings, can_run = _check(candidate, reference, ids)
    evidence = Evidence(
        candidate=candidate.name,
        reference=reference.name,
        tested=_tested(options, candidate, reference, ids),
        findings=findings,
        quality=Quality(gates=trimmed_gates(options)),
        kept=len(ids.kept),
    )
    if not can_run:
        return evidence
    try:
        return _score(options, evidence, candidate, reference, keepset, ids)
    except CannotRun as error:
        if findings.problems:
            return evidence
        raise SurgeryError(f"{error}\n{_through_servers(model, source)}") from error


def _score(
    options: VerifyOptions, evidence: Evidence, candidate: _Side, reference: _Side, keepset: Keepset, ids: IdMap
) -> Evidence:
    context, vocabulary = min(reference.context, candidate.context), reference.vocabulary
    text = choose_text(options, reference.model, vocabulary, min(CONTEXT, context), keepset)
    warnings = [*text.warnings, *overlap_warnings(keepset, text, vocabulary)]
    scorer = reference.scorer(options)
    predictions = scorer.run(text.windows, "Running the reference")
    answers = Copier(scorer.greedy, vocabulary, vocabulary.encode, context).built_in_answers()
    del scorer
    baseline, tokenizer = Baseline(text, vocabulary, predictions, answers, context), candidate.vocabulary.backend
    scores = score_trimmed(
        options, baseline, in_old_ids(candidate.scorer(options), ids), tokenizer, ids, "Running the candidate"
    )
    if scores.unscored_share > 0.05:
        warnings.append(
            f"{scores.unscored_share:.0%} of the positions were left out, because they no longer fit the context or "
            "the two cuts could not be lined up."
        )
    if (options.max_lost_mass, options.max_kl) != (VerifyOptions.max_lost_mass, VerifyOptions.max_kl):
        warnings.append("--max-lost-mass and --max-kl do not apply to a trimmed model. Use --max-added-bits.")
    has_values = scores.quality.copies.values
    return replace(
        evidence,
        findings=evidence.findings + Findings(warnings=warnings),
        quality=scores.quality,
        by_source=scores.by_source,
        copy_misses=scores.copy_misses,
        unavailable={} if has_values else {"copy_miss_rate": "the source itself copies none of the values"},
    )


def _open_source(options: VerifyOptions, model: Checkpoint, trim_map: TrimMap) -> Checkpoint:
    """The untrimmed model. A server stands in only for its weights: the tokenizer and the checks need its files."""
    name, revision = name_in(trim_map.source, home_of(model)), trim_map.source.get("revision")
    if options.reference and not is_url(options.reference):
        name, revision = model_name(options.reference), None
    try:
        if name is None:
            raise SurgeryError("Only the machine that trimmed it knows where that lies.")
        return open_model(name, options.trust_remote_code, revision).with_weights()
    except SurgeryError as error:
        raise SurgeryError(
            f"The model that {model.name} was trimmed from is not at hand. Name it with --reference. {error}"
        ) from error


def _reference_server(options: VerifyOptions) -> Server | None:
    return Server(str(options.reference)) if is_url(options.reference) else None


def _check(candidate: _Side, reference: _Side, ids: IdMap) -> tuple[Findings, bool]:
    """What the files show, and whether the two tokenizers agree well enough to score any text."""
    findings = Findings(warnings=list(candidate.model.warnings))
    if candidate.vocabulary.size != len(ids.kept):
        message = f"The model has {candidate.vocabulary.size:,} tokens, and its trim map {len(ids.kept):,}."
        return findings + Findings.of_problem("structure", message), False
    findings += _check_kept(reference.model, reference.vocabulary, ids)
    if type(candidate.model) is type(reference.model):
        findings += _check_files(candidate.model, reference.model, reference.vocabulary, ids)
    else:
        other_form = "The reference is in another form, so no tensor was compared, and the figures include rounding."
        findings += Findings(warnings=[other_form])
        ours, theirs = (stop_tokens(side.model, side.vocabulary) for side in (candidate, reference))
        if theirs and ours.isdisjoint(ids.new(token) for token in theirs if token in ids):
            findings += Findings.of_problem("settings", "The model stops on none of its source's stop tokens.")
    if fault := tokenizer_fault(reference.vocabulary, candidate.vocabulary, ids):
        return findings + Findings.of_problem("tokenizer", f"The tokenizer is wrong: {fault}."), False
    return findings, True


def _tested(options: VerifyOptions, candidate: _Side, reference: _Side, ids: IdMap) -> Tested:
    marker, dtype = (
        candidate.model.marker,
        str(Placement.choose(options.device, options.dtype).dtype).removeprefix("torch."),
    )
    return Tested(
        kind="trimmed",
        rows=len(ids.kept),
        full_vocab=ids.vocab,
        quantization=marker.quantization if marker else None,
        dtype=None if candidate.server or dtype == "auto" else dtype,
        revision=reference.model.revision,
    )


def _through_servers(model: Checkpoint, source: Checkpoint) -> str:
    verify = command("verify", "http://localhost:8080", "--keepset", model.name, "--reference", "http://localhost:8081")
    serve = "llama-server -m" if isinstance(model, GgufCheckpoint) else "vllm serve"
    return (
        "Serve both models, and verify those:\n"
        f"  {serve} {short(model.name)} --port 8080\n  {serve} {short(source.name)} --port 8081\n  {verify}"
    )


def served_trimmed_model(options: VerifyOptions, server: Server) -> Checkpoint | None:
    """The folder or the file that the server has loaded, if it exists locally and was trimmed."""
    path = Path(os.path.expanduser(options.keepset or server.root))
    if not (os.path.isfile(path / "config.json") or (path.is_file() and is_gguf(path))):
        return None
    model = open_model(path, options.trust_remote_code)
    return model if read_trim_map(model) else None


def _check_kept(source: Checkpoint, vocabulary: Vocabulary, ids: IdMap) -> Findings:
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
def _check_files(candidate: Checkpoint, source: Checkpoint, vocabulary: Vocabulary, ids: IdMap) -> Findings:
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
