"""A trimmed model, as a folder, a GGUF file or a server. Its source may be any of those too."""

import gc
import os
from dataclasses import dataclass, replace
from pathlib import Path

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint, model_name
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint, is_gguf, open_model
from logitsurgery.surgery.checkpoint.origin import home_of, name_in, original_name
from logitsurgery.surgery.checkpoint.trim_map import TrimMap, read_trim_map
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary, stop_tokens
from logitsurgery.surgery.corpus.corpus import CONTEXT
from logitsurgery.surgery.inference.runner import CannotRun, Placement, Runner
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.outputs import check_output_file
from logitsurgery.surgery.io.paths import command, short
from logitsurgery.surgery.keepset.origin import anchored, sources_of
from logitsurgery.surgery.options.fields import is_url
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.trim.tokenizer import tokenizer_fault
from logitsurgery.surgery.verify.candidates.trimmed_files import check_files, check_kept
from logitsurgery.surgery.verify.evidence import Evidence, Findings, Tested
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
    findings += check_kept(reference.model, reference.vocabulary, ids)
    if type(candidate.model) is type(reference.model):
        findings += check_files(candidate.model, reference.model, reference.vocabulary, ids)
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
