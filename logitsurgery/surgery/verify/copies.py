"""The values (names, places, products and identifiers) that answers copy from their prompts.

Token frequencies don't show which values a smaller head can't write. The built-in answers list their values. In the
user's own text, a regular expression finds the values.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import regex

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.verify.texts import BUILT_IN, BUILT_IN_FOLDER, Text

_FILE = BUILT_IN_FOLDER / "names.jsonl"
BUILT_IN_VALUES = BUILT_IN + _FILE.stem  # The source that the built-in values belong to.
_MOST_OWN = 64  # At most this many of a source's own values are tested.
_NAME = r"\p{Lu}[\p{L}\p{M}]{2,}"
_VALUE = regex.compile(
    r'(?<=[:\[,] ?")[^"\\\n]{2,40}(?="\s*[,\]}])'  # A string in JSON that is no key.
    r"|(?<![\w@.-])(?=[\w@.-]{0,40}[\d_@])\w[\w@.-]{3,60}(?<=\w)"  # An identifier, a long number or an address.
    rf"|\b{_NAME}(?:[ -]{_NAME}){{0,3}}\b"
)
_SENTENCE_START = regex.compile(r"(?:\A|[.!?>\n])[\s\"'*#(\d.-]*\Z")
_SCRIPTS_BEYOND_LATIN = [regex.compile(rf"\p{{Script={name}}}") for name in ("Cyrillic", "Han")]
Greedy = Callable[[Sequence[Sequence[int]], int], list[list[int]]]
_DECODED = 12  # At most this many missed values are decoded, to show what the candidate writes for them.
_BATCHED = 256  # The longest context that is decoded in a batch.
_MORE_TOKENS = 4  # The candidate may need more tokens than the original to spell the same value.


@dataclass(frozen=True)
class CopiedValue:
    text: str
    prompt: str
    source: str
    context: list[int]  # The tokens before the value: the prompt, and the start of the answer.
    tokens: list[int]
    positions: list[int]  # The positions that predict the value's tokens, counted through the whole text.
    is_gated: bool  # A built-in value in a script that the user's text never uses is only reported.


def copying_records(path: Path = _FILE) -> list[dict[str, Any]]:
    """The records that have a `prompt`, and a list of the values that the answer has `copied` from the prompt."""
    return [record for record in map(json.loads, path.read_bytes().splitlines()) if "copied" in record]


def built_in_values() -> dict[str, str]:
    """Each value's prompt, by the value."""
    return {value: record["prompt"] for record in copying_records() for value in record["copied"]}


def is_in_scripts_of(value: str, used: str) -> bool:
    """Whether the text `used` has every script that a built-in value is written in."""
    return all(script.search(used) for script in _SCRIPTS_BEYOND_LATIN if script.search(value))


def words_of(text: Text, vocabulary: Vocabulary) -> str:
    """The user's text with its prompts, or the built-in prompts if the user gave no text."""
    own = [window for window in text.windows if not window.source.startswith(BUILT_IN)]
    return "".join(vocabulary.text(*window.ids) for window in own or text.windows)


def find_copied_values(text: Text, vocabulary: Vocabulary) -> list[CopiedValue]:
    """Values are found by their spelling, so a recorded reference needs no more than its tokens."""
    used = words_of(text, vocabulary)
    values: dict[tuple[str, str], CopiedValue] = {}
    found_in: Counter[str] = Counter()
    first = 0
    for window in text.windows:
        for value, prompt, at in _values_in(window, vocabulary) if found_in[window.source] < _MOST_OWN else ():
            if (window.source, value) not in values and found_in[window.source] < _MOST_OWN:
                found_in[window.source] += 1
                values[window.source, value] = CopiedValue(
                    text=value,
                    prompt=prompt,
                    source=window.source,
                    context=window.ids[: window.positions[at.start] + 1],
                    tokens=window.targets[at.start : at.stop],
                    positions=[first + position for position in at],
                    is_gated=is_in_scripts_of(value, used),
                )
        first += len(window.positions)
    return list(values.values())


