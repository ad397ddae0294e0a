"""Scores a trimmed model, whose tokens differ from its source's. Either model may run locally or on a server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.chat import ChatTemplate
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.inference.runner import Runner
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.progress import announce, progress
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.verify.copies import (
    BUILT_IN_VALUES,
    CopiedValue,
    Copies,
    CopyMiss,
    Greedy,
    copying_records,
    find_copied_values,
    go_on,
    is_in_scripts_of,
    words_of,
)
from logitsurgery.surgery.verify.figures import Figures
from logitsurgery.surgery.verify.gates import GateOptions, Quality, trimmed_gates
from logitsurgery.surgery.verify.scores import chunks
from logitsurgery.surgery.verify.spans import Encode, Predictions, Spans, recut, shattered_positions
from logitsurgery.surgery.verify.texts import Text

_ANSWER_TOKENS = 48  # The length of the source's answer that copies values. The trimmed model gets twice that.
# A trimmed model misses far fewer values than a pruned one, so measuring its miss rate takes more values.
_MORE_VALUES = Path(__file__).with_name("everyday_names.jsonl")


@dataclass(frozen=True)
class Scorer:
    """The two calls that scoring makes on the trimmed model or its source."""

    predict: Callable[[Document], Predictions]
    greedy: Greedy

    def run(self, windows: Sequence[Document], label: str) -> Predictions:
        parts = [Predictions(np.zeros(0), np.zeros(0, np.int64))]
        with progress(label, "positions", sum(len(window.positions) for window in windows)) as advance:
            for window in windows:
                parts.append(self.predict(window))
                advance(len(window.positions))
        return Predictions(np.hstack([part.logprobs for part in parts]), np.hstack([part.best for part in parts]))


def local_scorer(runner: Runner, stop_ids: Sequence[int], vocab: int, dropped: Sequence[int] = ()) -> Scorer:
    """With `dropped`, the model answers as it would once trimmed of those tokens."""
    banned = torch.zeros(vocab, dtype=torch.bool, device=runner.device)
    banned[list(dropped)] = True

    @torch.inference_mode()
    def predict(window: Document) -> Predictions:
        hidden, targets = (
            runner.hidden(window.ids)[window.positions],
            torch.tensor(window.targets, device=runner.device),
        )
        logprobs, best = np.zeros(len(targets)), np.zeros(len(targets), np.int64)
        for rows in chunks(len(targets), vocab):
            logits = runner.head(hidden[rows]).masked_fill_(banned, -torch.inf)
            logprobs[rows] = logits.log_softmax(1).gather(1, targets[rows, None])[:, 0].cpu().numpy()
            best[rows] = logits.argmax(1).cpu().numpy()
        return Predictions(logprobs, best)

    return Scorer(predict, partial(runner.greedy, stop_ids=stop_ids, banned=dropped))


def served_scorer(server: Server, stop_ids: Sequence[int]) -> Scorer:
    def predict(window: Document) -> Predictions:
        steps = server.target_logprobs(window.ids, window.positions)
        logprobs = [step.get(target, np.nan) for step, target in zip(steps, window.targets, strict=True)]
        return Predictions(np.array(logprobs), np.array([max(step, key=step.__getitem__) for step in steps]))

    return Scorer(predict, partial(server.greedy, stop_ids=stop_ids))


def in_old_ids(scorer: Scorer, ids: IdMap) -> Scorer:
    """A trimmed model's scorer, which takes and gives the ids of its source."""

    def predict(window: Document) -> Predictions:
        found = scorer.predict(replace(window, ids=list(map(ids.new, window.ids))))
        return replace(found, best=np.array(ids.kept)[found.best])

    def greedy(prompts: Sequence[Sequence[int]], limit: int) -> list[list[int]]:
        answers = scorer.greedy([list(map(ids.new, prompt)) for prompt in prompts], limit)
        return [list(map(ids.old, answer)) for answer in answers]

    return Scorer(predict, greedy)


def _records() -> list[dict[str, Any]]:
    return [*copying_records(), *copying_records(_MORE_VALUES)]


