"""`verify`: compare a candidate with its reference, on structure first and then on text."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from logitsurgery.errors import NewerFormat, SurgeryError, refuse_any
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.runtime_patch.format.keepset_files import read_keepset
from logitsurgery.runtime_patch.heads.settings import RescueSettings, settings_of
from logitsurgery.runtime_patch.kernels.interface import MOST_SEEDS
from logitsurgery.surgery.checkpoint.folder import Checkpoint, open_checkpoint
from logitsurgery.surgery.checkpoint.stored_head import open_head
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT, Specs, as_list
from logitsurgery.surgery.inference.runner import CannotRun, Placement
from logitsurgery.surgery.inference.server import Server, is_url
from logitsurgery.surgery.io.outputs import check_output_file
from logitsurgery.surgery.io.storage import PathLike, write_json
from logitsurgery.surgery.keepset.origin import sources_of
from logitsurgery.surgery.keepset.pins import stop_tokens
from logitsurgery.surgery.verify.checks import served, structure
from logitsurgery.surgery.verify.checks.structure import Problem
from logitsurgery.surgery.verify.report.page import write_report
from logitsurgery.surgery.verify.scoring import candidates
from logitsurgery.surgery.verify.scoring.candidates import Findings
from logitsurgery.surgery.verify.scoring.reference import Reference, from_model, read_reference
from logitsurgery.surgery.verify.scoring.texts import TextOptions, choose_text
from logitsurgery.surgery.verify.verdict.gates import Limits
from logitsurgery.surgery.verify.verdict.judge import reach_verdict, unscored
from logitsurgery.surgery.verify.verdict.result import VerifyResult

_MISSED_SHOWN = 50


def verify(
    candidate: PathLike,
    *,
    reference: PathLike | None = None,
    rescue: bool = False,
    exact_top: int | None = None,
    corpus: Specs = (),
    max_tokens: int | None = None,
    fields: Sequence[str] = (),
    all_roles: bool = False,
    skip_bad_records: bool = False,
    encoding: str | None = None,
    min_agreement: float = 0.99,
    max_lost_mass: float = 0.01,
    max_kl: float = 0.02,
    listed_only: bool = False,
    prompts: int = 4,
    new_tokens: int = 32,
    keepset: PathLike | None = None,
    tokenizer: PathLike | None = None,
    served_model: str | None = None,
    top: int = served.TOP,
    decode_steps: bool = False,
    report: PathLike | None = None,
    save_missed: PathLike | None = None,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> VerifyResult:
    """Compare a checkpoint or a server's URL with a model or a recorded file. A failed gate sets `passed` false."""
    refuse_any(
        (is_url(reference), "--reference takes a model or a file. Store a server's with `logitsurgery record URL`."),
        (not is_url(candidate) and (keepset or decode_steps or served_model), _ONLY_FOR_SERVERS),
        (top < 1, f"--top {top} must be 1 or more."),
    )
    outputs = [report, save_missed]
    check_output_file(report, [save_missed])
    for output in outputs:
        check_output_file(output, [*as_list(corpus), reference, keepset], candidate)
    job = _Job(
        TextOptions(corpus, max_tokens, fields, all_roles, skip_bad_records, encoding, prompts, new_tokens),
        Limits(min_agreement, max_lost_mass, max_kl, listed_only),
        Placement.choose(device, dtype),
        trust_remote_code,
        Findings(),
        outputs,
    )
    try:
        if is_url(candidate):
            server = Server(str(candidate), served_model)
            result = job.of_server(server, reference, keepset, tokenizer, top, decode_steps or rescue)
        else:
            result = job.of_checkpoint(open_checkpoint(candidate, trust_remote_code), reference, rescue, exact_top)
    except CannotRun as error:
        raise SurgeryError(f"{error}\n{_through_servers(candidate, corpus)}") from error
    if save_missed is not None:
        missed = result.missed_tokens
        write_json(Path(save_missed), [token.id for token in missed], indent=None)
    result = replace(result, missed_tokens=result.missed_tokens[:_MISSED_SHOWN])
    if report is not None:
        write_report(result, Path(report))
    return result


