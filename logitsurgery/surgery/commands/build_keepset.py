"""`build-keepset`: count, rank, choose K, and write the keepset with an account of what it costs."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.surgery.checkpoint.source import Source, open_source
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary
from logitsurgery.surgery.corpus.corpus import Corpus, Specs, as_list
from logitsurgery.surgery.inference.runner import Placement
from logitsurgery.surgery.io.storage import PathLike, check_output, check_output_file, write_json
from logitsurgery.surgery.keepset import origin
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
from logitsurgery.surgery.keepset.coverage import (
    CoverageAt,
    Curves,
    DroppedToken,
    most_frequent_dropped,
    tokens_to_tell,
)
from logitsurgery.surgery.keepset.generate import Answerer, generate_answers
from logitsurgery.surgery.keepset.keepset import Keepset
from logitsurgery.surgery.keepset.pins import named_tokens, required_tokens, script_tokens
from logitsurgery.surgery.keepset.ranking import Evidence, Smoothing, rank, scores, tokenizer_prior

_FEWEST_DOCUMENTS = 20  # a smaller source can't spare any


@dataclass(frozen=True)
class SourceSummary:
    name: str
    fields: list[str]
    documents: int
    tokens: int
    held_out_tokens: int
    weight: float


@dataclass(frozen=True)
class KeepsetResult:
    full_vocab: int
    sources: list[SourceSummary]
    warnings: list[str]
    counts_file: str | None = None
    output: str | None = None  # None if the run only counted
    kept: int | None = None
    pinned: dict[str, int] = field(default_factory=dict)
    filled: int = 0  # kept tokens that are neither pinned nor in the corpus
    coverage: float | None = None
    answer_miss_chance: float | None = None
    coverage_by_size: list[CoverageAt] = field(default_factory=list)
    dropped: list[DroppedToken] = field(default_factory=list)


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
    holdout: float = 0.1,
    keep: Sequence[str | int | Path] = (),
    keep_scripts: Sequence[str] = (),
    counts: Specs = (),
    save_counts: PathLike | None = None,
    shard: str | None = None,
    generate: bool = False,
    server: str | None = None,
    served_model: str | None = None,
    answers: PathLike = "answers",
    max_new_tokens: int = 256,
    plot: PathLike | None = None,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> KeepsetResult:
    """Choose the tokens that a pruned head keeps. With `save_counts` and no size or coverage, only count."""
    only_count = size is None and coverage is None
    refuse_any(
        (not corpus and not counts, "Name the text to count with --corpus, or saved counts with --counts."),
        (size is not None and coverage is not None, "--size and --coverage exclude each other."),
        (only_count and (save_counts is None or plot), "Choose K with --size 16384 or --coverage 0.995."),
        (coverage is not None and not 0 < coverage <= 1, f"--coverage {coverage} must be a fraction, such as 0.995."),
        (not 0 <= holdout <= 0.5, f"--holdout {holdout} must lie between 0 and 0.5."),
        (max_tokens is not None and max_tokens < 1, f"--max-tokens {max_tokens} must be 1 or more."),
        (max_new_tokens < 1, f"--max-new-tokens {max_new_tokens} must be 1 or more."),
        (shard and (not corpus or save_counts is None), "--shard needs --corpus and --save-counts."),
        (shard and max_tokens, "--shard excludes --max-tokens: the shards would not add up to one run."),
        (server and not generate, "--server needs --generate."),
        (generate and not corpus, "--generate needs prompts from --corpus."),
        (
            plot and Path(plot).suffix.lower() not in (".png", ".svg", ".pdf"),
            f"--plot {plot} must be .png, .svg or .pdf.",
        ),
    )
    source = open_source(model, trust_remote_code)
    vocabulary = load_vocabulary(source)
    text = Corpus(corpus, vocabulary, fields, all_roles, skip_bad_records, encoding, _parse_shard(shard))
    inputs = [*text.paths, *map(str, keep)]
    check_output_file(None if only_count else output, [*inputs, *as_list(counts), save_counts, plot], source.folder)
    check_output_file(save_counts, inputs, source.folder)
    check_output_file(plot, inputs, source.folder)
    pins = _pins(source, vocabulary, keep, keep_scripts)
    least, most = len(set().union(*pins.values())), len(vocabulary.pieces)
    if size is not None and not least <= size <= most:
        raise SurgeryError(f"--size {size} must lie between the {least} pinned tokens and the tokenizer's {most}.")

    all_counts = [read_counts(Path(path), vocabulary) for path in as_list(counts)]
    names = [*(one.name for saved in all_counts for one in saved.sources), *text.accounts]
    weight_of = _weights(list(dict.fromkeys(names)), weights or {})
    if generate:
        check_output(answers, inputs, source.folder)
        answerer = Answerer(source, text, max_new_tokens, Placement.choose(device, dtype), server, served_model)
        all_counts.append(count(generate_answers(answerer, Path(answers), max_tokens), holdout, None, text.shard))
    elif corpus:
        all_counts.append(count(text, holdout, max_tokens, text.shard))
    merged = merge(all_counts)
    if save_counts is not None:
        write_counts(merged, Path(save_counts))

    merged = replace(merged, sources=list(map(_spare_or_fold, merged.sources)))
    summaries = [_summary(one, weight_of[one.name]) for one in merged.sources]
    result = KeepsetResult(vocabulary.size, summaries, text.warnings(), save_counts and str(save_counts))  # type: ignore[arg-type]
    if only_count:
        return result
    return _choose(result, source, vocabulary, merged, pins, size, coverage, Path(output), plot)


def _choose(
    result: KeepsetResult,
    source: Source,
    vocabulary: Vocabulary,
    counts: Counts,
    pins: dict[str, set[int]],
    size: int | None,
    coverage: float | None,
    output: Path,
    plot: PathLike | None,
) -> KeepsetResult:
    weight_of = {one.name: one.weight for one in result.sources}
    evidence = [Evidence(one.tokens[USED], one.spread[USED], weight_of[one.name]) for one in counts.sources]
    if not any(one.weight and one.tokens.any() for one in evidence):
        raise SurgeryError("No source with a weight above 0 gave any tokens.")
    pinned = set().union(*pins.values())
    ranking = rank(scores(evidence, tokenizer_prior(vocabulary), Smoothing()), list(vocabulary.pieces), pinned)
    held_out = {one.name: one.tokens[HELD_OUT] for one in counts.sources if one.tokens[HELD_OUT].any()}
    curves = Curves.measure(ranking, held_out, weight_of)
    if curves is None and (coverage is not None or plot):
        raise SurgeryError(
            f"The corpus is too small to tell coverage, since no document was held out. Give each source at least "
            f"{_FEWEST_DOCUMENTS} documents and a --holdout above 0, or use --size without --plot."
        )
    if size is None:
        assert curves is not None and coverage is not None
        size = curves.smallest_size(coverage, len(pinned))
    kept = np.sort(ranking[:size])

    described = {
        "model": source.name,
        "smoothing": asdict(Smoothing()),
        "sources": [_described(one, weight_of[one.name], counts.holdout) for one in counts.sources],
        "ranking": origin.pack(ranking, "<u4"),
    }
    by_reason = {reason: sorted(tokens) for reason, tokens in pins.items() if tokens}
    keepset = Keepset(tuple(kept.tolist()), vocabulary.size, vocabulary.fingerprint, by_reason, described)
    write_json(output, keepset.to_json(), indent=None)
    if plot and curves:
        from logitsurgery.surgery.keepset.plot import plot_coverage

        plot_coverage(curves, size, len(pinned), Path(plot))

    totals = np.sum([one.tokens for one in counts.sources], axis=0)
    return replace(
        result,
        output=str(output),
        kept=size,
        pinned={reason: len(tokens) for reason, tokens in by_reason.items()},
        filled=int(np.count_nonzero(totals[USED][ranking[len(pinned) : size]] == 0)),
        coverage=curves.at(size).coverage if curves else None,
        answer_miss_chance=curves.at(size).answer_miss_chance if curves else None,
        coverage_by_size=curves.table(size, len(pinned)) if curves else [],
        dropped=most_frequent_dropped(totals.sum(0), kept, vocabulary),
        warnings=result.warnings + _cautions(counts, curves, coverage),
    )


def _cautions(counts: Counts, curves: Curves | None, coverage: float | None) -> list[str]:
    cautions = []
    for one in counts.sources:
        if one.missing_shards:
            cautions.append(f"The counts of {one.name} lack the shards {one.missing_shards}.")
        if counts.holdout and not one.tokens[HELD_OUT].any():
            cautions.append(f"{one.name} is too small to hold documents out, so its coverage is unknown.")
    if curves and coverage is not None and curves.tokens < tokens_to_tell(coverage):
        needed = f"about {tokens_to_tell(coverage):,.0f}" if coverage < 1 else "endlessly many"
        cautions.append(
            f"The corpus is too small to tell a coverage of {coverage}: that takes {needed} held-out tokens, and "
            f"there are {curves.tokens:,}. K is a guess; add text."
        )
    return cautions


def _parse_shard(shard: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", "0/1" if shard is None else shard)
    if not match or int(match[1]) >= int(match[2]):
        raise SurgeryError(f"--shard {shard} must be i/n with i from 0 to n - 1, such as 0/4.")
    return int(match[1]), int(match[2])


def _pins(
    source: Source, vocabulary: Vocabulary, keep: Sequence[str | int | Path], scripts: Sequence[str]
) -> dict[str, set[int]]:
    by_script = {f"script:{script}": script_tokens(script, vocabulary) for script in map(str, as_list(scripts))}
    named = named_tokens([keep] if isinstance(keep, str) else keep, vocabulary)
    return {**required_tokens(source, vocabulary), "user": named, **by_script}


def _weights(names: list[str], given: Mapping[str, float]) -> dict[str, float]:
    """A weight names its source as --corpus did, or by its file name."""
    weights = dict.fromkeys(names, 1.0)
    for key, weight in given.items():
        matching = [name for name in names if name == str(key)] or [name for name in names if Path(name).name == key]
        if not matching or not 0 <= weight < math.inf:
            raise SurgeryError(f"--weight {key}={weight} needs a number of 0 or more, and one of: {', '.join(names)}.")
        weights.update(dict.fromkeys(matching, float(weight)))
    return weights


def _spare_or_fold(counts: SourceCounts) -> SourceCounts:
    """A source of few documents, or of a few repeated ones, can't spare any. Then all of it is used."""
    if counts.documents.sum() >= _FEWEST_DOCUMENTS and 2 * counts.tokens[USED].sum() >= counts.tokens[HELD_OUT].sum():
        return counts

    def folded(array: np.ndarray) -> np.ndarray:
        return np.stack([array.sum(0), np.zeros_like(array[0])])

    return replace(
        counts, tokens=folded(counts.tokens), spread=folded(counts.spread), documents=folded(counts.documents)
    )


def _summary(counts: SourceCounts, weight: float) -> SourceSummary:
    documents, tokens, held_out = counts.documents.sum(), counts.tokens.sum(), counts.tokens[HELD_OUT].sum()
    return SourceSummary(counts.name, counts.fields, int(documents), int(tokens), int(held_out), weight)


def _described(counts: SourceCounts, weight: float, holdout: float) -> dict[str, object]:
    return {
        "name": counts.name,
        **counts.reading,
        "weight": weight,
        "tokens": int(counts.tokens[USED].sum()),
        "holdout": holdout if counts.tokens[HELD_OUT].any() else 0,
        "document_hashes": origin.pack(counts.sketch, "<i8"),
    }
