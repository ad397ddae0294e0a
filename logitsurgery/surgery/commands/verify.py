"""`verify`: compare a candidate with its reference, on structure first and then on text."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.surgery.checkpoint.drafter import find_drafter
from logitsurgery.surgery.checkpoint.folder import model_name
from logitsurgery.surgery.checkpoint.gguf_checkpoint import GgufCheckpoint, is_gguf, open_model
from logitsurgery.surgery.checkpoint.layout import refuse_encoder_decoder
from logitsurgery.surgery.corpus.corpus import Specs, as_list
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.inference.runner import CannotRun, Placement
from logitsurgery.surgery.inference.server import Server, is_url
from logitsurgery.surgery.io.outputs import check_output_file
from logitsurgery.surgery.io.paths import command
from logitsurgery.surgery.io.storage import PathLike, write_json
from logitsurgery.surgery.scoring.gates import Limits
from logitsurgery.surgery.scoring.texts import TextOptions
from logitsurgery.surgery.verify.checks import served
from logitsurgery.surgery.verify.report.page import write_report
from logitsurgery.surgery.verify.runs.checkpoint import verify_checkpoint
from logitsurgery.surgery.verify.runs.drafter import verify_drafter
from logitsurgery.surgery.verify.runs.request import Request
from logitsurgery.surgery.verify.runs.server import ServerOptions, verify_server
from logitsurgery.surgery.verify.runs.trimmed import compares_with_untrimmed, served_trimmed_model, verify_trimmed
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
    max_copy_misses: float | None = None,
    max_added_bits: float = 0.3,
    max_token_growth: float = 0.15,
    max_shattered: float = 0.05,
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
    name = model_name(candidate)
    reading = ReadOptions(fields=fields, all_roles=all_roles, skip_bad_records=skip_bad_records, encoding=encoding)
    request = Request(
        reference=_named(reference),
        text=TextOptions(corpus, max_tokens, reading, prompts, new_tokens),
        limits=Limits(
            min_agreement,
            max_lost_mass,
            max_kl,
            listed_only,
            max_copy_misses,
            max_added_bits,
            max_token_growth,
            max_shattered,
        ),
        placement=Placement.choose(device, dtype),
        trust_remote_code=trust_remote_code,
        outputs=(report, save_missed),
    )
    options = ServerOptions(
        keepset=_named(keepset), tokenizer=_named(tokenizer), top=top, decode_steps=decode_steps, rescue=rescue
    )
    _check(name, request, options, served_model)
    try:
        if is_url(name):
            options = replace(options, decode_steps=decode_steps or rescue)
            result = _verify_served(request, Server(name, served_model), options)
        else:
            result = _verify_local(request, name, rescue, exact_top)
    except CannotRun as error:
        raise SurgeryError(f"{error}\n{_through_servers(name, corpus)}") from error
    return _write_outputs(result, report, save_missed, [*as_list(corpus), options.keepset or ""])


def _named(path: PathLike | None) -> str | None:
    return None if path is None else model_name(path)


def _check(name: str, request: Request, options: ServerOptions, served_model: str | None) -> None:
    refuse_any(
        (
            not is_url(name) and (options.keepset or options.decode_steps or served_model),
            "--keepset, --decode-steps and --served-model are for a URL. A checkpoint holds its own keepset.",
        ),
        (options.top < 1, f"--top {options.top} must be 1 or more."),
    )
    inputs = [*as_list(request.text.corpus), request.reference, options.keepset, name if is_gguf(name) else None]
    for index, output in enumerate(request.outputs):
        check_output_file(output, [*inputs, *request.outputs[:index]], name)


def _verify_served(request: Request, server: Server, options: ServerOptions) -> VerifyResult:
    model = served_trimmed_model(request, server, options.keepset)
    if model and compares_with_untrimmed(request, model, options.decode_steps):
        return verify_trimmed(request, model, server)
    _refuse_served_reference(request)
    return verify_server(request, server, options)


def _refuse_served_reference(request: Request) -> None:
    if is_url(request.reference):
        raise SurgeryError(
            "--reference takes a model or a file. Store a server's with the record command. Only a trimmed model is "
            "compared with a server, and if it is served too, --keepset names it."
        )


def _verify_local(request: Request, name: str, rescue: bool, exact_top: int | None) -> VerifyResult:
    checkpoint = open_model(name, request.trust_remote_code).with_weights()
    if compares_with_untrimmed(request, checkpoint, rescue):
        refuse_any((rescue or exact_top is not None, "Verify trimming and rescue apart: give --rescue no --reference."))
        return verify_trimmed(request, checkpoint, None)
    _refuse_served_reference(request)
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
        return verify_checkpoint(request, checkpoint, rescue, exact_top)
    if rescue or exact_top is not None:
        raise SurgeryError(f"{checkpoint.name} is a drafter ({drafter.kind}). Give --rescue its target instead.")
    return verify_drafter(request, checkpoint, drafter)


def _write_outputs(
    result: VerifyResult, report: PathLike | None, save_missed: PathLike | None, inputs: list[PathLike]
) -> VerifyResult:
    if save_missed is not None:
        write_json(Path(save_missed), [token.id for token in result.missed_tokens], indent=None)
    result = replace(result, missed_tokens=result.missed_tokens[:_MISSED_SHOWN])
    if report is not None:
        write_report(result, Path(report), inputs)
    return result


def _through_servers(name: str, corpus: Specs) -> str:
    texts = [word for spec in as_list(corpus) or ["CORPUS"] for word in ("--corpus", spec)]
    url, file, checkpoint = "http://localhost:8000", "reference.safetensors", "PRUNED_DIR" if is_url(name) else name
    return (
        "Serve the original model with vLLM or SGLang, record it, then serve the pruned one and verify that:\n"
        f"  {command('record', url, *texts, '-o', file)}\n"
        f"  {command('verify', url, '--reference', file, '--keepset', checkpoint)}"
    )
