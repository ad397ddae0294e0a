"""`verify` for a running server."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from logitsurgery.errors import NEEDS_LISTED_ONLY, SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.origin import original_name
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary, stop_tokens
from logitsurgery.surgery.inference.served_head import ServedHead
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.progress import announce
from logitsurgery.surgery.keepset.origin import read_with_sources
from logitsurgery.surgery.scoring.reference import Reference
from logitsurgery.surgery.verify.candidate import ServerQuery, from_server
from logitsurgery.surgery.verify.checks import served
from logitsurgery.surgery.verify.checks.draws import check_draws
from logitsurgery.surgery.verify.checks.findings import Findings
from logitsurgery.surgery.verify.runs.describe import bare_setup, describe
from logitsurgery.surgery.verify.runs.job import VerifyJob, check_same_tokenizer, open_reference, score_reference
from logitsurgery.surgery.verify.verdict.judge import Case, reach_verdict, unscored
from logitsurgery.surgery.verify.verdict.result import VerifyResult

_DRAWN_TOKENS = 16  # For each prompt and each kind of sampling.


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    keepset: str | None  # The served checkpoint's folder, or its keepset.
    tokenizer: str | None
    top: int
    decode_steps: bool
    rescue: bool  # The server must prove that its head is rescued.


def verify_server(job: VerifyJob, server: Server, options: ServerOptions) -> VerifyResult:
    head = server.head()
    if options.rescue and head.kind != "rescue":
        return replace(
            unscored(bare_setup(job, server.url, "server"), job.limits, _not_rescued(head)), served_head=head
        )
    job, options = _with_served_model(job, server, options)
    checkpoint = None
    if options.keepset is not None and (
        Path(options.keepset, "config.json").exists() or options.keepset == server.root
    ):
        checkpoint = job.open(options.keepset)
    original = open_reference(job, checkpoint)
    model = _model_with_tokenizer(job, server, options.tokenizer, original, checkpoint)
    vocabulary = load_vocabulary(model)
    check_same_tokenizer(original, vocabulary, model.name)
    served.check_tokenizer(server, vocabulary, model.name)
    stop_ids = sorted(stop_tokens(model, vocabulary))
    keepset = _served_keepset(str(checkpoint.folder) if checkpoint else options.keepset, checkpoint, vocabulary)
    query = ServerQuery(options.top, _is_rescued(checkpoint, options.decode_steps) or head.kind == "rescue")
    if not job.limits.listed_only and not math.isinf(job.limits.max_kl):
        announce(NEEDS_LISTED_ONLY)

    # The built-in prompts show what a head can't copy. A rescued one has no need of them.
    job = replace(job, text=replace(job.text, limits_built_in=query.is_rescued))
    reference = score_reference(job, original, vocabulary, keepset, stop_ids, served.window_length(server))
    candidate = from_server(server, reference, vocabulary, keepset, stop_ids, query)
    findings, scored = (
        Findings(warnings=original.warnings if isinstance(original, Checkpoint) else []),
        head.since(head),
    )
    if query.is_rescued:  # Scores are the dense product's, so only the draws test the screen.
        text, room = reference.text, served.window_length(server) - _DRAWN_TOKENS
        prompts = [prompt[:room] for prompt in text.prompts or [window.ids for window in text.windows[:4]]]
        scored, of_draws = check_draws(server, prompts, _DRAWN_TOKENS)
        findings += of_draws + _check_steps(scored)
    case = Case(
        setup=describe(job, server.url, candidate, original, checkpoint, options.keepset),
        reference=reference,
        candidate=candidate,
        keepset=keepset,
        vocabulary=vocabulary,
        findings=findings,
        limits=job.limits,
        device=job.placement.device,
    )
    return replace(reach_verdict(case), served_head=scored)


def _not_rescued(head: ServedHead) -> Findings:
    way_out = "Start it with LOGITSURGERY_RESCUE=1, and see what its log says about logitsurgery."
    if head.kind == "unknown":
        way_out = "SGLang needs --enable-metrics. To score it without that proof, pass --decode-steps, not --rescue."
    return Findings.of_problem("not rescued", f"Nothing shows that this server is rescued. {head} {way_out}")


def _check_steps(head: ServedHead) -> Findings:
    if head.kind != "rescue":
        return Findings()
    if fault := head.fault():
        return Findings.of_problem("audit" if head.audit_mismatches else "not screened", fault)
    if head.dense_steps > head.screened_steps:
        message = "Most steps took the dense product. Other traffic or a low batch limit does that. Its log says which."
        return Findings.of_problem("not screened", message)
    return Findings()


def _with_served_model(job: VerifyJob, server: Server, options: ServerOptions) -> tuple[VerifyJob, ServerOptions]:
    """With no reference and no checkpoint named, the name of the model that the server has loaded supplies them."""
    if job.reference or (options.keepset and Path(options.keepset, "config.json").exists()):
        return job, options
    try:
        model = job.open(server.root)
    except SurgeryError as error:
        raise SurgeryError(
            f"The model that {server.url} serves is not at hand. Name the original with --reference. {error}"
        ) from error
    if model.marker and not options.keepset:
        return job, replace(options, keepset=server.root)
    return replace(job, reference=original_name(model) if model.marker else server.root), options


def _model_with_tokenizer(
    job: VerifyJob,
    server: Server,
    named: str | None,
    original: Checkpoint | Reference,
    checkpoint: Checkpoint | None,
) -> Checkpoint:
    if named is not None:
        return job.open(named)
    if isinstance(original, Checkpoint):
        return original
    if checkpoint:
        return checkpoint
    if Path(original.model).is_dir():
        return job.open(original.model)
    return served.served_checkpoint(server, job.trust_remote_code)


def _served_keepset(path: str | None, checkpoint: Checkpoint | None, vocabulary: Vocabulary) -> Keepset | None:
    marker = checkpoint.marker if checkpoint else None
    if path is None or (marker and not marker.keep_ids):  # A rescued checkpoint needs no keepset.
        return None
    return read_with_sources(path, vocabulary.size, vocabulary)


def _is_rescued(checkpoint: Checkpoint | None, asked: bool) -> bool:
    if checkpoint is None or checkpoint.marker is None:
        return asked
    if asked and checkpoint.marker.drops_tokens:
        raise SurgeryError(f"--decode-steps is for a rescued head, and {checkpoint.name} has a pruned one.")
    return asked or checkpoint.marker.rescue is not None
