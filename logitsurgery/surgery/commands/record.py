"""`record`: store what the original model says about some text, so that later runs of `verify` need not load it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from logitsurgery.errors import refuse_any
from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.layout import find_layout
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT, Specs, as_list
from logitsurgery.surgery.inference.runner import CannotRun, Placement
from logitsurgery.surgery.inference.server import Server, is_url
from logitsurgery.surgery.io.blocks import RowBuffer
from logitsurgery.surgery.io.outputs import check_output_file
from logitsurgery.surgery.io.storage import PathLike
from logitsurgery.surgery.keepset.pins import stop_tokens
from logitsurgery.surgery.verify.checks import served
from logitsurgery.surgery.verify.checks.structure import body_digest
from logitsurgery.surgery.verify.scoring.reference import Reference, from_model, from_server, write_reference
from logitsurgery.surgery.verify.scoring.scores import Computed, Listed, chunks
from logitsurgery.surgery.verify.scoring.texts import Text, TextOptions, choose_text

# A listed or drawn token takes 8 bytes. 96 of them leave a quarter of the 1 KB for the text and its prompts.
TOP, DRAWS, MOST = 64, 32, 88
_BUDGET, _LEAST = 1000, 16


@dataclass(frozen=True)
class RecordResult:
    output: str
    model: str
    positions: int
    top: int
    bytes_per_position: float
    warnings: list[str]


def record(
    model: PathLike,
    *,
    corpus: Specs,
    output: PathLike = "reference.safetensors",
    max_tokens: int | None = None,
    fields: Sequence[str] = (),
    all_roles: bool = False,
    skip_bad_records: bool = False,
    encoding: str | None = None,
    top: int | None = None,
    prompts: int = 4,
    new_tokens: int = 32,
    tokenizer: PathLike | None = None,
    served_model: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> RecordResult:
    """Store the logprobs that a local model, or a vLLM server's URL, gives to `corpus`."""
    refuse_any(
        (not corpus, "Name the text to record with --corpus."),
        (top is not None and not 1 <= top <= MOST, f"--top {top} must lie between 1 and {MOST}."),
        (not is_url(model) and (tokenizer or served_model), "--tokenizer and --served-model are for a URL."),
    )
    options = TextOptions(corpus, max_tokens, fields, all_roles, skip_bad_records, encoding, prompts, new_tokens)
    server = Server(str(model), served_model) if is_url(model) else None
    if server and tokenizer is None:
        checkpoint = served.tokenizer_source(server, trust_remote_code)
    else:
        checkpoint = open_checkpoint(tokenizer or model, trust_remote_code)
    check_output_file(output, as_list(corpus), checkpoint.folder)
    vocabulary = load_vocabulary(checkpoint)
    stop_ids = sorted(stop_tokens(checkpoint, vocabulary))
    context = min(CONTEXT, server.context - 1) if server and server.context else CONTEXT
    text = choose_text(options, checkpoint, vocabulary, context, None)
    warnings = text.warnings

    if server:
        served.check_tokenizer(server, vocabulary, checkpoint.name)
        pruned = bool(served.probe_reach(server, vocabulary, None, stop_ids).dropped)
        reference = from_server(server, checkpoint, vocabulary.fingerprint, text, stop_ids, top or served.TOP)
    else:
        checkpoint = checkpoint.with_weights()
        pruned = checkpoint.marker is not None
        try:
            reference = from_model(checkpoint, vocabulary.fingerprint, text, stop_ids, Placement.choose(device, dtype))
        except CannotRun as error:
            raise CannotRun(
                f"{error}\nServe it with vLLM, and run: logitsurgery record http://localhost:8000 ..."
            ) from error
        reference = replace(
            reference,
            scores=_listed(reference, top or _affordable_top(text)),
            body_digest=body_digest(checkpoint, find_layout(checkpoint)),
        )
    if pruned:
        warnings = [*warnings, "This model's head is already pruned. A reference should come from the original."]
    write_reference(reference, Path(output))
    assert isinstance(reference.scores, Listed)
    positions, listed = reference.scores.top_ids.shape
    size = Path(output).stat().st_size / positions
    if size > _BUDGET:
        warnings = [*warnings, f"The text is mostly prompts, or very short, so a position takes {size:,.0f} bytes."]
    return RecordResult(str(output), checkpoint.name, positions, listed, size, warnings)


def _affordable_top(text: Text) -> int:
    """Long prompts take room from the list."""
    tokens = sum(len(window.ids) + 5 for window in text.windows) + sum(map(len, text.prompts)) + 400
    text_bytes = 6 * tokens / sum(len(window.positions) for window in text.windows)
    return max(_LEAST, min(TOP, int(_BUDGET - text_bytes) // 8 - DRAWS - 1))


def _listed(reference: Reference, top: int) -> Listed:
    scores = reference.scores
    assert isinstance(scores, Computed)
    targets = torch.tensor(
        [token for window in reference.text.windows for token in window.targets], device=scores.device
    )
    random = torch.Generator().manual_seed(0)
    whole = RowBuffer(len(targets))
    for rows in chunks(len(targets), reference.full_vocab):
        whole.add(rows.stop - rows.start, Listed.of_logits(scores[rows], targets[rows], top, DRAWS, random).tensors())
    return Listed(**whole.tensors)
