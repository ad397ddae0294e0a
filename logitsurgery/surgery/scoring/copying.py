"""Which copied values the candidate can't write as the original does. No count of tokens shows this."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import numpy as np

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.scoring.copies import BUILT_IN_VALUES, CopiedValue
from logitsurgery.surgery.scoring.positions import Positions

Greedy = Callable[[Sequence[Sequence[int]], int], list[list[int]]]

_DECODED = 12  # At most this many missed values are decoded, to show what the candidate writes for them.
_BATCHED = 256  # The longest context that is decoded in a batch.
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


@dataclass(frozen=True)
class Copies:
    """The values that were tested, and those of them that the candidate misses."""

    values: Sequence[CopiedValue]
    missed: Sequence[CopiedValue]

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
        """The same, or nothing if the built-in values were not tested. The user's own may be too few to go by."""
        return self.rates if BUILT_IN_VALUES in self.rates else {}


def show_misses(missed: Sequence[CopiedValue], greedy: Greedy, vocabulary: Vocabulary) -> list[CopyMiss]:
    """What the candidate writes in place of the first few. Those that it gets wrong come first."""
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
