"""`build-keepset`: count, rank, choose K, and write the keepset with an account of what it costs."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import is_gguf, open_model
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary
from logitsurgery.surgery.corpus.corpus import Corpus, Specs, as_list
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.inference.runner import Placement
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.outputs import check_output, check_output_file
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.io.storage import PathLike, write_json
from logitsurgery.surgery.keepset.acceptance import DEFAULT_ACCEPTANCE, Acceptance, estimate_acceptance
from logitsurgery.surgery.keepset.answerers import Answerer, LocalAnswerer, ServerAnswerer
from logitsurgery.surgery.keepset.counts import (
    DEFAULT_HOLDOUT,
    HELD_OUT,
    USED,
    Counts,
    SourceCounts,
    count,
    merge,
    read_counts,
    write_counts,
)
from logitsurgery.surgery.keepset.coverage import CoverageAt, DroppedToken, most_frequent_dropped
from logitsurgery.surgery.keepset.generate import generate_answers
from logitsurgery.surgery.keepset.origin import folder_of, portable
from logitsurgery.surgery.keepset.pieces import Pieces
from logitsurgery.surgery.keepset.pins import common_tokens, named_tokens, required_tokens, script_tokens
from logitsurgery.surgery.keepset.selection import FEWEST_DOCUMENTS, Ranked, rank_vocabulary, use_small_sources_whole
from logitsurgery.surgery.trim.keep import required_for_trimming


@dataclass(frozen=True)
class SourceSummary:
    name: str
    fields: list[str]
    documents: int
    tokens: int
    held_out_tokens: int
    weight: float
    first_text: str | None = None  # The start of the first text that counted. Saved counts have none.


@dataclass(frozen=True)
class KeepsetResult(Readable):
    full_vocab: int
    sources: list[SourceSummary]
    warnings: list[str]
    counts_file: str | None = None
    output: str | None = None  # This is None if the run only counted.
    kept: int | None = None
    pinned: dict[str, int] = field(default_factory=dict)
    filled: int = 0  # So many kept tokens are neither pinned nor in the corpus.
    coverage: float | None = None
    answer_miss_chance: float | None = None
    coverage_by_size: list[CoverageAt] = field(default_factory=list)
    dropped: list[DroppedToken] = field(default_factory=list)
    acceptance: list[Acceptance] = field(default_factory=list)  # Estimates for a drafter, with `draft_tokens`.

    def __fspath__(self) -> str:
        """The result can stand for its keepset, or for its counts if the run only counted."""
        return str(self.output or self.counts_file)


def build_keepset(
    model: PathLike,
    *,
    corpus: Specs = (),
    size: int | None = None,
    coverage: float | None = None,
    output: PathLike = "keepset.json",
    fields: Sequence[str] = (),
    all_roles: bool = False,
    skip_bad_records: bool = False,
    encoding: str | None = None,
    max_tokens: int | None = None,
    weights: Mapping[str, float] | None = None,
    holdout: float = DEFAULT_HOLDOUT,
    keep: Sequence[str | int | Path] = (),
    keep_scripts: Sequence[str] = (),
    trim: bool = False,
    counts: Specs = (),
    save_counts: PathLike | None = None,
    shard: str | None = None,
    generate: bool = False,
    server: str | None = None,
    served_model: str | None = None,
    answers: PathLike = "answers",
    max_new_tokens: int = 256,
    plot: PathLike | None = None,
    draft_tokens: int | None = None,
    acceptance: float | None = None,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> KeepsetResult:
    """Choose the tokens that a pruned head or a trimmed model keeps. With `save_counts` and no K, only count."""
    request = _Request(
        corpus=as_list(corpus), counts=as_list(counts), size=size, coverage=coverage, holdout=holdout,
        max_tokens=max_tokens, weights=weights or {}, keep=[keep] if isinstance(keep, str) else keep,
        keep_scripts=[keep_scripts] if isinstance(keep_scripts, str) else keep_scripts,
        output=output, save_counts=save_counts, plot=plot, draft_tokens=draft_tokens, acceptance=acceptance,
        trim=trim or is_gguf(model),
    )  # fmt: skip
    generation = _Generation(answers, max_new_tokens, server, served_model, device, dtype)
    _check(request, generation, generate, shard)
    reading = ReadOptions(
        fields=fields, all_roles=all_roles, skip_bad_records=skip_bad_records, encoding=encoding,
        shard=_parse_shard(shard), by_line=generate,
    )  # fmt: skip
    plan = _plan(open_model(model, trust_remote_code), request, reading, generation if generate else None)
    return _carry_out(plan)


@dataclass(frozen=True, kw_only=True)
class _Request:
    """What to count, how many tokens to keep, and where to write. The names are those of `build_keepset`."""

    corpus: list[PathLike]
    counts: list[PathLike]
    size: int | None
    coverage: float | None
    holdout: float
    max_tokens: int | None
    weights: Mapping[str, float]
    keep: Sequence[str | int | Path]
    keep_scripts: Sequence[str]
    output: PathLike
    save_counts: PathLike | None
    plot: PathLike | None
    draft_tokens: int | None
    acceptance: float | None
    trim: bool

    @property
    def only_scripts(self) -> bool:
        return bool(self.keep_scripts) and not self.corpus and not self.counts

    @property
    def only_count(self) -> bool:
        return self.size is None and self.coverage is None and not self.only_scripts


@dataclass(frozen=True)
class _Generation:
    """The options of `--generate`."""

    answers: PathLike
    max_new_tokens: int
    server: str | None
    served_model: str | None
    device: str | None
    dtype: str | None


@dataclass(frozen=True)
class _Plan:
    """Everything that can be known before the corpus is read."""

    request: _Request
    generation: _Generation | None
    checkpoint: Checkpoint
    corpus: Corpus
    saved_counts: list[Counts]
    weights: dict[str, float]  # The key is a source's name.
    pins: dict[str, set[int]]  # The key is the reason for pinning.
    pieces: Pieces | None  # This is set if the keepset is for trimming.


def _check(request: _Request, generation: _Generation, generate: bool, shard: str | None) -> None:
    corpus, coverage, max_tokens, plot = request.corpus, request.coverage, request.max_tokens, request.plot
    saves_counts = request.save_counts is not None
    refuse_any(
        (
            not corpus and not request.counts and (not request.keep_scripts or saves_counts or coverage or plot),
            "Name the text to count with --corpus, or saved counts with --counts. Only --keep-script needs neither.",
        ),
        (request.size is not None and coverage is not None, "--size and --coverage exclude each other."),
        (request.only_count and (not saves_counts or plot), "Choose K with --size 16384 or --coverage 0.995."),
        (coverage is not None and not 0 < coverage <= 1, f"--coverage {coverage} must be a fraction, such as 0.995."),
        (not 0 <= request.holdout <= 0.5, f"--holdout {request.holdout} must lie between 0 and 0.5."),
        (max_tokens is not None and max_tokens < 1, f"--max-tokens {max_tokens} must be 1 or more."),
        (generation.max_new_tokens < 1, f"--max-new-tokens {generation.max_new_tokens} must be 1 or more."),
        (shard and not (corpus and saves_counts), "--shard needs --corpus and --save-counts."),
        (shard and max_tokens, "--shard excludes --max-tokens: the shards would not add up to one run."),
        (generation.server and not generate, "--server needs --generate."),
        (generate and not corpus, "--generate needs prompts from --corpus."),
    )
    drafts, acceptance = request.draft_tokens, request.acceptance
    refuse_any(
        (
            drafts is not None and (not 1 <= drafts <= 64 or request.only_count),
            "--draft-tokens takes 1 to 64, with a K.",
        ),
        (
            acceptance is not None and not (drafts and 0 < acceptance <= 1),
            "--acceptance takes a fraction, with --draft-tokens.",
        ),
    )
    if plot and Path(plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SurgeryError(f"--plot {plot} must be .png, .svg or .pdf.")


def _plan(checkpoint: Checkpoint, request: _Request, reading: ReadOptions, generation: _Generation | None) -> _Plan:
    vocabulary = load_vocabulary(checkpoint)
    corpus = Corpus(request.corpus, vocabulary, options=reading)
    inputs = [checkpoint.folder, *corpus.paths, *map(str, request.keep), *request.counts]
    outputs = [request.save_counts, request.plot, None if request.only_count else request.output]
    for index, output in enumerate(outputs):
        check_output_file(output, [*inputs, *outputs[:index]], checkpoint.folder)
    if generation:
        check_output(generation.answers, inputs, checkpoint.folder)

    pieces = Pieces(vocabulary) if request.trim else None
    pins = _pins(checkpoint, vocabulary, request, pieces)
    least, most = len(set().union(*pins.values())), len(vocabulary.pieces)
    if request.size is not None and not least <= request.size <= most:
        raise SurgeryError(
            f"--size {request.size} must lie between the {least} pinned tokens and the tokenizer's {most}."
        )
    saved_counts = [read_counts(Path(path), vocabulary) for path in request.counts]
    names = [source.name for counts in saved_counts for source in counts.sources]
    names += [source.name for source in corpus.sources]
    weights = _weights(list(dict.fromkeys(names)), request.weights)
    return _Plan(request, generation, checkpoint, corpus, saved_counts, weights, pins, pieces)


def _carry_out(plan: _Plan) -> KeepsetResult:
    request, vocabulary = plan.request, plan.corpus.vocabulary
    corpus, warnings = _corpus_to_count(plan)
    new_counts = (
        [count(corpus, request.holdout, request.max_tokens, plan.corpus.options.shard)] if corpus.sources else []
    )
    counts = merge([*plan.saved_counts, *new_counts] or [Counts(vocabulary.fingerprint, request.holdout, [])])
    counts_file = None
    if request.save_counts is not None:
        counts_file = str(request.save_counts)
        write_counts(counts, Path(counts_file))
    counts = use_small_sources_whole(counts)
    summaries = [_summary(source, plan.weights[source.name], corpus) for source in counts.sources]
    result = KeepsetResult(vocabulary.size, summaries, warnings + corpus.warnings(), counts_file)
    if request.only_count:
        return result
    return _write_keepset(plan, rank_vocabulary(vocabulary, counts, plan.weights, plan.pins, plan.pieces), result)


def _corpus_to_count(plan: _Plan) -> tuple[Corpus, list[str]]:
    """The corpus itself; or with --generate the answers to its prompts, and the warnings of getting them."""
    generation, prompts = plan.generation, plan.corpus
    if generation is None:
        return plan.corpus, plan.checkpoint.warnings if is_gguf(plan.checkpoint.name) else []
    answerer: Answerer
    if generation.server:
        server = Server(generation.server, generation.served_model)
        answerer = ServerAnswerer(plan.checkpoint, prompts.vocabulary, generation.max_new_tokens, server)
    else:
        placement = Placement.choose(generation.device, generation.dtype)
        answerer = LocalAnswerer(plan.checkpoint, prompts.vocabulary, generation.max_new_tokens, placement)
    answers = generate_answers(answerer, prompts, Path(generation.answers), plan.request.max_tokens)
    return answers, answerer.warnings + prompts.warnings()


def _write_keepset(plan: _Plan, ranked: Ranked, result: KeepsetResult) -> KeepsetResult:
    request, curves = plan.request, ranked.curves
    size = _choose_size(request, ranked)
    keepset = ranked.keepset(size, plan.checkpoint.name)
    keepset = replace(keepset, origin=portable(keepset.origin, folder_of(request.output)))
    write_json(Path(request.output), keepset.to_json(), indent=None)
    if request.plot and curves:
        from logitsurgery.surgery.keepset.plot import plot_coverage

        plot_coverage(curves, size, ranked.pinned, Path(request.plot))

    estimates = []
    if request.draft_tokens and curves:
        estimates = estimate_acceptance(curves.at(size), request.draft_tokens, request.acceptance or DEFAULT_ACCEPTANCE)
    # A drafter has no gates, and those of a trimmed model do not follow from coverage.
    gate_warnings = [] if request.draft_tokens or request.trim else ranked.gate_warnings(size)
    totals = sum((source.tokens for source in ranked.counts.sources), np.zeros((2, ranked.vocabulary.size), np.int64))
    return replace(
        result,
        output=str(Path(request.output)),
        kept=size,
        pinned={reason: len(tokens) for reason, tokens in keepset.pinned.items()},
        filled=int(np.count_nonzero(totals[USED][ranked.ranking[ranked.pinned : size]] == 0)),
        coverage=curves.at(size).coverage if curves else None,
        answer_miss_chance=curves.at(size).answer_miss_chance if curves else None,
        coverage_by_size=curves.table(size, ranked.pinned) if curves else [],
        dropped=most_frequent_dropped(totals.sum(0), ranked.ranking[:size], ranked.vocabulary),
        acceptance=estimates,
        warnings=result.warnings + ranked.warnings(request.coverage) + gate_warnings,
    )


def _choose_size(request: _Request, ranked: Ranked) -> int:
    if ranked.curves is None and (request.coverage is not None or request.plot or request.draft_tokens):
        raise SurgeryError(
            f"The corpus is too small to tell coverage, since no document was held out. Give each source at least "
            f"{FEWEST_DOCUMENTS} documents and a --holdout above 0, or use --size without --plot and --draft-tokens."
        )
    if request.size is not None:
        return request.size
    if ranked.curves is None or request.coverage is None:  # Only scripts were asked for.
        return ranked.pinned
    return ranked.curves.smallest_size(request.coverage, ranked.pinned)


def _parse_shard(shard: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", "0/1" if shard is None else shard)
    if not match or int(match[1]) >= int(match[2]):
        raise SurgeryError(f"--shard {shard} must be i/n with i from 0 to n - 1, such as 0/4.")
    return int(match[1]), int(match[2])


def _pins(
    checkpoint: Checkpoint, vocabulary: Vocabulary, request: _Request, pieces: Pieces | None
) -> dict[str, set[int]]:
    by_script = {f"script:{script}": script_tokens(script, vocabulary) for script in request.keep_scripts}
    if request.only_scripts:
        by_script["script:Common"] = common_tokens(vocabulary)
    asked = {"user": named_tokens(request.keep, vocabulary), **by_script}
    if pieces is None:
        return {**required_tokens(checkpoint, vocabulary), **asked}
    required = required_for_trimming(checkpoint, vocabulary, pieces)
    pins = {**{reason: tokens & vocabulary.pieces.keys() for reason, tokens in required.items()}, **asked}
    pinned = set().union(*pins.values())
    return {**pins, "piece": set(pieces.closed(pinned)) - pinned}


def _weights(names: list[str], given: Mapping[str, float]) -> dict[str, float]:
    """A weight names its source as --corpus did, or by its file name."""
    weights = dict.fromkeys(names, 1.0)
    for key, weight in given.items():
        matching = [name for name in names if name == str(key)] or [name for name in names if Path(name).name == key]
        if not matching or not 0 <= weight < math.inf:
            raise SurgeryError(f"--weight {key}={weight} needs a number of 0 or more, and one of: {', '.join(names)}.")
        weights.update(dict.fromkeys(matching, float(weight)))
    return weights


def _summary(counts: SourceCounts, weight: float, corpus: Corpus) -> SourceSummary:
    first_text = corpus.summaries[counts.name].first_text if counts.name in corpus.summaries else None
    documents, tokens, held_out = counts.documents.sum(), counts.tokens.sum(), counts.tokens[HELD_OUT].sum()
    return SourceSummary(counts.name, counts.fields, int(documents), int(tokens), int(held_out), weight, first_text)
