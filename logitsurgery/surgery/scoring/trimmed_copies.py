"""Which copied values a trimmed model gets wrong. It may spell one in any tokens, so it is left to write them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.chat import ChatTemplate
from logitsurgery.surgery.io.progress import announce
from logitsurgery.surgery.scoring.copies import BUILT_IN_VALUES, CopiedValue, copying_records, is_in_scripts_of
from logitsurgery.surgery.scoring.copying import Copies, CopyMiss, Greedy, go_on
from logitsurgery.surgery.scoring.recut import Encode

_ANSWER_TOKENS = 48  # The length of the source's answer that copies values. The trimmed model gets twice that.
# A trimmed model misses far fewer values than a pruned one, so it takes more of them to tell its rate.
_MORE_VALUES = Path(__file__).with_name("everyday_names.jsonl")


def _records() -> list[dict[str, Any]]:
    return [*copying_records(), *copying_records(_MORE_VALUES)]


@dataclass(frozen=True)
class TrimmedCopies:
    copies: Copies = field(default_factory=lambda: Copies([], []))  # Only values that the source copies right count.
    misses: list[CopyMiss] = field(default_factory=list)
    gated_rates: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Copier:
    """A model that is asked to copy values. It takes and gives the source's ids."""

    greedy: Greedy
    vocabulary: Vocabulary
    encode: Encode
    context: int

    def built_in_answers(self, limit: int = _ANSWER_TOKENS) -> dict[str, str]:
        """By prompt. Each is begun for the model, up to its first value, since a small model would often refuse."""
        template, encoded = ChatTemplate(self.vocabulary), {}
        for record in _records():
            opening = record["completion"].partition(record["copied"][0])[0].rstrip()
            prompt = template.prompt([{"role": "user", "content": record["prompt"]}])
            encoded[record["prompt"]] = self.encode(prompt + opening)
        fitting = {prompt: ids for prompt, ids in encoded.items() if len(ids) + limit <= self.context}
        answers = self.greedy(list(fitting.values()), limit)
        return {prompt: self.vocabulary.text(*answer) for prompt, answer in zip(fitting, answers, strict=True)}

    def continuations(self, values: Sequence[CopiedValue]) -> list[str]:
        """What it writes from the place where each value begins."""
        limit = max((len(self.encode(self.vocabulary.text(*value.tokens))) for value in values), default=0) + 8
        texts = [self.vocabulary.backend.decode(value.context, skip_special_tokens=False) for value in values]
        contexts = [self.encode(text)[limit - self.context :] for text in texts]
        return [self.vocabulary.text(*answer) for answer in go_on(self.greedy, contexts, limit)]


def check_copies(
    copier: Copier, used: str, source_answers: dict[str, str], own: list[CopiedValue], doubtful: list[CopiedValue]
) -> TrimmedCopies:
    """`used` is the user's text, and `own` are its values. Scoring shows that all but the `doubtful` come out right."""
    announce("Testing the values that answers copy from their prompts.")
    built_in = [
        CopiedValue(value, record["prompt"], BUILT_IN_VALUES, [], [], [], is_in_scripts_of(value, used))
        for record in _records()
        for value in record["copied"]
        if value in source_answers.get(record["prompt"], "")
    ]
    answers = copier.built_in_answers(2 * _ANSWER_TOKENS) if built_in else {}
    wrote = [answers.get(value.prompt, "") for value in built_in] + copier.continuations(doubtful)
    wrong = [(value, one) for value, one in zip([*built_in, *doubtful], wrote, strict=True) if value.text not in one]
    copies = Copies([*built_in, *own], [value for value, _ in wrong])
    # A source that was asked, and copies none of the built-in values, has none to lose.
    rates = {BUILT_IN_VALUES: 0.0, **copies.rates} if source_answers else {}
    return TrimmedCopies(copies, [CopyMiss(value.text, value.prompt, one, False) for value, one in wrong], rates)
