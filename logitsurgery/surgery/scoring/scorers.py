"""The little that is asked of a model when its tokens differ from the other's: it runs here, or on a server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.inference.runner import Runner
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.scoring.copying import Greedy
from logitsurgery.surgery.scoring.scores import chunks
from logitsurgery.surgery.trim.ids import IdMap


@dataclass(frozen=True)
class Predictions:
    """One value a position."""

    logprobs: np.ndarray  # The logprob of the text's own next token.
    best: np.ndarray


@dataclass(frozen=True)
class Scorer:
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
