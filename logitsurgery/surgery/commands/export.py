"""`export`: write a keepset in another tool's format."""

import os
from dataclasses import dataclass
from pathlib import Path

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset_files import files_read, read_keepset
from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.io.outputs import check_output_file
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.keepset.exporters import EXPORTERS
from logitsurgery.surgery.options.fields import takes
from logitsurgery.surgery.options.making import ExportOptions


@dataclass(frozen=True)
class ExportResult(Readable):
    format: str
    kept: int
    full_vocab: int | None
    files: list[str]


@takes(ExportOptions)
def export(options: ExportOptions) -> ExportResult:
    """Write a keepset in another tool's format. `model` gives the vocabulary where the keepset does not."""
    if options.format not in EXPORTERS:
        raise SurgeryError(f"--format {options.format} is unknown. Use one of {', '.join(EXPORTERS)}.")
    exporter, keepset = EXPORTERS[options.format], os.fspath(options.keepset)
    files = exporter.files(Path(options.output))
    for file in files:
        check_output_file(file, files_read(keepset), options.model)

    vocabulary = (
        load_vocabulary(open_checkpoint(options.model, options.trust_remote_code))
        if options.model is not None
        else None
    )
    kept = read_keepset(keepset, vocabulary.size if vocabulary else None, vocabulary)
    if exporter.needs_vocab_size and kept.full_vocab is None:
        raise SurgeryError(
            f"{keepset} does not give the vocabulary's size, which {options.format} needs. Pass --model."
        )

    for file in files:
        exporter.write(kept, file)
    return ExportResult(options.format, len(kept.keep_ids), kept.full_vocab, [str(file) for file in files])
