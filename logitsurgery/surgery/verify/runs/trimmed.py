"""`verify` for a trimmed model, as a folder, a GGUF file or a server. Its source may be any of those too."""

import gc
import os
from dataclasses import dataclass, replace
from pathlib import Path

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint, is_gguf, open_model
from logitsurgery.surgery.checkpoint.origin import home_of, name_in, original_name
from logitsurgery.surgery.checkpoint.trim_map import TrimMap, read_trim_map
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary, stop_tokens
from logitsurgery.surgery.corpus.corpus import CONTEXT
from logitsurgery.surgery.inference.runner import CannotRun, Runner
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.outputs import check_output_file
from logitsurgery.surgery.io.paths import command, short
from logitsurgery.surgery.keepset.origin import anchored, sources_of
from logitsurgery.surgery.options.fields import is_url
from logitsurgery.surgery.scoring.recut import LONGEST_WINDOW
from logitsurgery.surgery.scoring.scorers import Scorer, in_old_ids, local_scorer, served_scorer
from logitsurgery.surgery.scoring.tested import Tested, today
from logitsurgery.surgery.scoring.texts import choose_text
from logitsurgery.surgery.scoring.trimmed import Baseline, score_trimmed
from logitsurgery.surgery.scoring.trimmed_copies import Copier
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.trim.tokenizer import tokenizer_fault
from logitsurgery.surgery.verify.checks.findings import Findings
from logitsurgery.surgery.verify.checks.served import check_tokenizer
from logitsurgery.surgery.verify.checks.trimmed import check_kept, check_trimmed
from logitsurgery.surgery.verify.runs.job import VerifyJob
from logitsurgery.surgery.verify.verdict.cautions import overlap_warnings
from logitsurgery.surgery.verify.verdict.result import VerifyResult
from logitsurgery.surgery.verify.verdict.setup import Setup
from logitsurgery.surgery.verify.verdict.trimmed import judge_trimmed


@dataclass(frozen=True)
class _Side:
    """One of the two models."""

    model: Checkpoint
    vocabulary: Vocabulary
    server: Server | None  # The server that runs the model. None if it is run here.

    @property
    def name(self) -> str:
        return self.server.url if self.server else self.model.name

    @property
    def context(self) -> int:
        served = self.server.context - 2 if self.server and self.server.context else LONGEST_WINDOW
        return min(self.model.context_length, served, LONGEST_WINDOW)

    def scorer(self, job: VerifyJob) -> Scorer:
        stop_ids = sorted(stop_tokens(self.model, self.vocabulary))
        if self.server:
            return served_scorer(self.server, stop_ids)
        gc.collect()  # The other model is freed before this one is loaded.
        return local_scorer(Runner(self.model, job.placement), stop_ids, self.vocabulary.size)


def compares_with_untrimmed(job: VerifyJob, model: Checkpoint, is_rescued_now: bool) -> bool:
    """A trimmed model is also verified as any other is: for what rescue or quantization then does to its head."""
    trim_map = read_trim_map(model)
    if trim_map is None or (is_rescued_now and job.reference is None):
        return False
    if job.reference is None:
        return original_name(model) == name_in(trim_map.source, home_of(model))
    if is_url(job.reference) or isinstance(model, GgufCheckpoint):
        return True
    is_recording = job.reference.endswith(".safetensors")
    return not is_recording and open_model(job.reference, job.trust_remote_code).vocab_size != model.vocab_size


def verify_trimmed(job: VerifyJob, model: Checkpoint, server: Server | None) -> VerifyResult:
    trim_map = read_trim_map(model)
    assert trim_map is not None
    ids, source = IdMap(trim_map.source_ids, trim_map.source_vocab), _open_source(job, model, trim_map)
    reference = _Side(source, load_vocabulary(source), _reference_server(job))
    candidate = _Side(model, load_vocabulary(model), server)
    if (reference.vocabulary.size, reference.vocabulary.fingerprint) != (ids.vocab, trim_map.source_fingerprint):
        raise SurgeryError(f"{model.name} was trimmed from a model with another tokenizer than {source.name}.")
    keepset = Keepset(tuple(ids.kept), ids.vocab, origin=anchored(trim_map.origin, home_of(model)))
    inputs = [source.folder, model.folder, *(corpus.get("location") for corpus in sources_of(keepset))]
    for output in job.outputs:
        check_output_file(output, inputs, source.folder)
    for side in (reference, candidate):
        if side.server:
            check_tokenizer(side.server, side.vocabulary, side.model.name)

    setup = _describe(job, candidate, reference, ids)
    findings, can_run = _check(candidate, reference, ids)
    if not can_run:
        return judge_trimmed(setup, job.limits, findings, None)
    context = min(reference.context, candidate.context)
    options = replace(job.text, always_built_in=True)
    text = choose_text(options, source, reference.vocabulary, min(CONTEXT, context), keepset)
    findings += Findings(warnings=[*text.warnings, *overlap_warnings(keepset, text, reference.vocabulary)])
    try:
        scorer = reference.scorer(job)
        predictions = scorer.run(text.windows, "Running the reference")
        answers = Copier(scorer.greedy, reference.vocabulary, reference.vocabulary.encode, context).built_in_answers()
        del scorer
        quality = score_trimmed(
            Baseline(text, reference.vocabulary, predictions, answers, context),
            in_old_ids(candidate.scorer(job), ids),
            candidate.vocabulary.backend,
            ids,
            "Running the candidate",
        )
    except CannotRun as error:
        if findings.problems:
            return judge_trimmed(setup, job.limits, findings, None)
        raise SurgeryError(f"{error}\n{_through_servers(model, source)}") from error
    return judge_trimmed(setup, replace(job.limits, unscored=text.unscored), findings, quality)