@dataclass(frozen=True)
class Copier:
    """A model that is asked to copy values. All token ids are the source model's."""

    greedy: Greedy
    vocabulary: Vocabulary
    encode: Encode
    context: int

    def built_in_answers(self, limit: int = _ANSWER_TOKENS) -> dict[str, str]:
        """Answers by prompt. Each is prefilled up to its first value, since a small model would often refuse."""
        template, encoded = ChatTemplate(self.vocabulary), {}
        for record in _records():
            opening = record["completion"].partition(record["copied"][0])[0].rstrip()
            prompt = template.prompt([{"role": "user", "content": record["prompt"]}])
            encoded[record["prompt"]] = self.encode(prompt + opening)
        fitting = {prompt: ids for prompt, ids in encoded.items() if len(ids) + limit <= self.context}
        answers = self.greedy(list(fitting.values()), limit)
        return {prompt: self.vocabulary.text(*answer) for prompt, answer in zip(fitting, answers, strict=True)}

    def continuations(self, values: Sequence[CopiedValue]) -> list[str]:
        """What the model writes from the place where each value begins."""
        limit = max((len(self.encode(self.vocabulary.text(*value.tokens))) for value in values), default=0) + 8
        texts = [self.vocabulary.backend.decode(value.context, skip_special_tokens=False) for value in values]
        contexts = [self.encode(text)[limit - self.context :] for text in texts]
        return [self.vocabulary.text(*answer) for answer in go_on(self.greedy, contexts, limit)]


def check_copies(
    copier: Copier, used: str, source_answers: dict[str, str], own: list[CopiedValue], doubtful: list[CopiedValue]
) -> tuple[Copies, list[CopyMiss]]:
    """Has the trimmed model generate each value that the source copies right, since any tokens may spell a value.

    `used` is the user's text, and `own` are the values in that text. Scoring has shown that all but the `doubtful` ones
    come out right.
    """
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
    copies = Copies([*built_in, *own], [value for value, _ in wrong], was_asked=bool(source_answers))
    return copies, [CopyMiss(value.text, value.prompt, one, False) for value, one in wrong]


@dataclass(frozen=True)
class Baseline:
    """The source model's predictions and answers, which the trimmed model is compared with."""

    text: Text
    vocabulary: Vocabulary
    predictions: Predictions
    answers: dict[str, str]  # The source's greedy answer to each built-in prompt that asks to copy values.
    context: int


@dataclass(frozen=True)
class TrimmedScores:
    quality: Quality
    by_source: dict[str, Figures]  # Gated or not.
    copy_misses: list[CopyMiss]
    unscored_share: float  # The share of positions that could not be lined up, or no longer fit the context.


def score_trimmed(
    options: GateOptions, baseline: Baseline, scorer: Scorer, tokenizer: Tokenizer, ids: IdMap, label: str
) -> TrimmedScores:
    """`scorer` and `tokenizer` are the trimmed model's. The scorer takes and gives the source's ids."""

    def encode(text: str) -> list[int]:
        return [
            ids.kept[token] for token in tokenizer.encode(text, add_special_tokens=False).ids if token < len(ids.kept)
        ]

    text, vocabulary = baseline.text, baseline.vocabulary
    cut = recut(text, vocabulary, encode, baseline.context)
    predictions = scorer.run(cut.windows, label)
    spans = Spans.of(text, cut, baseline.predictions, predictions)
    is_shattered = shattered_positions(text, cut, spans)

    def summarise(of_positions: np.ndarray) -> Figures:
        figures = spans.summarise(of_positions[spans.first])
        return replace(figures, shattered=float(is_shattered[of_positions].mean())) if figures.positions else figures

    by_source = {name: summarise(text.source_of == at) for at, name in enumerate(text.sources)}
    copier = Copier(scorer.greedy, vocabulary, encode, baseline.context)
    own = [value for value in find_copied_values(text, vocabulary) if _is_written(value, baseline.predictions)]
    is_wrong = predictions.best != [token for window in cut.windows for token in window.targets]
    wrong_spans = [-1, *cut.span_of_trimmed[is_wrong]]
    doubtful = [value for value in own if np.isin(cut.span_of_source[value.positions], wrong_spans).any()]
    copies, misses = check_copies(copier, words_of(text, vocabulary), baseline.answers, own, doubtful)
    quality = Quality(
        gates=trimmed_gates(options),
        figures=summarise(text.gated),
        by_source={name: summarise(mask) for name, mask in text.gated_sources.items()},
        copies=copies,
        unscored=text.unscored,
    )
    return TrimmedScores(quality, by_source, misses, float((cut.span_of_source[text.gated] < 0).mean()))


def _is_written(value: CopiedValue, predictions: Predictions) -> bool:
    """Whether the value is the user's, and one that the source would have written just there."""
    return value.source != BUILT_IN_VALUES and predictions.best[value.positions].tolist() == value.tokens
