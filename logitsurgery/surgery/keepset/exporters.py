"""Writes keepsets in other tools' formats. To add a format, add an entry to `EXPORTERS`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.keepset import Keepset
from logitsurgery.surgery.io.outputs import is_stream
from logitsurgery.surgery.io.storage import staged_file, write_json


@dataclass(frozen=True)
class Exporter:
    files: Callable[[Path], list[Path]]  # Turns what `-o` names into the files to write.
    write: Callable[[Keepset, Path], None]  # Writes one of them.
    needs_vocab_size: bool


def _one_file(output: Path) -> list[Path]:
    return [output]


def _rtp_llm_file(output: Path) -> list[Path]:
    return [output / "output_tokens.json" if output.is_dir() else output]


def _draft_map_files(output: Path) -> list[Path]:
    """One file of both maps, or a folder with a file for each, as speculators reads them."""
    if output.suffix in (".pt", ".pth", ".safetensors") or is_stream(output):
        return [output]
    if output.suffix == ".npy":
        raise SurgeryError(
            f"{output} could hold only one of d2t and t2d. Name a folder, or a .pt or .safetensors file."
        )
    return [output / "d2t.npy", output / "t2d.npy"]


def _write_token_map(keepset: Keepset, path: Path) -> None:
    with staged_file(path) as partial, partial.open("wb") as file:
        torch.save(list(keepset.keep_ids), file)


def _write_rtp_llm(keepset: Keepset, path: Path) -> None:
    write_json(path, list(keepset.keep_ids), indent=None)


def _write_pck04(keepset: Keepset, path: Path) -> None:
    write_json(path, {"keep_ids": list(keepset.keep_ids), "full_vocab": keepset.full_vocab}, indent=None)


def _write_draft_maps(keepset: Keepset, path: Path) -> None:
    """`d2t` holds each row's token id minus the row number, and `t2d` marks the kept tokens."""
    assert keepset.full_vocab is not None
    ids = torch.tensor(keepset.keep_ids)
    maps = {
        "d2t": ids - torch.arange(len(ids)),
        "t2d": torch.zeros(keepset.full_vocab, dtype=torch.bool).index_fill(0, ids, True),
    }
    with staged_file(path) as partial, partial.open("wb") as file:
        if path.suffix == ".npy":
            np.save(file, maps[path.stem].numpy())
        elif path.suffix == ".safetensors":
            file.write(save(maps))
        else:
            torch.save(maps, file)


_TOKEN_MAP = Exporter(_one_file, _write_token_map, needs_vocab_size=False)
_DRAFT_MAPS = Exporter(_draft_map_files, _write_draft_maps, needs_vocab_size=True)
EXPORTERS = {
    "sglang": _TOKEN_MAP,
    "fr-spec": _TOKEN_MAP,
    "eagle3": _DRAFT_MAPS,
    "speculators": _DRAFT_MAPS,
    "rtp-llm": Exporter(_rtp_llm_file, _write_rtp_llm, needs_vocab_size=False),
    "pck04": Exporter(_one_file, _write_pck04, needs_vocab_size=True),
}
