"""Each head's quality, for little more than the cost of the full head's.

The full head runs once at each position. A pruned head's figures follow from that run alone. A quantized head is run
only on the tokens that a recorded reference would hold: the likeliest ones, and a sample of the others. A trimmed model
is never written: the original runs on text as the trimmed tokenizer cuts it, with the dropped tokens masked.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.schemes import Scheme
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, stop_tokens
from logitsurgery.surgery.inference.runner import Runner
from logitsurgery.surgery.io.blocks import RowBuffer
from logitsurgery.surgery.io.progress import progress, stage
from logitsurgery.surgery.keepset.coverage import STEP
from logitsurgery.surgery.options.measuring import CompareOptions
from logitsurgery.surgery.quantize.head import rounded_rows, rounded_states
from logitsurgery.surgery.trim.engines import refuse_if_engines_know
from logitsurgery.surgery.trim.folder import trim_folder
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.trim.keep import rank_for_trimming
from logitsurgery.surgery.trim.tokenizer import trimmed_definition
from logitsurgery.surgery.verify.copies import CopiedValue, Copies
from logitsurgery.surgery.verify.figures import of_exact_rows
from logitsurgery.surgery.verify.gates import HEAD_GATES, Quality
from logitsurgery.surgery.verify.positions import Positions, kl_from_draws
from logitsurgery.surgery.verify.scores import DRAWS, TOP, FullLogits, TopLogprobs, chunks
from logitsurgery.surgery.verify.scoring import quality_of
from logitsurgery.surgery.verify.sizes import SizeCurves
from logitsurgery.surgery.verify.spans import LONGEST_WINDOW, Predictions
from logitsurgery.surgery.verify.texts import Text
from logitsurgery.surgery.verify.trimmed_scoring import Baseline, Copier, local_scorer, score_trimmed

_GATHERED = 16  # The listed rows of this many positions are gathered at a time, so that they stay in the cache.


@dataclass(frozen=True)
class Scored:
    """What the full head says about the text."""

    text: Text
    values: Sequence[CopiedValue]
    logits: FullLogits
    listed: TopLogprobs
    token_mass: np.ndarray  # [S, V] holds each token's probability, summed over each source.
    of_rescue: dict[str, Tensor]  # The rescued head's results by position. Empty if the model can't be rescued.


@torch.inference_mode()
def score_full_head(logits: FullLogits, text: Text, values: Sequence[CopiedValue], vocab: int) -> Scored:
    """The rescued head is run here too, since its tokens are checked against all of the full head's logits."""
    head, device, count = logits.head, logits.device, len(text.targets)
    targets = torch.tensor(text.targets, device=device)
    sources = torch.from_numpy(np.stack(list(text.gated_sources.values()))).to(device)
    random, lists, of_rescue = torch.Generator().manual_seed(0), RowBuffer(count), RowBuffer(count)
    mass = torch.zeros(len(sources), vocab, dtype=torch.float64, device=device)
    with progress("Scoring the full and the rescued head", "positions", count) as advance:
        for rows in chunks(count, vocab):
            states = logits.hidden[rows].to(device)
            dense = head(states)
            listed = TopLogprobs.of_logits(dense, targets[rows], TOP, DRAWS, random)
            lists.add(len(states), listed.tensors())
            mass += sources[:, rows].float() @ dense.softmax(1)
            if columns := logits.screen_figures(rows):
                of_rescue.add(len(states), {"inexact": columns["inexact"].cpu()})
            advance(len(states))
    return Scored(text, values, logits, TopLogprobs(**lists.tensors), mass.cpu().numpy(), of_rescue.tensors)


def of_full(scored: Scored, inexact_positions: int | None = None) -> Quality:
    figures = replace(of_exact_rows(int(scored.text.gated.sum()), 1.0, 0.0), inexact_positions=inexact_positions)
    by_source, copies = dict.fromkeys(scored.text.gated_sources, figures), Copies(scored.values)
    return Quality(gates=HEAD_GATES, figures=figures, by_source=by_source, copies=copies).with_dense_logits()


def of_rescue(scored: Scored) -> Quality:
    """A rescued head's logprobs are the dense product's, so only its draws can differ."""
    return of_full(scored, int(scored.of_rescue["inexact"].sum()))


def size_curves(scored: Scored, ranking: np.ndarray) -> SizeCurves:
    return SizeCurves.measure(ranking, scored.text, scored.token_mass, scored.listed.best.numpy(), scored.values)


@torch.inference_mode()
@stage("Scoring a quantized head")
def of_quantized(scored: Scored, scheme: Scheme, scale_dtype: torch.dtype) -> Quality:
    head, device, ids = scored.logits.head, scored.logits.device, scored.listed.all_ids
    tokens, places = ids.unique(return_inverse=True)
    weight, bias = rounded_rows(head.module.weight, tokens, scheme, scale_dtype), head.module.bias
    logits = torch.empty(ids.shape)
    for start in range(0, len(ids), _GATHERED):
        rows = slice(start, start + _GATHERED)
        states = rounded_states(scored.logits.hidden[rows].to(device), scheme)
        gathered = torch.nn.functional.embedding(places[rows].to(device), weight)  # [N, listed, H]
        product = (states[:, None] @ gathered.mT)[:, 0]
        if bias is not None:
            product += bias[ids[rows]]
        logits[rows] = head.transform(product.float()).cpu()
    best = ids.masked_fill(logits < logits.amax(1, keepdim=True), scored.token_mass.shape[1]).amin(1)
    return quality_of(_positions(scored.listed, best, logits), scored.text, scored.values, None)


def _positions(listed: TopLogprobs, best: Tensor, logits: Tensor) -> Positions:
    """Per-position values for a head that drops no token. `logits` are that head's, for `listed.all_ids`."""
    kl, variance = kl_from_draws(listed, logits, torch.ones_like(logits, dtype=torch.bool))
    zeros, unknown = np.zeros(len(best)), np.full(len(best), np.nan)
    return Positions(
        reference_best=listed.best.numpy(),
        candidate_best=best.numpy(),
        reference_logprob=listed.target_logprobs.numpy(),
        candidate_logprob=unknown,
        lost_low=zeros,
        lost_high=zeros,
        lost_variance=zeros,
        kl_low=kl.numpy(),
        kl_high=kl.numpy(),
        kl_variance=variance.numpy(),
        logit_error=unknown,
        inexact=unknown,
        rescored=unknown,
    )


@dataclass(frozen=True)
class TrimmedModel:
    ids: IdMap
    added_bytes: int


def plan_trimmed_models(
    checkpoint: Checkpoint, vocabulary: Vocabulary, keepset: Keepset, sizes: Sequence[int]
) -> tuple[list[TrimmedModel], list[str]]:
    """The trimmed models to score (two by default, as each costs a run of the body), or a warning on why none."""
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
    options: CompareOptions,
    runner: Runner,
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    scored: Scored,
    models: Sequence[TrimmedModel],
) -> list[Quality]:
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
        qualities.append(score_trimmed(options, baseline, scorer, tokenizer, model.ids, label).quality)
    return qualities
