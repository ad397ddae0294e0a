"""Chooses the text to score, and the prompts to decode from."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, groupby, zip_longest
from pathlib import Path

import numpy as np

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.corpus import Corpus, share_windows
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.io.paths import without_paths
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.keepset.origin import reopen, seen_sources, sources_of
from logitsurgery.surgery.options.measuring import CompareOptions, RecordOptions, VerifyOptions

BUILT_IN = "built-in "  # The source name of each built-in prompt starts with this.
BUILT_IN_FOLDER = Path(__file__).with_name("built_in")
MAX_TOKENS = 32768
_PLAIN_PROMPT = 16  # A prompt takes this many tokens from the start of a plain text.
_LONGEST_PROMPT = 192
ScoringOptions = VerifyOptions | CompareOptions | RecordOptions


@dataclass(frozen=True)
class Text:
    windows: list[Document]
    prompts: list[list[int]]
    new_tokens: int
    locations: list[str] = field(default_factory=list)  # The corpus was read from these locations.
    warnings: list[str] = field(default_factory=list)
    unscored: tuple[str, ...] = ()  # The keepset's sources that gave no held-out text, though others did.

    @cached_property
    def targets(self) -> list[int]:
        """The text's own next token at each position."""
        return [token for window in self.windows for token in window.targets]

    @cached_property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(window.source for window in self.windows))

    @cached_property
    def source_of(self) -> np.ndarray:
        """Each position's index into `sources`."""
        return self._by_position([self.sources.index(window.source) for window in self.windows])

    @cached_property
    def document_of(self) -> np.ndarray:
        return self._by_position([window.key for window in self.windows])

    @cached_property
    def gated(self) -> np.ndarray:
        """Whether each position enters the gates. The built-in prompts do so only if there is no other text."""
        built_in = np.array([name.startswith(BUILT_IN) for name in self.sources])
        return ~built_in[self.source_of] | built_in.all()

    @cached_property
    def gated_sources(self) -> dict[str, np.ndarray]:
        """The positions of each source that the gates judge. The built-in prompts are too short to be judged apart."""
        own = {name: self.source_of == at for at, name in enumerate(self.sources) if not name.startswith(BUILT_IN)}
        return own or {f"{BUILT_IN}prompts": self.gated}

    def _by_position(self, by_window: list[int]) -> np.ndarray:
        return np.repeat(by_window, [len(window.positions) for window in self.windows])


