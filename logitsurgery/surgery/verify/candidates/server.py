"""Examines a running server by its logprobs and, if its head is rescued, by its sampled tokens too."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from logitsurgery.errors import NEEDS_LISTED_ONLY, SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.runtime_patch.kernels.sampling import GREEDY, Sampling
from logitsurgery.surgery.checkpoint.folder import Checkpoint, model_name, open_checkpoint
from logitsurgery.surgery.checkpoint.origin import original_name
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary, stop_tokens
from logitsurgery.surgery.inference.served_head import ServedHead
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.progress import announce, progress
from logitsurgery.surgery.keepset.origin import read_with_sources
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.verify.candidates.facts import unscored, with_facts
from logitsurgery.surgery.verify.candidates.files import check_stop_tokens
from logitsurgery.surgery.verify.evidence import Evidence, Findings
from logitsurgery.surgery.verify.reference import (
    Original,
    Reference,
    check_same_tokenizer,
    open_original_of,
    score_reference,
)
from logitsurgery.surgery.verify.scores import TopLogprobs, ask_server
from logitsurgery.surgery.verify.scoring import Candidate, Reachable, score
from logitsurgery.surgery.verify.servers import (
    TokenProbe,
    check_served_tokenizer,
    probe_tokens,
    served_checkpoint,
    window_length,
)

_DRAWN_TOKENS = 16  # For each prompt and each kind of sampling.
# Every engine uses the screen for the first three kinds. SGLang takes the dense product for a seeded top_p.
_REQUESTS = {
    "greedy": GREEDY,
    "top_k": Sampling(0.7, top_k=20),
    "top_k and min_p": Sampling(top_k=64, min_p=0.05),
    "no cut-off": Sampling(),
    "top_p": Sampling(top_p=0.95),
}
# A tie may change one token in this many. In bf16, equal logits often lie at the edge of top-p.
_TOKENS_FOR_A_TIE, _TOKENS_FOR_A_TIE_AT_TOP_P = 1000, 64


def examine(options: VerifyOptions, server: Server) -> Evidence:
    head = server.head()
    if options.rescue and head.kind != "rescue":
        return replace(unscored(options, server.url, "server", _not_rescued(head)), served_head=head)
    options = _with_served_model(options, server)
    checkpoint, named = None, None if options.keepset is None else model_name(options.keepset)
    if named is not None and (Path(named, "config.json").exists() or named == server.root):
        checkpoint = open_checkpoint(named, options.trust_remote_code)
    original = open_original_of(options, checkpoint)
    model = _model_with_tokenizer(options, server, original, checkpoint)
    vocabulary = load_vocabulary(model)
    check_same_tokenizer(original, vocabulary, model.name)
    check_served_tokenizer(server, vocabulary, model.name)
    stop_ids = sorted(stop_tokens(model, vocabulary))
    keepset = _served_keepset(str(checkpoint.folder) if checkpoint else named, checkpoint, vocabulary)
    is_rescued = _is_rescued(checkpoint, options.decode_steps or options.rescue) or head.kind == "rescue"
    if not options.listed_only and not math.isinf(options.max_kl):
        announce(NEEDS_LISTED_ONLY)

    # The built-in prompts show what a head can't copy. A rescued head does not need them.
    context = window_length(server)
    reference = score_reference(options, original, vocabulary, keepset, stop_ids, context, limits_built_in=is_rescued)
    candidate = _ask(server, reference, vocabulary, keepset, stop_ids, options.top, is_rescued)
    findings, counted = (
        Findings(warnings=original.warnings if isinstance(original, Checkpoint) else []),
        head.since(head),
    )
    if is_rescued:  # Scores are the dense product's, so only the draws test the screen.
        prompts = reference.text.prompts or [window.ids for window in reference.text.windows[:4]]
        counted, of_draws = check_draws(
            server, [prompt[: context - _DRAWN_TOKENS] for prompt in prompts], _DRAWN_TOKENS
        )
        findings += of_draws + _check_steps(counted)
    evidence = with_facts(
        unscored(options, server.url, "server", findings), options, candidate, original, checkpoint, named
    )
    evidence = score(options, replace(evidence, served_head=counted), reference, candidate, keepset, vocabulary)
    return replace(evidence, quality=evidence.quality.with_dense_logits()) if is_rescued else evidence


def _with_served_model(options: VerifyOptions, server: Server) -> VerifyOptions:
    """Fills in the reference or the keepset from the server's loaded model, if the options name no model."""
    if options.reference or (options.keepset and Path(options.keepset, "config.json").exists()):
        return options
    try:
        model = open_checkpoint(server.root, options.trust_remote_code)
    except SurgeryError as error:
        raise SurgeryError(
            f"The model that {server.url} serves is not at hand. Name the original with --reference. {error}"
        ) from error
    if model.marker and not options.keepset:
        return replace(options, keepset=server.root)
    return replace(options, reference=original_name(model) if model.marker else server.root)