def _rescue_settings(source: Checkpoint, rescue: bool, exact_top: int | None) -> RescueSettings | None:
    marker = source.marker
    if rescue and marker and not marker.rescue:
        raise SurgeryError(f"The head of {source.name} is pruned or quantized. --rescue needs the source model.")
    if not rescue and not (marker and marker.rescue):
        refuse_any((exact_top is not None, "--exact-top is for a rescued head. Add --rescue."))
        return None
    settings = replace(settings_of(marker), audit=0.0)
    if settings.candidates > MOST_SEEDS:
        return None  # Such a head always takes the dense product.
    return settings if exact_top is None else replace(settings, exact_top=exact_top)


_ONLY_FOR_SERVERS = "--keepset, --decode-steps and --served-model are for a URL. A checkpoint holds its own keepset."


def _through_servers(candidate: PathLike, corpus: Specs) -> str:
    texts = "".join(f" --corpus {shlex.quote(str(spec))}" for spec in as_list(corpus)) or " --corpus CORPUS"
    checkpoint = "PRUNED_DIR" if is_url(candidate) else shlex.quote(str(candidate))
    return (
        "Serve the original model with vLLM, record it, then serve the pruned one and verify that:\n"
        f"  logitsurgery record http://localhost:8000{texts} -o reference.safetensors\n"
        f"  logitsurgery verify http://localhost:8000 --reference reference.safetensors --keepset {checkpoint}"
    )


