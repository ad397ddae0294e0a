"""`verify` for a running server."""

from dataclasses import dataclass
from pathlib import Path

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary, stop_tokens
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.keepset.origin import read_with_sources
from logitsurgery.surgery.scoring.reference import Reference
from logitsurgery.surgery.verify.checks import served
from logitsurgery.surgery.verify.checks.findings import Findings
from logitsurgery.surgery.verify.runs.describe import describe
from logitsurgery.surgery.verify.runs.request import Request, check_same_tokenizer, open_reference, score_reference
from logitsurgery.surgery.verify.subject import Asking, from_server
from logitsurgery.surgery.verify.verdict.judge import Case, reach_verdict
from logitsurgery.surgery.verify.verdict.result import VerifyResult


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    keepset: str | None  # This is the served checkpoint's folder, or its keepset.
    tokenizer: str | None
    top: int
    decode_steps: bool


def verify_server(request: Request, server: Server, options: ServerOptions) -> VerifyResult:
    checkpoint = None
    if options.keepset is not None and Path(options.keepset, "config.json").exists():
        checkpoint = request.open(options.keepset)
    original = open_reference(request, checkpoint)
    model = _model_with_tokenizer(request, server, options.tokenizer, original, checkpoint)
    vocabulary = load_vocabulary(model)
    check_same_tokenizer(original, vocabulary, model.name)
    served.check_tokenizer(server, vocabulary, model.name)
    stop_ids = sorted(stop_tokens(model, vocabulary))
    keepset = _served_keepset(options.keepset, checkpoint, vocabulary)
    asking = Asking(options.top, _needs_decode_steps(checkpoint, options.decode_steps))

    reference = score_reference(request, original, vocabulary, keepset, stop_ids, served.window_length(server))
    subject = from_server(server, reference, vocabulary, keepset, stop_ids, asking)
    case = Case(
        setup=describe(request, server.url, subject, original, checkpoint, options.keepset),
        reference=reference,
        subject=subject,
        keepset=keepset,
        vocabulary=vocabulary,
        findings=Findings(warnings=original.warnings if isinstance(original, Checkpoint) else []),
        limits=request.limits,
        device=request.placement.device,
    )
    return reach_verdict(case)


def _model_with_tokenizer(
    request: Request,
    server: Server,
    named: str | None,
    original: Checkpoint | Reference,
    checkpoint: Checkpoint | None,
) -> Checkpoint:
    if named is not None:
        return request.open(named)
    if isinstance(original, Checkpoint):
        return original
    if checkpoint:
        return checkpoint
    if Path(original.model).is_dir():
        return request.open(original.model)
    return served.served_checkpoint(server, request.trust_remote_code)


def _served_keepset(path: str | None, checkpoint: Checkpoint | None, vocabulary: Vocabulary) -> Keepset | None:
    marker = checkpoint.marker if checkpoint else None
    if path is None or (marker and not marker.keep_ids):  # A rescued checkpoint needs no keepset.
        return None
    return read_with_sources(path, vocabulary.size, vocabulary)


def _needs_decode_steps(checkpoint: Checkpoint | None, asked: bool) -> bool:
    if checkpoint is None or checkpoint.marker is None:
        return asked
    if asked and checkpoint.marker.drops_tokens:
        raise SurgeryError(f"--decode-steps is for a rescued head, and {checkpoint.name} has a pruned one.")
    return asked or checkpoint.marker.rescue is not None
