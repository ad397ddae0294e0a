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
from logitsurgery.surgery.keepset.origin import reopen, sources_of
from logitsurgery.surgery.options.fields import Specs
from logitsurgery.surgery.options.shared import Prompting

BUILT_IN = "built-in "  # The source name of each built-in prompt starts with this.
BUILT_IN_FOLDER = Path(__file__).with_name("built_in")
MAX_TOKENS = 32768
_PLAIN_PROMPT = 16  # A prompt takes this many tokens from the start of a plain text.
_LONGEST_PROMPT = 192


@dataclass(frozen=True)
class TextOptions:
    corpus: Specs = ()
    max_tokens: int | None = None  # The most positions to take from the corpus.
    reading: ReadOptions = field(default_factory=ReadOptions)
    prompts: int = Prompting.prompts
    new_tokens: int = Prompting.new_tokens
    always_built_in: bool = False  # The built-in prompts are added to a corpus too.
    limits_built_in: bool = False  # `max_tokens` limits them as well, and the corpus comes first.


@dataclass(frozen=True)
class Text:
    windows: list[Document]
    prompts: list[list[int]]
    new_tokens: int
    locations: list[str] = field(default_factory=list)  # The corpus was read from these.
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
def choose_text(
    options: TextOptions, model: Checkpoint, vocabulary: Vocabulary, context: int, keepset: Keepset | None
) -> Text:
    """The corpus, or else the keepset's held-out documents. The built-in prompts come last."""
    limit, context = options.max_tokens or MAX_TOKENS, min(context, model.context_length)
    new_tokens = min(options.new_tokens, context // 2)
    built_in = _built_in(vocabulary, context) if options.always_built_in or not options.corpus else []
    if options.corpus:
        corpus = Corpus(options.corpus, vocabulary, options=options.reading)
        windows = corpus.windows(limit, context)
        warnings, locations = corpus.warnings(), [source.location for source in corpus.sources]
        if corpus.truncated and options.max_tokens is None:
            warnings.append(f"Only the first {limit:,} positions were scored. Raise --max-tokens to score more.")
        prompts = _prompts(windows, options.prompts, context - new_tokens)
        return Text(_with_built_in(windows, built_in, options), prompts, new_tokens, locations, warnings)
    windows, unscored, warnings = _held_out(keepset, vocabulary, limit, context)
    if not windows:
        warnings.append(
            "There is no held-out text, so the verdict rests on a few built-in prompts. Pass --corpus with text "
            "like your workload's."
        )
    windows = _with_built_in(windows, built_in, options)
    return Text(windows, _prompts(windows, options.prompts, context - new_tokens), new_tokens, [], warnings, unscored)


def _with_built_in(windows: list[Document], built_in: list[Document], options: TextOptions) -> list[Document]:
    if not options.limits_built_in or options.max_tokens is None:
        return windows + built_in
    left = options.max_tokens - sum(len(window.positions) for window in windows)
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


def _built_in(vocabulary: Vocabulary, context: int) -> list[Document]:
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
