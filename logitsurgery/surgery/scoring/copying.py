"""Which copied values the candidate can't write as the original does. No corpus shows this: it is in the prompt."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import numpy as np

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.scoring.copies import CopiedValue
from logitsurgery.surgery.scoring.positions import Positions

Greedy = Callable[[Sequence[Sequence[int]], int], list[list[int]]]

_DECODED = 12  # At most this many missed values are decoded, to show what the candidate writes for them.
_MORE_TOKENS = 4  # The candidate may need more tokens than the original to spell the same value.


@dataclass(frozen=True)
class CopyMiss:
    value: str
    prompt: str
    wrote: str  # The candidate went on like this, from where the value begins.
    respelt: bool  # Whether it still got the value right, with other tokens.


def missed_values(values: Sequence[CopiedValue], at: Positions, reachable: Container[int] | None) -> list[CopiedValue]:
    """A value is missed if one of its tokens is dropped, or if only the original puts that token first."""

    def is_missed(token: int, position: int) -> bool:
        if np.isneginf(at.reference_logprob[position]):  # The reference is pruned too.
            return False
        if np.isneginf(at.candidate_logprob[position]) or (reachable is not None and token not in reachable):
            return True
        return bool(at.reference_best[position] == token != at.candidate_best[position])

    return [value for value in values if any(map(is_missed, value.tokens, value.positions))]


def miss_rate(missed: int, values: Sequence[CopiedValue]) -> float | None:
    return missed / len(values) if values else None


def show_misses(missed: Sequence[CopiedValue], greedy: Greedy, vocabulary: Vocabulary) -> list[CopyMiss]:
    """What the candidate writes in place of the first few. Those that it gets wrong come first."""
    shown = missed[:_DECODED]
    if not shown:
        return []
    longest = max(len(value.tokens) for value in shown) + _MORE_TOKENS
    misses = []
    for value, answer in zip(shown, greedy([value.context for value in shown], longest), strict=True):
        wrote = vocabulary.text(*answer)
        misses.append(CopyMiss(value.text, value.prompt, wrote, value.text in wrote))
    return sorted(misses, key=lambda miss: miss.respelt)
