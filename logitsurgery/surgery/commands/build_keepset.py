"""`build-keepset`: count, rank, choose K, and write the keepset with an account of what it costs."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import is_gguf, open_model
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary
from logitsurgery.surgery.corpus.corpus import Corpus, as_list
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.inference.runner import Placement
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.outputs import check_output, check_output_file
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.io.storage import write_json
from logitsurgery.surgery.keepset.acceptance import DEFAULT_ACCEPTANCE, Acceptance, estimate_acceptance
from logitsurgery.surgery.keepset.answerers import Answerer, LocalAnswerer, ServerAnswerer
from logitsurgery.surgery.keepset.counts import (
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
from logitsurgery.surgery.options.fields import takes
from logitsurgery.surgery.options.making import BuildKeepsetOptions
from logitsurgery.surgery.trim.keep import required_for_trimming
from logitsurgery.surgery.verify.foresight import gate_warnings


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
    output: str | None = None  # None if the run only counted.
    kept: int | None = None
    pinned: dict[str, int] = field(default_factory=dict)
    filled: int = 0  # The number of kept tokens that are neither pinned nor in the corpus.
    coverage: float | None = None
    answer_miss_chance: float | None = None
    coverage_by_size: list[CoverageAt] = field(default_factory=list)
    dropped: list[DroppedToken] = field(default_factory=list)
    acceptance: list[Acceptance] = field(default_factory=list)  # Estimates for a drafter, with `draft_tokens`.

    def __fspath__(self) -> str:
        """The result can stand for its keepset, or for its counts if the run only counted."""
        return str(self.output or self.counts_file)


@takes(BuildKeepsetOptions)
def build_keepset(options: BuildKeepsetOptions) -> KeepsetResult:
    """Choose the tokens that a pruned head or a trimmed model keeps. With `save_counts` and no K, only count."""
    options = replace(
        options, corpus=as_list(options.corpus), counts=as_list(options.counts),
        trim=options.trim or is_gguf(options.model),
        keep=[options.keep] if isinstance(options.keep, str) else options.keep,
        keep_scripts=[options.keep_scripts] if isinstance(options.keep_scripts, str) else options.keep_scripts,
    )  # fmt: skip
    reading = replace(ReadOptions.of(options), shard=_parse_shard(options.shard), by_line=options.generate)
    return _carry_out(_plan(open_model(options.model, options.trust_remote_code), options, reading))


@dataclass(frozen=True)
class _Counting:
    """Everything that can be known before the corpus is read."""

    options: BuildKeepsetOptions
    checkpoint: Checkpoint
    corpus: Corpus
    saved_counts: list[Counts]
    weights: dict[str, float]  # The key is a source's name.
    pins: dict[str, set[int]]  # The key is the reason for pinning.
    pieces: Pieces | None  # Set if the keepset is for trimming.


def _plan(checkpoint: Checkpoint, options: BuildKeepsetOptions, reading: ReadOptions) -> _Counting:
    vocabulary = load_vocabulary(checkpoint)
    corpus = Corpus(options.corpus, vocabulary, options=reading)
    inputs = [checkpoint.folder, *corpus.paths, *map(str, options.keep)]
    # Counts are read whole before they are replaced in one step, so a counts file can be added to in place.
    check_output_file(options.save_counts, inputs, checkpoint.folder)
    inputs += [*as_list(options.counts), *filter(None, [options.save_counts])]
    outputs = [options.plot, None if options.only_count else options.output]
    for index, output in enumerate(outputs):
        check_output_file(output, [*inputs, *outputs[:index]], checkpoint.folder)
    if options.generate:
        check_output(options.answers, inputs, checkpoint.folder)

    pieces = Pieces(vocabulary) if options.trim else None
    pins = _pins(checkpoint, vocabulary, options, pieces)
    least, most = len(set().union(*pins.values())), len(vocabulary.pieces)
    if options.size is not None and not least <= options.size <= most:
        raise SurgeryError(
            f"--size {options.size} must lie between the {least} pinned tokens and the tokenizer's {most}."
        )
    saved_counts = [read_counts(Path(path), vocabulary) for path in as_list(options.counts)]
    names = [source.name for counts in saved_counts for source in counts.sources]
    names += [source.name for source in corpus.sources]
    weights = _weights(list(dict.fromkeys(names)), options.weights or {})
    return _Counting(options, checkpoint, corpus, saved_counts, weights, pins, pieces)


def _carry_out(plan: _Counting) -> KeepsetResult:
    options, vocabulary = plan.options, plan.corpus.vocabulary
    corpus, warnings = _corpus_to_count(plan)
    new_counts = (
        [count(corpus, options.holdout, options.max_tokens, plan.corpus.options.shard)] if corpus.sources else []
    )
    counts = merge([*plan.saved_counts, *new_counts] or [Counts(vocabulary.fingerprint, options.holdout, [])])
    counts_file = None
    if options.save_counts is not None:
        counts_file = str(options.save_counts)
        write_counts(counts, Path(counts_file))
    counts = use_small_sources_whole(counts)
    summaries = [_summary(source, plan.weights[source.name], corpus) for source in counts.sources]
    result = KeepsetResult(vocabulary.size, summaries, warnings + corpus.warnings(), counts_file)
    if options.only_count:
        return result
    return _write_keepset(plan, rank_vocabulary(vocabulary, counts, plan.weights, plan.pins, plan.pieces), result)


def _corpus_to_count(plan: _Counting) -> tuple[Corpus, list[str]]:
    """The corpus itself; or with --generate the answers to its prompts, and the warnings of getting them."""
    options, prompts = plan.options, plan.corpus
    if not options.generate:
        return plan.corpus, plan.checkpoint.warnings if is_gguf(plan.checkpoint.name) else []
    answerer: Answerer
    if options.server:
        server = Server(options.server, options.served_model)
        answerer = ServerAnswerer(plan.checkpoint, prompts.vocabulary, options.max_new_tokens, server)
    else:
        placement = Placement.choose(options.device, options.dtype)
        answerer = LocalAnswerer(plan.checkpoint, prompts.vocabulary, options.max_new_tokens, placement)
    answers = generate_answers(answerer, prompts, Path(options.answers), options.max_tokens)
    return answers, answerer.warnings + prompts.warnings()


def _write_keepset(plan: _Counting, ranked: Ranked, result: KeepsetResult) -> KeepsetResult:
    options, curves = plan.options, ranked.curves
    size = _choose_size(options, ranked)
    keepset = ranked.keepset(size, plan.checkpoint.name)
    keepset = replace(keepset, origin=portable(keepset.origin, folder_of(options.output)))
    write_json(Path(options.output), keepset.to_json(), indent=None)
    if options.plot and curves:
        from logitsurgery.surgery.keepset.plot import plot_coverage

        plot_coverage(curves, size, ranked.pinned, Path(options.plot))

    estimates = []
    if options.draft_tokens and curves:
        estimates = estimate_acceptance(curves.at(size), options.draft_tokens, options.acceptance or DEFAULT_ACCEPTANCE)
    # A drafter has no gates, and those of a trimmed model do not follow from coverage.
    of_gates = [] if options.draft_tokens or options.trim else gate_warnings(ranked, size)
    totals = sum((source.tokens for source in ranked.counts.sources), np.zeros((2, ranked.vocabulary.size), np.int64))
    return replace(
        result,
        output=str(Path(options.output)),
        kept=size,
        pinned={reason: len(tokens) for reason, tokens in keepset.pinned.items()},
        filled=int(np.count_nonzero(totals[USED][ranked.ranking[ranked.pinned : size]] == 0)),
        coverage=curves.at(size).coverage if curves else None,
        answer_miss_chance=curves.at(size).answer_miss_chance if curves else None,
        coverage_by_size=curves.table(size, ranked.pinned) if curves else [],
        dropped=most_frequent_dropped(totals.sum(0), ranked.ranking[:size], ranked.vocabulary),
        acceptance=estimates,
        warnings=result.warnings + ranked.warnings(options.coverage) + of_gates,
    )


def _choose_size(options: BuildKeepsetOptions, ranked: Ranked) -> int:
    if ranked.curves is None and (options.coverage is not None or options.plot or options.draft_tokens):
        raise SurgeryError(
            f"The corpus is too small to tell coverage, since no document was held out. Give each source at least "
            f"{FEWEST_DOCUMENTS} documents and a --holdout above 0, or use --size without --plot and --draft-tokens."
        )
    if options.size is not None:
        return options.size
    if ranked.curves is None or options.coverage is None:  # Only scripts were asked for.
        return ranked.pinned
    return ranked.curves.smallest_size(options.coverage, ranked.pinned)


def _parse_shard(shard: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", "0/1" if shard is None else shard)
    if not match or int(match[1]) >= int(match[2]):
        raise SurgeryError(f"--shard {shard} must be i/n with i from 0 to n - 1, such as 0/4.")
    return int(match[1]), int(match[2])


def _pins(
    checkpoint: Checkpoint, vocabulary: Vocabulary, options: BuildKeepsetOptions, pieces: Pieces | None
) -> dict[str, set[int]]:
    by_script = {f"script:{script}": script_tokens(script, vocabulary) for script in options.keep_scripts}
    if options.only_scripts:
        by_script["script:Common"] = common_tokens(vocabulary)
    asked = {"user": named_tokens(options.keep, vocabulary), **by_script}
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