@dataclass(frozen=True)
class _Job:
    text: TextOptions
    limits: Limits
    placement: Placement
    trust_remote_code: bool
    findings: Findings
    outputs: list[PathLike | None]

    def of_checkpoint(
        self, source: Checkpoint, reference: PathLike | None, rescue: bool, exact_top: int | None
    ) -> VerifyResult:
        source, findings = source.with_weights(), self.findings
        findings.warnings += source.warnings
        settings = _rescue_settings(source, rescue, exact_top)
        names = {"candidate": source.name, "reference": str(reference or "")}
        try:
            head = structure.open_sound_head(source)
        except NewerFormat:
            raise
        except SurgeryError as error:
            findings.problems.append(Problem("structure", str(error)))
            return unscored(names, self.limits, findings)
        if rescue and head.label:
            raise SurgeryError(
                f"The head of {source.name} is already quantized ({head.label}), so it can't be rescued."
            )
        is_own_reference = rescue and reference is None and source.marker is None
        original = self._as_reference(source) if is_own_reference else self._open_reference(reference, source)
        names["reference"] = original.name if isinstance(original, Checkpoint) else str(reference)
        vocabulary = load_vocabulary(source)
        _check_same_tokenizer(original, vocabulary, source.name)
        models = [source, original] if isinstance(original, Checkpoint) else [source]
        stop_ids = sorted(set().union(*(stop_tokens(model, vocabulary) for model in models)))

        keepset, problems = structure.check_keepset(source, vocabulary)
        findings.problems += problems
        if source.marker and source.marker.drops_tokens:
            findings.problems += structure.check_stop_tokens(sorted(set(stop_ids) - source.marker.keep_set), vocabulary)
        same_body = candidates.compare_files(source, head, original, findings)
        scored = self._score_reference(original, vocabulary, keepset, stop_ids, CONTEXT)
        try:
            candidate = candidates.from_checkpoint(
                source, scored, same_body, stop_ids, self.placement, findings, settings
            )
        except CannotRun as error:
            if not findings.problems:
                raise
            findings.problems.append(Problem("structure", str(error)))
            return unscored(names, self.limits, findings)
        return reach_verdict(
            names, scored, candidate, keepset, vocabulary, self.limits, findings, self.placement.device
        )

    def of_server(
        self,
        server: Server,
        reference: PathLike | None,
        keepset_path: PathLike | None,
        tokenizer: PathLike | None,
        top: int,
        decode_steps: bool,
    ) -> VerifyResult:
        is_checkpoint = keepset_path is not None and Path(keepset_path, "config.json").exists()
        checkpoint = open_checkpoint(keepset_path, self.trust_remote_code) if keepset_path and is_checkpoint else None
        original = self._open_reference(reference, checkpoint)
        if tokenizer is not None:
            model = open_checkpoint(tokenizer, self.trust_remote_code)
        elif isinstance(original, Checkpoint):
            model = original
        elif checkpoint or not Path(original.model).is_dir():
            model = checkpoint or served.tokenizer_source(server, self.trust_remote_code)
        else:
            model = open_checkpoint(original.model, self.trust_remote_code)
        vocabulary = load_vocabulary(model)
        _check_same_tokenizer(original, vocabulary, model.name)
        served.check_tokenizer(server, vocabulary, model.name)
        stop_ids = sorted(stop_tokens(model, vocabulary))
        has_keepset = keepset_path is not None and not (
            checkpoint and checkpoint.marker and not checkpoint.marker.keep_ids
        )
        keepset = read_keepset(keepset_path, vocabulary.size, vocabulary) if keepset_path and has_keepset else None
        if checkpoint and checkpoint.marker:
            if decode_steps and checkpoint.marker.drops_tokens:
                raise SurgeryError(f"--decode-steps is for a rescued head, and {checkpoint.name} has a pruned one.")
            decode_steps = decode_steps or bool(checkpoint.marker.rescue)

        scored = self._score_reference(
            original, vocabulary, keepset, stop_ids, min(CONTEXT, (server.context or 2 * CONTEXT) - 1)
        )
        candidate = candidates.from_server(
            server, scored, vocabulary, keepset, stop_ids, top, decode_steps, self.findings
        )
        names = {
            "candidate": server.url,
            "reference": original.name if isinstance(original, Checkpoint) else str(reference),
        }
        return reach_verdict(
            names, scored, candidate, keepset, vocabulary, self.limits, self.findings, self.placement.device
        )

    def _open_reference(self, reference: PathLike | None, checkpoint: Checkpoint | None) -> Checkpoint | Reference:
        if reference is not None and (Path(reference).is_file() or str(reference).endswith(".safetensors")):
            if self.text.corpus:
                raise SurgeryError(f"{reference} holds its own text, so --corpus does not apply. Record that corpus.")
            return read_reference(Path(reference))
        return self._as_reference(self._open_model(reference, checkpoint))

    def _as_reference(self, model: Checkpoint) -> Checkpoint:
        for output in self.outputs:
            check_output_file(output, (), model.folder)
        if model.marker is None and len(open_head(model)) < model.vocab_size:
            raise SurgeryError(f"{model.name} was itself pruned by PCK-04. Name the original model with --reference.")
        return model

    def _open_model(self, reference: PathLike | None, checkpoint: Checkpoint | None) -> Checkpoint:
        if reference is not None:
            return open_checkpoint(reference, self.trust_remote_code).with_weights()
        recorded: Any = checkpoint.marker.source if checkpoint and checkpoint.marker else {}
        if not recorded.get("model"):
            raise SurgeryError(
                "Nothing says which model this was made from. Name it with --reference, or pass --rescue."
            )
        try:
            return open_checkpoint(recorded["model"], self.trust_remote_code, recorded.get("revision")).with_weights()
        except SurgeryError as error:
            raise SurgeryError(
                f"The checkpoint's source model is not at hand. Name it with --reference. {error}"
            ) from error

    def _score_reference(
        self,
        original: Checkpoint | Reference,
        vocabulary: Vocabulary,
        keepset: Keepset | None,
        stop_ids: list[int],
        context: int,
    ) -> Reference:
        if isinstance(original, Reference):
            return (
                replace(original, text=original.text.first(self.text.max_tokens)) if self.text.max_tokens else original
            )
        held_out = [source.get("location") for source in sources_of(keepset)] if keepset else []
        for output in self.outputs:
            check_output_file(output, held_out)
        text = choose_text(self.text, original, vocabulary, context, keepset)
        return from_model(original, vocabulary.fingerprint, text, stop_ids, self.placement)


def _check_same_tokenizer(original: Checkpoint | Reference, vocabulary: Vocabulary, name: str) -> None:
    if isinstance(original, Checkpoint):
        theirs = (original.name, original.vocab_size, load_vocabulary(original).fingerprint)
    else:
        theirs = (original.model, original.full_vocab, original.fingerprint)
    if theirs[1:] != (vocabulary.size, vocabulary.fingerprint):
        raise SurgeryError(
            f"{name} and the reference, {theirs[0]}, have different tokenizers, so they can't be compared."
        )
