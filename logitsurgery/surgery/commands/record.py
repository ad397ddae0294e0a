"""`record`: store what the original model says about some text, so that later runs of `verify` need not load it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from logitsurgery.errors import refuse_any
from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.layout import refuse_encoder_decoder
from logitsurgery.surgery.corpus.corpus import Specs, as_list
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.inference.runner import Placement
from logitsurgery.surgery.inference.server import Server, is_url
from logitsurgery.surgery.io.outputs import check_output_file
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.io.storage import PathLike
from logitsurgery.surgery.scoring.reference import Reference, write_reference
from logitsurgery.surgery.scoring.scores import TopLogprobs
from logitsurgery.surgery.scoring.texts import TextOptions
from logitsurgery.surgery.verify.checks.served import served_checkpoint
from logitsurgery.surgery.verify.runs.recording import BUDGET, MOST_TOP, record_model, record_server


@dataclass(frozen=True)
class RecordResult(Readable):
    output: str
    model: str
    positions: int  # The corpus has so many.
    built_in_positions: int
    top: int
    bytes_per_position: float  # This is the mean over the positions of both kinds.
    warnings: list[str]

    def __fspath__(self) -> str:
        return self.output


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
    """Store the logprobs that a local model, or a server's URL, gives to `corpus` and to the built-in prompts."""
    refuse_any(
        (not corpus, "Name the text to record with --corpus."),
        (top is not None and not 1 <= top <= MOST_TOP, f"--top {top} must lie between 1 and {MOST_TOP}."),
        (not is_url(model) and (tokenizer or served_model), "--tokenizer and --served-model are for a URL."),
    )
    reading = ReadOptions(fields=fields, all_roles=all_roles, skip_bad_records=skip_bad_records, encoding=encoding)
    options = TextOptions(corpus, max_tokens, reading, prompts, new_tokens, always_built_in=True)
    server = Server(str(model), served_model) if is_url(model) else None
    if server and tokenizer is None:
        checkpoint = served_checkpoint(server, trust_remote_code)
    else:
        checkpoint = open_checkpoint(tokenizer or model, trust_remote_code)
    refuse_encoder_decoder(checkpoint)
    check_output_file(output, as_list(corpus), checkpoint.folder)

    if server:
        reference, warnings = record_server(server, checkpoint, options, top)
    else:
        reference, warnings = record_model(checkpoint, options, top, Placement.choose(device, dtype))
    return _write(reference, os.fspath(output), [*reference.text.warnings, *warnings])


def _write(reference: Reference, output: str, warnings: list[str]) -> RecordResult:
    assert isinstance(reference.scores, TopLogprobs)
    stored, top = reference.scores.top_ids.shape
    size = write_reference(reference, Path(output)) / stored
    if size > BUDGET:
        warnings = [*warnings, f"The text is mostly prompts, so a position takes {size:,.0f} bytes."]
    positions = int(reference.text.gated.sum())
    return RecordResult(output, reference.model, positions, stored - positions, top, size, warnings)
