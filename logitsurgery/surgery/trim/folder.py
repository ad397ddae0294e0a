"""Works out a trimmed folder's files and tensors, and tests its config and its tokenizer. Nothing is written yet."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.folder import Checkpoint, open_checkpoint
from logitsurgery.surgery.checkpoint.layout import HEAD_NAMES
from logitsurgery.surgery.checkpoint.saving import Tensors
from logitsurgery.surgery.checkpoint.stored_head import StoredHead
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary
from logitsurgery.surgery.io.progress import stage
from logitsurgery.surgery.io.storage import write_json
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.trim.side_files import SideFiles, refuse_ids_in_code, trimmed_side_files
from logitsurgery.surgery.trim.tensors import built_class, sliced, token_tables
from logitsurgery.surgery.trim.tokenizer import check_tokenizer


@dataclass(frozen=True)
class TrimmedFolder:
    side_files: SideFiles
    tables: list[StoredHead]  # The source's modules that have a row for each token.
    tensors: Tensors  # The sliced tensors that replace the tables' own.
    fingerprint: str  # The new tokenizer's fingerprint.

    @property
    def added_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values()) - sum(table.nbytes for table in self.tables)

    @property
    def head(self) -> StoredHead:
        """The source's stored head, or else its tied embedding. The shortest name wins over an MTP layer's head."""
        by_name = sorted(self.tables, key=lambda table: len(table.layout.head))
        return next((table for table in by_name if table.layout.head.rpartition(".")[2] in HEAD_NAMES), by_name[0])


@stage("Working out the trimmed files")
def trim_folder(checkpoint: Checkpoint, vocabulary: Vocabulary, ids: IdMap) -> TrimmedFolder:
    if checkpoint.setting("norm_head"):
        raise SurgeryError(f"Can't trim {checkpoint.name}: with norm_head, engines normalise its head over all rows.")
    refuse_ids_in_code(checkpoint, built_class(checkpoint), vocabulary, ids)
    side_files = trimmed_side_files(checkpoint, vocabulary, ids)
    with _without_weights(checkpoint, side_files) as trial:
        tables, trimmed = token_tables(checkpoint, trial, ids), load_vocabulary(trial)
        check_tokenizer(vocabulary, trimmed, ids)
    if not tables:
        raise SurgeryError(f"Can't trim {checkpoint.name}: it stores no embedding with a row for each token.")
    return TrimmedFolder(side_files, tables, sliced(tables, ids), trimmed.fingerprint)


@contextmanager
def _without_weights(source: Checkpoint, side_files: SideFiles) -> Iterator[Checkpoint]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name in side_files.copied:
            if name.endswith((".json", ".py", ".jinja")):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source.folder / name, folder / name)
        for name, content in side_files.rewritten.items():
            (folder / name).write_bytes(content)
        write_json(folder / "config.json", side_files.config)
        yield replace(open_checkpoint(folder, source.trust_remote_code), name=f"the trimmed {source.name}")
