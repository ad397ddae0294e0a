"""Finds the values (names, places, products and identifiers) that answers copy from their prompts.

The built-in answers list theirs. In the user's own text they are told by their form.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import regex

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.scoring.texts import BUILT_IN, BUILT_IN_FOLDER, Text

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
    """Each has a `prompt`, and the values that its answer has `copied` from that."""
    return [record for record in map(json.loads, path.read_bytes().splitlines()) if "copied" in record]


def built_in_values() -> dict[str, str]:
    """Each value's prompt, by the value."""
    return {value: record["prompt"] for record in copying_records() for value in record["copied"]}


def is_in_scripts_of(value: str, used: str) -> bool:
    """Whether the text `used` has every script that a built-in value is written in."""
    return all(script.search(used) for script in _SCRIPTS_BEYOND_LATIN if script.search(value))


def words_of(text: Text, vocabulary: Vocabulary) -> str:
    """The user's text with its prompts, or the built-in prompts if there is no other."""
    own = [window for window in text.windows if not window.source.startswith(BUILT_IN)]
    return "".join(vocabulary.text(*window.ids) for window in own or text.windows)


def find_copied_values(text: Text, vocabulary: Vocabulary) -> list[CopiedValue]:
    """They are found by their spelling, so a recorded reference needs no more than its tokens."""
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
    special = vocabulary.tokenizer.added_tokens_decoder  # A template's own tokens are no values.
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
        # Each byte that is no part of a character becomes one character, so offsets can be told back in bytes.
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
    """A single word whose capital only opens a sentence is no name."""
    before_edge, after_edge = (r"(?<![\p{Lu}\p{Ll}\d])", r"(?![\p{Lu}\p{Ll}\d])")
    for match in regex.finditer(before_edge + regex.escape(value) + after_edge, prompt):
        opens_sentence = _SENTENCE_START.search(prompt[max(0, match.start() - 20) : match.start()])
        if not (opens_sentence and regex.fullmatch(_NAME, value)):
            return True
    return False