def _model_with_tokenizer(
    options: VerifyOptions, server: Server, original: Original, checkpoint: Checkpoint | None
) -> Checkpoint:
    if options.tokenizer is not None:
        return open_checkpoint(options.tokenizer, options.trust_remote_code)
    if isinstance(original, Checkpoint):
        return original
    if checkpoint:
        return checkpoint
    if Path(original.model).is_dir():
        return open_checkpoint(original.model, options.trust_remote_code)
    return served_checkpoint(server, options.trust_remote_code)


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


def _ask(
    server: Server,
    reference: Reference,
    vocabulary: Vocabulary,
    keepset: Keepset | None,
    stop_ids: list[int],
    top: int,
    is_rescued: bool,
) -> Candidate:
    probe = probe_tokens(server, vocabulary, keepset, stop_ids)
    reachable, findings = _read_probe(probe, keepset, vocabulary.size, is_rescued)
    scores = ask_server(server, reference.text.windows, top)
    if isinstance(reachable, tuple) and not findings.problems:
        findings += _check_scores(scores, torch.tensor(reference.text.targets), set(reachable))
    if int(scores.top_ids.max()) >= vocabulary.size:
        raise SurgeryError(f"{server.url} serves a larger vocabulary than the reference's {vocabulary.size}.")
    stop_problems = check_stop_tokens([token for token in stop_ids if token in probe.dropped], vocabulary)
    greedy = partial(server.greedy, stop_ids=stop_ids)
    answers = greedy(reference.text.prompts, reference.text.new_tokens)
    return Candidate(scores, greedy, answers, reachable, Findings(stop_problems) + findings)


def _read_probe(probe: TokenProbe, keepset: Keepset | None, vocab: int, is_rescued: bool) -> tuple[Reachable, Findings]:
    """The tokens that the server can emit, and whether those are the keepset's."""
    if keepset is None:
        if probe.dropped:
            return None, Findings()
        if is_rescued:
            return range(vocab), Findings()
        return None, Findings(warnings=["The server drops no token. If its head is rescued, pass --decode-steps."])
    kept = set(keepset.keep_ids)
    if probe.dropped or probe.scored <= kept:
        return keepset.keep_ids, _other_keepset((probe.scored - kept) | (probe.dropped & kept))
    if is_rescued:  # A rescued head scores every token too.
        return range(vocab), Findings()
    message = (
        "The server scores tokens that the keepset drops. Is it still serving the original model? If its head "
        "is rescued, give --keepset the checkpoint's folder, or pass --decode-steps."
    )
    return range(vocab), Findings.of_problem("served keepset", message)


def _check_scores(scores: TopLogprobs, targets: torch.Tensor, kept: set[int]) -> Findings:
    listed = set(scores.top_ids[scores.top_logprobs.isfinite()].tolist())
    dropped = set(targets[scores.target_logprobs.isneginf()].tolist())
    return _other_keepset((listed - kept) | (dropped & kept))


def _other_keepset(tokens: set[int]) -> Findings:
    if not tokens:
        return Findings()
    message = f"The server does not serve the given keepset: they disagree on tokens such as {sorted(tokens)[:5]}."
    return Findings.of_problem("served keepset", message)


def check_draws(server: Server, prompts: list[list[int]], limit: int) -> tuple[ServedHead, Findings]:
    """Compares a rescued server's tokens with those of its own dense head and sampler, for the same seeds.

    A request for logprobs takes the dense product, so each request is sent twice, with and without logprobs. Also
    returns what the server's metrics counted during the requests that the screen should serve.
    """
    with progress("Drawing with and without the screen", "requests", 2 * len(_REQUESTS)) as advance:

        def ask_each(is_dense: bool) -> list[list[list[int]]]:
            answers = []
            for seed, sampling in enumerate(_REQUESTS.values()):
                answers.append(server.sample(prompts, limit, sampling, seed, with_logprobs=is_dense))
                advance(1)
            return answers

        before = server.head()
        screened = ask_each(is_dense=False)
        counted, dense = server.head().since(before), ask_each(is_dense=True)

    wrong = []
    for seed, (name, sampling) in enumerate(_REQUESTS.items()):
        differing = 0
        for prompt, ours, theirs in zip(prompts, screened[seed], dense[seed], strict=True):
            # The body's last bits depend on the batch and on the prefix cache, so a difference must recur unbatched.
            again = (server.sample([prompt], limit, sampling, seed, with_logprobs=flag) for flag in (False, True))
            differing += ours != theirs and next(again) != next(again)
        tokens_for_a_tie = _TOKENS_FOR_A_TIE_AT_TOP_P if sampling.top_p < 1 else _TOKENS_FOR_A_TIE
        if differing > len(prompts) * limit // tokens_for_a_tie:
            wrong.append(f"{differing} of {len(prompts)} ({name})")
    if wrong:
        message = f"For the same seed, answers differ from its dense head's: {', '.join(wrong)}."
        return counted, Findings.of_problem("tokens", message)
    return counted, Findings()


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
