"""`verify`: compare a candidate with its reference, on structure first and then on text."""

from dataclasses import replace
from pathlib import Path

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.surgery.checkpoint.card import card_to_update, record_verdict
from logitsurgery.surgery.checkpoint.drafter import find_drafter
from logitsurgery.surgery.checkpoint.folder import model_name
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint, is_gguf, open_model
from logitsurgery.surgery.checkpoint.layout import refuse_encoder_decoder
from logitsurgery.surgery.corpus.corpus import as_list
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.inference.runner import CannotRun, Placement
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.outputs import check_output_file, check_writable
from logitsurgery.surgery.io.paths import command
from logitsurgery.surgery.io.storage import write_json
from logitsurgery.surgery.options.fields import PathLike, Specs, is_url, part_of, takes
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.scoring.gates import Limits
from logitsurgery.surgery.scoring.texts import TextOptions
from logitsurgery.surgery.verify.report.card import summary_line
from logitsurgery.surgery.verify.report.page import write_report
from logitsurgery.surgery.verify.runs.checkpoint import verify_checkpoint
from logitsurgery.surgery.verify.runs.drafter import verify_drafter
from logitsurgery.surgery.verify.runs.job import VerifyJob
from logitsurgery.surgery.verify.runs.server import ServerOptions, verify_server
from logitsurgery.surgery.verify.runs.trimmed import compares_with_untrimmed, served_trimmed_model, verify_trimmed
from logitsurgery.surgery.verify.verdict.result import VerifyResult

_MISSED_SHOWN = 50


@takes(VerifyOptions)
def verify(options: VerifyOptions) -> VerifyResult:
    """Compare a checkpoint or a server's URL with a model or a recorded file. A failed gate sets `passed` false."""
    name = model_name(options.candidate)
    job = VerifyJob(
        reference=_named(options.reference),
        text=part_of(options, TextOptions, reading=part_of(options, ReadOptions)),
        limits=part_of(options, Limits),
        placement=Placement.choose(options.device, options.dtype),
        trust_remote_code=options.trust_remote_code,
        outputs=(options.report, options.save_missed),
    )
    serving = part_of(options, ServerOptions, keepset=_named(options.keepset), tokenizer=_named(options.tokenizer))
    _check(name, job, serving, options.served_model)
    card = _card_of(name, options) if options.update_card else None
    try:
        if is_url(name):
            serving = replace(serving, decode_steps=options.decode_steps or options.rescue)
            result = _verify_served(job, Server(name, options.served_model), serving)
        else:
            result = _verify_local(job, name, options.rescue)
    except CannotRun as error:
        raise SurgeryError(f"{error}\n{_through_servers(name, options.corpus)}") from error
    if card:
        record_verdict(card, summary_line(result))
    return _write_outputs(result, options, serving.keepset)


def _card_of(name: str, options: VerifyOptions) -> Path:
    refuse_any(
        (
            is_url(name) or is_gguf(name),
            "--update-card is for a checkpoint's folder. A URL or a GGUF file has no card.",
        ),
        (
            options.rescue,
            "--update-card records the checkpoint as it is. Omit --rescue.",
        ),
    )
    card = card_to_update(open_model(name, options.trust_remote_code))
    check_writable(card)
    return card


def _named(path: PathLike | None) -> str | None:
    return None if path is None else model_name(path)


def _check(name: str, job: VerifyJob, options: ServerOptions, served_model: str | None) -> None:
    refuse_any(
        (
            not is_url(name) and (options.keepset or options.decode_steps or served_model),
            "--keepset, --decode-steps and --served-model are for a URL. A checkpoint holds its own keepset.",
        ),
    )
    inputs = [*as_list(job.text.corpus), job.reference, options.keepset, name if is_gguf(name) else None]
    for index, output in enumerate(job.outputs):
        check_output_file(output, [*inputs, *job.outputs[:index]])


def _verify_served(job: VerifyJob, server: Server, options: ServerOptions) -> VerifyResult:
    model = served_trimmed_model(job, server, options.keepset)
    if model and compares_with_untrimmed(job, model, options.decode_steps):
        return verify_trimmed(job, model, server)
    _refuse_served_reference(job)
    return verify_server(job, server, options)


def _refuse_served_reference(job: VerifyJob) -> None:
    if is_url(job.reference):
        raise SurgeryError(
            "--reference takes a model or a file. Store a server's with the record command. Only a trimmed model is "
            "compared with a server, and if it is served too, --keepset names it."
        )


def _verify_local(job: VerifyJob, name: str, rescue: bool) -> VerifyResult:
    checkpoint = open_model(name, job.trust_remote_code).with_weights()
    if compares_with_untrimmed(job, checkpoint, rescue):
        refuse_any((rescue, "Verify trimming and rescue apart: give --rescue no --reference."))
        return verify_trimmed(job, checkpoint, None)
    _refuse_served_reference(job)
    if isinstance(checkpoint, GgufCheckpoint):
        raise SurgeryError(
            f"{name} holds GGUF weights. verify takes such a file only if it was trimmed, and no --rescue."
        )
    if not rescue:
        refuse_encoder_decoder(checkpoint)
    elif checkpoint.is_encoder_decoder and checkpoint.setting("num_mel_bins", "input_feat_per_channel"):
        raise SurgeryError(
            f"{name} takes sound, and verify has only text. To check rescue on your own recordings, transcribe them "
            "with LOGITSURGERY_AUDIT=1."
        )
    drafter = find_drafter(checkpoint)
    if drafter is None:
        return verify_checkpoint(job, checkpoint, rescue)
    if rescue:
        raise SurgeryError(f"{checkpoint.name} is a drafter ({drafter.kind}). Give --rescue its target instead.")
    return verify_drafter(job, checkpoint, drafter)


def _write_outputs(result: VerifyResult, options: VerifyOptions, keepset: str | None) -> VerifyResult:
    if options.save_missed is not None:
        write_json(Path(options.save_missed), [token.id for token in result.missed_tokens], indent=None)
    result = replace(result, missed_tokens=result.missed_tokens[:_MISSED_SHOWN])
    if options.report is not None:
        write_report(result, Path(options.report), as_list(options.corpus), [keepset])
    return result


def _through_servers(name: str, corpus: Specs) -> str:
    texts = [word for spec in as_list(corpus) or ["CORPUS"] for word in ("--corpus", spec)]
    url, file, checkpoint = "http://localhost:8000", "reference.safetensors", "PRUNED_DIR" if is_url(name) else name
    return (
        "Serve the original model with vLLM or SGLang, record it, then serve the pruned one and verify that:\n"
        f"  {command('record', url, *texts, '-o', file)}\n"
        f"  {command('verify', url, '--reference', file, '--keepset', checkpoint)}"
    )
