"""Where two greedy answers first part, and why."""

from collections.abc import Container
from dataclasses import dataclass

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary


@dataclass(frozen=True)
class GreedyPair:
    prompt: str
    shared: str  # Both wrote this first.
    reference: str  # Each then went on like this.
    candidate: str
    parted_at: int | None  # The index of the first token that differs. None if the answers are identical.
    why: str | None


def pair_up(
    prompt: list[int], ours: list[int], theirs: list[int], reachable: Container[int] | None, vocabulary: Vocabulary
) -> GreedyPair:
    text = vocabulary.text
    at = next((index for index, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    if at is None:
        at = min(len(ours), len(theirs))
        why = None if ours == theirs else "One of them stopped here."
    elif reachable is not None and ours[at] not in reachable:
        why = f"The reference wrote {text(ours[at])!r} (id {ours[at]}), which is dropped."
    else:
        because = "it is dropped, or the logits differ" if reachable is None else "both are kept, so the logits differ"
        why = f"The candidate chose {text(theirs[at])!r} over {text(ours[at])!r}: {because}."
    return GreedyPair(text(*prompt), text(*ours[:at]), text(*ours[at:]), text(*theirs[at:]), at if why else None, why)