@stage("Reading the text")
def corpus_text(
    options: ScoringOptions, model: Checkpoint, vocabulary: Vocabulary, context: int, limits_built_in: bool = False
) -> Text:
    """`--corpus`, and then the built-in prompts. With `limits_built_in`, `--max-tokens` covers those too."""
    limit, context = options.max_tokens or MAX_TOKENS, min(context, model.context_length)
    corpus, new_tokens = (
        Corpus(options.corpus, vocabulary, options=ReadOptions.of(options)),
        min(options.new_tokens, context // 2),
    )
    windows = corpus.windows(limit, context)
    warnings, locations = corpus.warnings(), [source.location for source in corpus.sources]
    if corpus.truncated and options.max_tokens is None:
        warnings.append(f"Only the first {limit:,} positions were scored. Raise --max-tokens to score more.")
    prompts = _prompts(windows, options.prompts, context - new_tokens)
    windows = _with_built_in(windows, vocabulary, context, options.max_tokens if limits_built_in else None)
    return Text(windows, prompts, new_tokens, locations, warnings)


@stage("Reading the text")
def held_out_text(
    options: ScoringOptions,
    model: Checkpoint,
    vocabulary: Vocabulary,
    context: int,
    keepset: Keepset | None,
    limits_built_in: bool = False,
) -> Text:
    """The documents that `build-keepset` held out, and then the built-in prompts."""
    context = min(context, model.context_length)
    new_tokens = min(options.new_tokens, context // 2)
    windows, unscored, warnings = _held_out(keepset, vocabulary, options.max_tokens or MAX_TOKENS, context)
    if not windows:
        warnings.append(
            "There is no held-out text, so the verdict rests on a few built-in prompts. Pass --corpus with text "
            "like your workload's."
        )
    windows = _with_built_in(windows, vocabulary, context, options.max_tokens if limits_built_in else None)
    return Text(windows, _prompts(windows, options.prompts, context - new_tokens), new_tokens, [], warnings, unscored)


def choose_text(
    options: ScoringOptions,
    model: Checkpoint,
    vocabulary: Vocabulary,
    context: int,
    keepset: Keepset | None = None,
    limits_built_in: bool = False,
) -> Text:
    if options.corpus:
        return corpus_text(options, model, vocabulary, context, limits_built_in)
    return held_out_text(options, model, vocabulary, context, keepset, limits_built_in)


def _with_built_in(windows: list[Document], vocabulary: Vocabulary, context: int, limit: int | None) -> list[Document]:
    """`limit` covers the corpus's positions and the built-in prompts' together."""
    built_in = built_in_windows(vocabulary, context)
    if limit is None:
        return windows + built_in
    left = limit - sum(len(window.positions) for window in windows)
    by_source = [iter(list(group)) for _, group in groupby(built_in, lambda window: window.source)]
    return windows + (share_windows(by_source, left)[0] if left > 0 else [])


def _held_out(
    keepset: Keepset | None, vocabulary: Vocabulary, limit: int, context: int
) -> tuple[list[Document], tuple[str, ...], list[str]]:
    """The held-out windows, the sources that gave none while others did, and warnings."""
    found, warnings = [], []
    sources = [source for source in (sources_of(keepset) if keepset else ()) if source["weight"]]
    for source in (source for source in sources if source["holdout"]):
        try:
            found.append(reopen(source, vocabulary, held_out_only=True).windows(limit, context))
        except SurgeryError as error:
            warning = f"The held-out documents of {source['name']} can't be read again. {error}"
            warnings.append(without_paths(warning, [source["name"], source["location"]]))
    windows = share_windows([iter(windows) for windows in found], limit)[0]
    scored = {window.source for window in windows}
    return windows, tuple(source["name"] for source in sources if scored and source["name"] not in scored), warnings


def built_in_windows(vocabulary: Vocabulary, context: int) -> list[Document]:
    paths = sorted(BUILT_IN_FOLDER.glob("*.jsonl"))
    corpus = Corpus(paths, vocabulary, names=[BUILT_IN + path.stem for path in paths])
    return corpus.windows(MAX_TOKENS, context)


def _prompts(windows: list[Document], count: int, room: int) -> list[list[int]]:
    """Each source's first documents, in turn, cut where the model's own text would begin."""
    by_source: dict[str, dict[int, Document]] = {}
    for window in windows:
        by_source.setdefault(window.source, {}).setdefault(window.key, window)
    in_turn = filter(None, chain.from_iterable(zip_longest(*(one.values() for one in by_source.values()))))
    prompts = []
    for window in in_turn:
        end = window.positions[0] + 1 if window.positions[0] else _PLAIN_PROMPT
        prompts.append(tuple(window.ids[:end][-min(_LONGEST_PROMPT, room) :]))
    return [list(prompt) for prompt in dict.fromkeys(prompts)][:count]


@stage("Looking for text that the keepset has seen")
def overlap_warnings(keepset: Keepset | None, text: Text, vocabulary: Vocabulary) -> list[str]:
    """Warns if the keepset was built from some of the scored documents."""
    keys = {window.key for window in text.windows if not window.source.startswith(BUILT_IN)}
    if keepset is None or not keys:
        return []
    overlap = seen_sources(keepset, keys, set(text.locations), vocabulary)
    warnings = [
        f"Can't tell whether this text was among what the keepset counted in {name}." for name in overlap.unknown
    ]
    if overlap.sources:
        count = f"{overlap.documents:,}" if overlap.is_exact else f"At least {overlap.documents:,}"
        warnings.append(
            f"{count} of these {len(keys):,} documents were used to build the keepset ({', '.join(overlap.sources)}), "
            "so the figures are too good. Verify on unseen text, or omit --corpus to use the held-out documents."
        )
    return [without_paths(warning, [*overlap.sources, *overlap.unknown]) for warning in warnings]
