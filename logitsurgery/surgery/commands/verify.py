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
from logitsurgery.surgery.inference.rescue import rescue_settings
from logitsurgery.surgery.inference.runner import CannotRun, Placement
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.outputs import check_output_file, check_writable
from logitsurgery.surgery.io.paths import command
from logitsurgery.surgery.io.storage import write_json
from logitsurgery.surgery.options.fields import Specs, is_url, takes
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.verify.candidates import drafter, pruned, rescued, trimmed
from logitsurgery.surgery.verify.candidates import server as server_candidate
from logitsurgery.surgery.verify.evidence import Evidence
from logitsurgery.surgery.verify.reference import output_files
from logitsurgery.surgery.verify.report import summary_line, write_report
from logitsurgery.surgery.verify.verdict import VerifyResult, reach_verdict

_MISSED_SHOWN = 50


@takes(VerifyOptions)
def verify(options: VerifyOptions) -> VerifyResult:
    """Compare a checkpoint or a server's URL with a model or a recorded file. A failed gate sets `passed` false."""
    name = model_name(options.candidate)
    Placement.choose(options.device, options.dtype)  # A device that is not there is refused before any work.
    inputs = [*as_list(options.corpus), options.reference, options.keepset, name if is_gguf(name) else None]
    for output in output_files(options):
        check_output_file(output, inputs)
        inputs.append(output)
    card = _card_of(name, options) if options.update_card else None

    try:
        evidence = _examine_served(options, name) if is_url(name) else _examine_local(options, name)
    except CannotRun as error:
        raise SurgeryError(f"{error}\n{_through_servers(name, options.corpus)}") from error
    result = reach_verdict(evidence, options)

    if card:
        record_verdict(card, summary_line(result))
    if options.save_missed is not None:
        write_json(Path(options.save_missed), [token.id for token in result.missed_tokens], indent=None)
    result = replace(result, missed_tokens=result.missed_tokens[:_MISSED_SHOWN])
    if options.report is not None:
        keepset = None if options.keepset is None else model_name(options.keepset)
        write_report(result, Path(options.report), as_list(options.corpus), [keepset])
    return result


def _examine_served(options: VerifyOptions, url: str) -> Evidence:
    server = Server(url, options.served_model)
    model = trimmed.served_trimmed_model(options, server)
    if model and trimmed.compares_with_untrimmed(options, model, options.decode_steps or options.rescue):
        return trimmed.examine(options, model, server)
    return server_candidate.examine(options, server)


def _examine_local(options: VerifyOptions, name: str) -> Evidence:
    checkpoint = open_model(name, options.trust_remote_code).with_weights()
    if trimmed.compares_with_untrimmed(options, checkpoint, options.rescue):
        refuse_any((options.rescue, "Verify trimming and rescue apart: give --rescue no --reference."))
        return trimmed.examine(options, checkpoint)
    if isinstance(checkpoint, GgufCheckpoint):
        raise SurgeryError(
            f"{name} holds GGUF weights. verify takes such a file only if it was trimmed, and no --rescue."
        )
    if not options.rescue:
        refuse_encoder_decoder(checkpoint)
    if found := find_drafter(checkpoint):
        return drafter.examine(options, checkpoint, found)
    if settings := rescue_settings(checkpoint, options.rescue):
        return rescued.examine(options, checkpoint, settings)
    return pruned.examine(options, checkpoint)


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


def _through_servers(name: str, corpus: Specs) -> str:
    texts = [word for spec in as_list(corpus) or ["CORPUS"] for word in ("--corpus", spec)]
    url, file, checkpoint = "http://localhost:8000", "reference.safetensors", "PRUNED_DIR" if is_url(name) else name
    return (
        "Serve the original model with vLLM or SGLang, record it, then serve the pruned one and verify that:\n"
        f"  {command('record', url, *texts, '-o', file)}\n"
        f"  {command('verify', url, '--reference', file, '--keepset', checkpoint)}"
    )
