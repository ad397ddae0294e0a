"""`record`: store what the original model says about some text, so that later runs of `verify` need not load it."""

import os
from dataclasses import dataclass
from pathlib import Path

from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.layout import refuse_encoder_decoder
from logitsurgery.surgery.corpus.corpus import as_list
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.inference.runner import Placement
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.outputs import check_output_file
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.options.fields import is_url, part_of, takes
from logitsurgery.surgery.options.measuring import RecordOptions
from logitsurgery.surgery.scoring.reference import Reference, write_reference
from logitsurgery.surgery.scoring.scores import TopLogprobs
from logitsurgery.surgery.scoring.texts import TextOptions
from logitsurgery.surgery.verify.checks.served import served_checkpoint
from logitsurgery.surgery.verify.runs.recording import BUDGET, record_model, record_server


@dataclass(frozen=True)
class RecordResult(Readable):
    output: str
    model: str
    positions: int  # The number of positions in the corpus.
    built_in_positions: int
    top: int
    bytes_per_position: float  # The mean over the positions of both kinds.
    warnings: list[str]

    def __fspath__(self) -> str:
        return self.output


@takes(RecordOptions)
def record(options: RecordOptions) -> RecordResult:
    """Store the logprobs that a local model, or a server's URL, gives to `corpus` and to the built-in prompts."""
    text = part_of(options, TextOptions, reading=part_of(options, ReadOptions), always_built_in=True)
    server = Server(str(options.model), options.served_model) if is_url(options.model) else None
    if server and options.tokenizer is None:
        checkpoint = served_checkpoint(server, options.trust_remote_code)
    else:
        checkpoint = open_checkpoint(options.tokenizer or options.model, options.trust_remote_code)
    refuse_encoder_decoder(checkpoint)
    check_output_file(options.output, as_list(options.corpus), checkpoint.folder)

    if server:
        reference, warnings = record_server(server, checkpoint, text, options.top)
    else:
        reference, warnings = record_model(
            checkpoint, text, options.top, Placement.choose(options.device, options.dtype)
        )
    return _write(reference, os.fspath(options.output), [*reference.text.warnings, *warnings])


def _write(reference: Reference, output: str, warnings: list[str]) -> RecordResult:
    assert isinstance(reference.scores, TopLogprobs)
    stored, top = reference.scores.top_ids.shape
    size = write_reference(reference, Path(output)) / stored
    if size > BUDGET:
        warnings = [*warnings, f"The text is mostly prompts, so a position takes {size:,.0f} bytes."]
    positions = int(reference.text.gated.sum())
    return RecordResult(output, reference.model, positions, stored - positions, top, size, warnings)