def _open_source(job: VerifyJob, model: Checkpoint, trim_map: TrimMap) -> Checkpoint:
    """A server stands in only for its weights. Its files give the tokenizer, and are what the model is checked with."""
    name, revision = name_in(trim_map.source, home_of(model)), trim_map.source.get("revision")
    if job.reference and not is_url(job.reference):
        name, revision = job.reference, None
    try:
        if name is None:
            raise SurgeryError("Only the machine that trimmed it knows where that lies.")
        return open_model(name, job.trust_remote_code, revision).with_weights()
    except SurgeryError as error:
        raise SurgeryError(
            f"The model that {model.name} was trimmed from is not at hand. Name it with --reference. {error}"
        ) from error


def _reference_server(job: VerifyJob) -> Server | None:
    return Server(job.reference) if job.reference and is_url(job.reference) else None


def _check(candidate: _Side, reference: _Side, ids: IdMap) -> tuple[Findings, bool]:
    """What the files show, and whether the two tokenizers agree well enough to score any text."""
    findings = Findings(warnings=list(candidate.model.warnings))
    if candidate.vocabulary.size != len(ids.kept):
        message = f"The model has {candidate.vocabulary.size:,} tokens, and its trim map {len(ids.kept):,}."
        return findings + Findings.of_problem("structure", message), False
    findings += check_kept(reference.model, reference.vocabulary, ids)
    if type(candidate.model) is type(reference.model):
        findings += check_trimmed(candidate.model, reference.model, reference.vocabulary, ids)
    else:
        other_form = "The reference is in another form, so no tensor was compared, and the figures include rounding."
        findings += Findings(warnings=[other_form])
        ours, theirs = (stop_tokens(side.model, side.vocabulary) for side in (candidate, reference))
        if theirs and ours.isdisjoint(ids.new(token) for token in theirs if token in ids):
            findings += Findings.of_problem("settings", "The model stops on none of its source's stop tokens.")
    if fault := tokenizer_fault(reference.vocabulary, candidate.vocabulary, ids):
        return findings + Findings.of_problem("tokenizer", f"The tokenizer is wrong: {fault}."), False
    return findings, True


def _describe(job: VerifyJob, candidate: _Side, reference: _Side, ids: IdMap) -> Setup:
    marker, dtype = candidate.model.marker, str(job.placement.dtype).removeprefix("torch.")
    tested = Tested(
        kind="trimmed",
        rows=len(ids.kept),
        full_vocab=ids.vocab,
        quantization=marker.quantization if marker else None,
        dtype=None if candidate.server or dtype == "auto" else dtype,
        revision=reference.model.revision,
        date=today(),
    )
    return Setup(candidate=candidate.name, reference=reference.name, tested=tested, original=reference.model.name)


def _through_servers(model: Checkpoint, source: Checkpoint) -> str:
    verify = command("verify", "http://localhost:8080", "--keepset", model.name, "--reference", "http://localhost:8081")
    serve = "llama-server -m" if isinstance(model, GgufCheckpoint) else "vllm serve"
    return (
        "Serve both models, and verify those:\n"
        f"  {serve} {short(model.name)} --port 8080\n  {serve} {short(source.name)} --port 8081\n  {verify}"
    )


def served_trimmed_model(job: VerifyJob, server: Server, named: str | None) -> Checkpoint | None:
    """The folder or the file that the server has loaded, if it is here and was trimmed."""
    path = Path(os.path.expanduser(named or server.root))
    if not (os.path.isfile(path / "config.json") or (path.is_file() and is_gguf(path))):
        return None
    model = open_model(path, job.trust_remote_code)
    return model if read_trim_map(model) else None