def _values_in(window: Document, vocabulary: Vocabulary) -> Iterator[tuple[str, str, range]]:
    """Each value, its prompt, and the indices into `window.positions` that predict its tokens."""
    special = vocabulary.tokenizer.added_tokens_decoder  # A template's own tokens are not values.
    pieces = [
        b"\n" if token in special and special[token].special else vocabulary.bytes_of.get(token, b"")
        for token in window.targets
    ]
    answer, ends = b"".join(pieces), np.cumsum([len(piece) for piece in pieces])

    def indices(start: int, value: str) -> range:
        low, high = np.searchsorted(ends, [start, start + len(value.encode()) - 1], side="right").tolist()
        return range(low, high + 1)

    if window.source == BUILT_IN_VALUES:
        for value, prompt in built_in_values().items():
            if (start := answer.find(value.encode())) >= 0:
                yield value, prompt, indices(start, value)
    elif not window.source.startswith(BUILT_IN) and not window.mask[1:].all():
        # Each invalid UTF-8 byte decodes to one character, so character offsets can be converted back to bytes.
        words, ids = answer.decode(errors="surrogateescape"), np.array(window.ids)
        for match in _VALUE.finditer(words):
            if not match[0].isprintable():
                continue
            at = indices(len(words[: match.start()].encode(errors="surrogateescape")), match[0])
            before = window.positions[at.start] + 1
            prompt = vocabulary.text(*ids[:before][~window.mask[:before]].tolist())
            is_in_one_turn = window.positions[at[-1]] - window.positions[at.start] == len(at) - 1
            if is_in_one_turn and _is_named_in(prompt, match[0]):
                yield match[0], prompt[-300:], at


def _is_named_in(prompt: str, value: str) -> bool:
    """Whether the prompt holds the value. A single word that is capitalized only to open a sentence doesn't count."""
    before_edge, after_edge = (r"(?<![\p{Lu}\p{Ll}\d])", r"(?![\p{Lu}\p{Ll}\d])")
    for match in regex.finditer(before_edge + regex.escape(value) + after_edge, prompt):
        opens_sentence = _SENTENCE_START.search(prompt[max(0, match.start() - 20) : match.start()])
        if not (opens_sentence and regex.fullmatch(_NAME, value)):
            return True
    return False


@dataclass(frozen=True)
class CopyMiss:
    value: str
    prompt: str
    wrote: str  # What the candidate wrote, from where the value begins.
    respelt: bool  # Whether the candidate still got the value right, with other tokens.


def show_misses(missed: Sequence[CopiedValue], greedy: Greedy, vocabulary: Vocabulary) -> list[CopyMiss]:
    """What the candidate writes for the first few missed values. Values that come out wrong are listed first."""
    shown = missed[:_DECODED]
    if not shown:
        return []
    longest = max(len(value.tokens) for value in shown) + _MORE_TOKENS
    misses = []
    for value, answer in zip(shown, go_on(greedy, [value.context for value in shown], longest), strict=True):
        wrote = vocabulary.text(*answer)
        misses.append(CopyMiss(value.text, value.prompt, wrote, value.text in wrote))
    return sorted(misses, key=lambda miss: miss.respelt)


def go_on(greedy: Greedy, contexts: Sequence[list[int]], limit: int) -> list[list[int]]:
    """Decodes the short contexts as one batch, and each long one alone, so that none is padded to a great length."""
    short = iter(greedy([context for context in contexts if len(context) <= _BATCHED], limit))
    return [next(short) if len(context) <= _BATCHED else greedy([context], limit)[0] for context in contexts]


@dataclass(frozen=True)
class Copies:
    """The values that were tested, and those of them that the candidate misses."""

    values: Sequence[CopiedValue] = ()
    missed: Sequence[CopiedValue] = ()
    # The original was asked to copy the built-in values. If it copied none, the candidate has none to lose.
    was_asked: bool = False

    @property
    def miss_rate(self) -> float | None:
        return len(self.missed) / len(self.values) if self.values else None

    @property
    def rates(self) -> dict[str, float]:
        """The miss rate of each source, over the values that are gated."""
        tested, missed = (Counter(one.source for one in some if one.is_gated) for some in (self.values, self.missed))
        return {source: missed[source] / tested[source] for source in tested}

    @property
    def gated_rates(self) -> dict[str, float]:
        """`rates`, or nothing if the built-in values were not tested. The user's own values may be too few to judge."""
        return {BUILT_IN_VALUES: 0.0, **self.rates} if self.was_asked or BUILT_IN_VALUES in self.rates else {}
