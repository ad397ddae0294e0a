"""`record`: store what the original model says about some text, so that later runs of `verify` need not load it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from logitsurgery.surgery.checkpoint.folder import Checkpoint, open_checkpoint
from logitsurgery.surgery.checkpoint.layout import find_layout, refuse_encoder_decoder
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary, stop_tokens
from logitsurgery.surgery.corpus.corpus import CONTEXT, as_list
from logitsurgery.surgery.inference.runner import CannotRun, Placement
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.blocks import RowBuffer
from logitsurgery.surgery.io.outputs import check_output_file
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.options.fields import is_url, takes
from logitsurgery.surgery.options.measuring import RecordOptions, VerifyOptions
from logitsurgery.surgery.verify.candidates.files import body_digest
from logitsurgery.surgery.verify.reference import Reference, from_model, from_server, write_reference
from logitsurgery.surgery.verify.scores import DRAWS, TOP, FullLogits, TopLogprobs, chunks
from logitsurgery.surgery.verify.servers import check_served_tokenizer, probe_tokens, served_checkpoint, window_length
from logitsurgery.surgery.verify.texts import Text, choose_text

# A listed or drawn token takes 8 bytes. 96 such tokens leave a quarter of a position's budget for the text and its
# prompts.
BUDGET = 1000
LEAST_TOP = 16
_ALREADY_PRUNED = "This model's head is already pruned. A reference should come from the original."


@dataclass(frozen=True)
class RecordResult(Readable):
    output: str
    model: str
    positions: int  # The number of positions in the corpus.
    built_in_positions: int
    top: int
    bytes_per_position: float  # The mean over the corpus and the built-in prompts.
    warnings: list[str]

    def __fspath__(self) -> str:
        return self.output


@takes(RecordOptions)
def record(options: RecordOptions) -> RecordResult:
    """Store the logprobs that a local model, or a server's URL, gives to `corpus` and to the built-in prompts."""
    server = Server(str(options.model), options.served_model) if is_url(options.model) else None
    if server and options.tokenizer is None:
        checkpoint = served_checkpoint(server, options.trust_remote_code)
    else:
        checkpoint = open_checkpoint(options.tokenizer or options.model, options.trust_remote_code)
    refuse_encoder_decoder(checkpoint)
    check_output_file(options.output, as_list(options.corpus), checkpoint.folder)

    reference, warnings = _record_server(options, server, checkpoint) if server else _record_model(options, checkpoint)
    return _write(reference, os.fspath(options.output), [*reference.text.warnings, *warnings])


def _write(reference: Reference, output: str, warnings: list[str]) -> RecordResult:
    assert isinstance(reference.scores, TopLogprobs)
    stored, top = reference.scores.top_ids.shape
    size = write_reference(reference, Path(output)) / stored
    if size > BUDGET:
        warnings = [*warnings, f"The text is mostly prompts, so a position takes {size:,.0f} bytes."]
    positions = int(reference.text.gated.sum())
    return RecordResult(output, reference.model, positions, stored - positions, top, size, warnings)


def _record_model(options: RecordOptions, checkpoint: Checkpoint) -> tuple[Reference, list[str]]:
    """The reference, and the warnings about the model."""
    placement, vocabulary = Placement.choose(options.device, options.dtype), load_vocabulary(checkpoint)
    text = choose_text(options, checkpoint, vocabulary, CONTEXT)
    checkpoint, stop_ids = checkpoint.with_weights(), sorted(stop_tokens(checkpoint, vocabulary))
    try:
        reference = from_model(checkpoint, vocabulary.fingerprint, text, stop_ids, placement)
    except CannotRun as error:
        raise CannotRun(f"{error}\nServe it with vLLM or SGLang, and give `record` the server's URL.") from error
    scores = _top_logprobs(reference, options.top or _affordable_top(text))
    reference = replace(reference, scores=scores, body_digest=body_digest(checkpoint, find_layout(checkpoint)))
    return reference, [*checkpoint.warnings, *([_ALREADY_PRUNED] if checkpoint.marker else [])]


def _record_server(options: RecordOptions, server: Server, checkpoint: Checkpoint) -> tuple[Reference, list[str]]:
    """`checkpoint` gives the server's tokenizer."""
    vocabulary = load_vocabulary(checkpoint)
    text = choose_text(options, checkpoint, vocabulary, window_length(server))
    stop_ids = sorted(stop_tokens(checkpoint, vocabulary))
    check_served_tokenizer(server, vocabulary, checkpoint.name)
    is_pruned = bool(probe_tokens(server, vocabulary, None, stop_ids).dropped)
    reference = from_server(
        server, checkpoint, vocabulary.fingerprint, text, stop_ids, options.top or VerifyOptions.top
    )
    return reference, [_ALREADY_PRUNED] if is_pruned else []


def _affordable_top(text: Text) -> int:
    """How many top tokens a position can store within BUDGET. Long prompts leave room for fewer."""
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
