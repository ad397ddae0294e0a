"""Finds the values (names, places, products and identifiers) that the built-in answers copy from their prompts."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.scoring.texts import BUILT_IN, BUILT_IN_FOLDER, Text

_FILE = BUILT_IN_FOLDER / "names.jsonl"


@dataclass(frozen=True)
class CopiedValue:
    text: str
    prompt: str
    context: list[int]  # The tokens before the value: the prompt, and the start of the answer.
    tokens: list[int]
    positions: list[int]  # The positions that predict the value's tokens, counted through the whole text.


def copying_records() -> list[dict[str, Any]]:
    """Each has a `prompt`, and the values that its answer has `copied` from that."""
    return [record for record in map(json.loads, _FILE.read_bytes().splitlines()) if "copied" in record]


def find_copied_values(text: Text, vocabulary: Vocabulary) -> list[CopiedValue]:
    """They are found by their spelling, so a recorded reference needs no more than its tokens."""
    prompt_of = {value: record["prompt"] for record in copying_records() for value in record["copied"]}
    values, first = [], 0
    for window in text.windows:
        if window.source == BUILT_IN + _FILE.stem:
            values += _in_window(window, first, prompt_of, vocabulary)
        first += len(window.positions)
    return values


def _in_window(window: Document, first: int, prompt_of: dict[str, str], vocabulary: Vocabulary) -> list[CopiedValue]:
    targets = window.targets
    pieces = [vocabulary.bytes_of.get(token, b"") for token in targets]
    answer, ends = b"".join(pieces), np.cumsum([len(piece) for piece in pieces])
    values = []
    for value, prompt in prompt_of.items():
        start = answer.find(value.encode())
        if start < 0:
            continue
        low, high = np.searchsorted(ends, [start, start + len(value.encode()) - 1], side="right").tolist()
        context = window.ids[: window.positions[low] + 1]
        positions = list(range(first + low, first + high + 1))
        values.append(CopiedValue(value, prompt, context, targets[low : high + 1], positions))
    return values
