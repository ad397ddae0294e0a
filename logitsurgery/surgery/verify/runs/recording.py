"""`record`'s work: a reference in the form that is stored, from a local model or from a server."""

from dataclasses import replace

import torch

from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.layout import find_layout
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary, stop_tokens
from logitsurgery.surgery.corpus.corpus import CONTEXT
from logitsurgery.surgery.inference.runner import CannotRun, Placement
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.blocks import RowBuffer
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.scoring.reference import Reference, from_model, from_server
from logitsurgery.surgery.scoring.scores import DRAWS, TOP, FullLogits, TopLogprobs, chunks
from logitsurgery.surgery.scoring.texts import Text, TextOptions, choose_text
from logitsurgery.surgery.verify.checks import served
from logitsurgery.surgery.verify.checks.structure import body_digest

# A listed or drawn token takes 8 bytes. 96 of them leave a quarter of a position's budget for the text and its prompts.
BUDGET = 1000
LEAST_TOP = 16
_ALREADY_PRUNED = "This model's head is already pruned. A reference should come from the original."


def record_model(
    checkpoint: Checkpoint, options: TextOptions, top: int | None, placement: Placement
) -> tuple[Reference, list[str]]:
    """The reference, and the warnings about the model."""
    vocabulary = load_vocabulary(checkpoint)
    text = choose_text(options, checkpoint, vocabulary, CONTEXT, None)
    checkpoint, stop_ids = checkpoint.with_weights(), sorted(stop_tokens(checkpoint, vocabulary))
    try:
        reference = from_model(checkpoint, vocabulary.fingerprint, text, stop_ids, placement)
    except CannotRun as error:
        raise CannotRun(f"{error}\nServe it with vLLM or SGLang, and give `record` the server's URL.") from error
    scores = _top_logprobs(reference, top or _affordable_top(text))
    reference = replace(reference, scores=scores, body_digest=body_digest(checkpoint, find_layout(checkpoint)))
    return reference, [*checkpoint.warnings, *([_ALREADY_PRUNED] if checkpoint.marker else [])]


def record_server(
    server: Server, checkpoint: Checkpoint, options: TextOptions, top: int | None
) -> tuple[Reference, list[str]]:
    """The same for a server. `checkpoint` gives its tokenizer."""
    vocabulary = load_vocabulary(checkpoint)
    text = choose_text(options, checkpoint, vocabulary, served.window_length(server), None)
    stop_ids = sorted(stop_tokens(checkpoint, vocabulary))
    served.check_tokenizer(server, vocabulary, checkpoint.name)
    is_pruned = bool(served.probe_tokens(server, vocabulary, None, stop_ids).dropped)
    reference = from_server(server, checkpoint, vocabulary.fingerprint, text, stop_ids, top or VerifyOptions.top)
    return reference, [_ALREADY_PRUNED] if is_pruned else []


def _affordable_top(text: Text) -> int:
    """Long prompts take room from the list."""
    tokens = sum(len(window.ids) + 5 for window in text.windows) + sum(map(len, text.prompts)) + 400
    text_bytes = 6 * tokens / len(text.targets)
    return max(LEAST_TOP, min(TOP, int(BUDGET - text_bytes) // 8 - DRAWS - 1))


def _top_logprobs(reference: Reference, top: int) -> TopLogprobs:
    scores = reference.scores
    assert isinstance(scores, FullLogits)
    targets = torch.tensor(reference.text.targets, device=scores.device)
    random, whole = torch.Generator().manual_seed(0), RowBuffer(len(targets))
    for rows in chunks(len(targets), reference.full_vocab):
        part = TopLogprobs.of_logits(scores[rows], targets[rows], top, DRAWS, random)
        whole.add(rows.stop - rows.start, part.tensors())
    return TopLogprobs(**whole.tensors)
