"""Chooses the text to score, and the prompts to decode from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from pathlib import Path

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.corpus import Corpus, Specs, share_windows
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.keepset.origin import reopen, sources_of

BUILT_IN = "built-in "  # starts the source name of each built-in prompt
MAX_TOKENS = 32768
_PROMPT_TOKENS = 16, 192  # of plain text; and the most of any prompt


@dataclass(frozen=True)
class TextOptions:
    corpus: Specs = ()
    max_tokens: int | None = None
    fields: Sequence[str] = ()
    all_roles: bool = False
    skip_bad_records: bool = False
    encoding: str | None = None
    prompts: int = 4
    new_tokens: int = 32

    def __post_init__(self) -> None:
        if self.prompts < 0 or self.new_tokens < 1 or (self.max_tokens is not None and self.max_tokens < 1):
            raise SurgeryError("--max-tokens and --new-tokens must be 1 or more, and --prompts 0 or more.")


@dataclass(frozen=True)
class Text:
    windows: list[Document]
    prompts: list[list[int]]
    new_tokens: int
    locations: list[str] = field(default_factory=list)  # of the corpus's sources
    warnings: list[str] = field(default_factory=list)

    def first(self, limit: int) -> "Text":
        """At most `limit` positions."""
        windows = []
        for window in self.windows:
            if limit > 0:
                windows.append(window.first_positions(limit))
            limit -= len(window.positions)
        return replace(self, windows=windows)


def choose_text(
    options: TextOptions, model: Checkpoint, vocabulary: Vocabulary, context: int, keepset: Keepset | None
) -> Text:
    """The corpus; or else the keepset's held-out documents, and the built-in prompts."""
    limit, context = options.max_tokens or MAX_TOKENS, min(context, model.context_length)
    if options.corpus:
        reading = ReadOptions(
            fields=options.fields,
            all_roles=options.all_roles,
            skip_bad_records=options.skip_bad_records,
            encoding=options.encoding,
        )
        corpus = Corpus(options.corpus, vocabulary, options=reading)
        windows = corpus.windows(limit, context)
        warnings = corpus.warnings()
        if corpus.truncated and options.max_tokens is None:
            warnings.append(f"Only the first {limit:,} positions were scored. Raise --max-tokens to score more.")
        locations = [source.location for source in corpus.sources]
    else:
        windows, warnings = _held_out(keepset, vocabulary, limit, context)
        if not windows:
            warnings.append(
                "There is no held-out text, so the verdict rests on a few built-in prompts. Pass --corpus with text "
                "like your workload's."
            )
        windows, locations = windows + _built_in(vocabulary, limit, context), []
    new_tokens = min(options.new_tokens, context // 2)
    return Text(windows, _prompts(windows, options.prompts, context - new_tokens), new_tokens, locations, warnings)


def _held_out(
    keepset: Keepset | None, vocabulary: Vocabulary, limit: int, context: int
) -> tuple[list[Document], list[str]]:
    found, warnings = [], []
    for source in sources_of(keepset) if keepset else ():
        if not source["holdout"] or not source["weight"]:
            continue
        try:
            corpus = reopen(source, vocabulary, held_out_only=True)
            found.append(corpus.windows(limit, context))
        except SurgeryError as error:
            warnings.append(f"The held-out documents of {source['name']} can't be read again. {error}")
    return share_windows([iter(windows) for windows in found], limit)[0], warnings


def _built_in(vocabulary: Vocabulary, limit: int, context: int) -> list[Document]:
    paths = sorted(Path(__file__).with_name("built_in").glob("*.jsonl"))
    corpus = Corpus(paths, vocabulary, names=[BUILT_IN + path.stem for path in paths])
    return corpus.windows(limit, context)


def _prompts(windows: list[Document], count: int, room: int) -> list[list[int]]:
    """Each source's first documents, in turn, cut where the model's own text would begin."""
    by_source: dict[str, dict[int, Document]] = {}
    for window in windows:
        by_source.setdefault(window.source, {}).setdefault(window.key, window)
    in_turn = filter(None, chain.from_iterable(zip_longest(*(one.values() for one in by_source.values()))))
    least, most = _PROMPT_TOKENS
    cut = (one.ids[: one.positions[0] + 1 if one.positions[0] else least][-min(most, room) :] for one in in_turn)
    return list(map(list, dict.fromkeys(map(tuple, cut))))[:count]
