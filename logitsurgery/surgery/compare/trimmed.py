"""Scores trimmed models without writing them. One is its source, given other cuts and denied the dropped tokens."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, stop_tokens
from logitsurgery.surgery.compare.quality import Scored
from logitsurgery.surgery.inference.runner import Runner
from logitsurgery.surgery.keepset.coverage import STEP
from logitsurgery.surgery.scoring.recut import LONGEST_WINDOW
from logitsurgery.surgery.scoring.scorers import Predictions, local_scorer
from logitsurgery.surgery.scoring.trimmed import Baseline, TrimmedQuality, score_trimmed
from logitsurgery.surgery.scoring.trimmed_copies import Copier
from logitsurgery.surgery.trim.engines import refuse_if_engines_know
from logitsurgery.surgery.trim.folder import trim_folder
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.trim.keep import rank_for_trimming
from logitsurgery.surgery.trim.tokenizer import trimmed_definition


@dataclass(frozen=True)
class TrimmedModel:
    ids: IdMap
    added_bytes: int


def plan_trimmed_models(
    checkpoint: Checkpoint, vocabulary: Vocabulary, keepset: Keepset, sizes: Sequence[int]
) -> tuple[list[TrimmedModel], list[str]]:
    """Each costs a run of the body, so there are only two by default. The warning says why there are none."""
    try:
        ranking, least = rank_for_trimming(checkpoint, vocabulary, keepset)
        sizes = sorted(set(sizes)) or [vocabulary.size // parts // STEP * STEP for parts in (4, 2)]
        models = []
        for size in sizes:
            if least <= size < vocabulary.size:
                ids = IdMap(sorted(ranking[:size]), vocabulary.size)
                refuse_if_engines_know(checkpoint, vocabulary, ids)
                models.append(TrimmedModel(ids, trim_folder(checkpoint, vocabulary, ids).added_bytes))
    except SurgeryError as error:
        return [], [f"Trimming is not offered. {error}"]
    return models, []


def score_trimmed_models(
    runner: Runner, checkpoint: Checkpoint, vocabulary: Vocabulary, scored: Scored, models: Sequence[TrimmedModel]
) -> list[TrimmedQuality]:
    if not models:
        return []
    stop_ids, vocab = sorted(stop_tokens(checkpoint, vocabulary)), vocabulary.size
    context = min(checkpoint.context_length, LONGEST_WINDOW)
    predictions = Predictions(scored.listed.target_logprobs.numpy(), scored.listed.best.numpy())
    answers = Copier(
        local_scorer(runner, stop_ids, vocab).greedy, vocabulary, vocabulary.encode, context
    ).built_in_answers()
    baseline, qualities = Baseline(scored.text, vocabulary, predictions, answers, context), []
    for model in models:
        scorer = local_scorer(runner, stop_ids, vocab, np.setdiff1d(np.arange(vocab), model.ids.kept).tolist())
        tokenizer = Tokenizer.from_str(json.dumps(trimmed_definition(vocabulary.definition, model.ids)))
        label = f"Running the model with {len(model.ids.kept):,} tokens"
        qualities.append(score_trimmed(baseline, scorer, tokenizer, model.ids, label))
    return qualities
