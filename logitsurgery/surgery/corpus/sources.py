"""What `--corpus` names (a file, folder, glob, saved or Hub data set, or standard input) -> its records."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError, first_line
from logitsurgery.surgery.corpus import columnar
from logitsurgery.surgery.corpus.files import read_records
from logitsurgery.surgery.corpus.records import IsField, within_limit
from logitsurgery.surgery.corpus.text import STDIN, UNMARKED_UTF16, BinaryFile, open_text

_HUB = re.compile(r"hf:(?P<id>[\w.-]+/[\w.-]+)(?::(?P<config>[\w.-]*))?(?::(?P<split>[\w.-]+))?")


@dataclass(frozen=True)
class CorpusSource:
    name: str  # What the user typed.
    location: str  # The name, in a form that works from any directory.
    paths: tuple[Path, ...] = ()  # Empty for a Hub data set.
    left_out: tuple[Path, ...] = ()  # The files of a folder that hold no text.
    is_folder: bool = False  # True for a folder or a glob.

    def records(self, encoding: str | None, is_field: IsField) -> Iterator[tuple[str, int, Any]]:
        """Yields (file, line or row number, record)."""
        if not self.paths:
            yield from _data_set(self.name, self._stream_from_hub)
        for path in self.paths:
            if path.is_dir():
                yield from _data_set(str(path), partial(_load_saved, path))
            else:
                name = "standard input" if path == STDIN else str(path)
                records = read_records(path, encoding, is_field, in_folder=self.is_folder)
                yield from ((name, line, record) for line, record in records)

    def _stream_from_hub(self) -> Any:
        import datasets

        spec = _HUB.fullmatch(self.location)
        assert spec is not None
        return datasets.load_dataset(spec["id"], spec["config"] or None, split=spec["split"], streaming=True)


def find_source(spec: str | os.PathLike[str], encoding: str | None = None) -> CorpusSource:
    name = os.fspath(spec)
    if name == "-":
        return CorpusSource(name, name, (STDIN,))
    path = Path(os.path.expanduser(name)).absolute()
    if name and path.exists() and not path.is_dir():
        return CorpusSource(name, str(path), (Path(os.path.expanduser(name)),))
    matches = [path] if name and path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if name and matches:
        visited: set[Path] = set()
        found = list(dict.fromkeys(file for match in matches for file in _expand(match, visited)))
        left_out = {file for file in found if not _holds_text(file, encoding)}
        if len(left_out) == len(found):
            raise SurgeryError(f"{name} holds no text or data file. {UNMARKED_UTF16}")
        paths = tuple(file for file in found if file not in left_out)
        return CorpusSource(name, str(path), paths, tuple(sorted(left_out)), is_folder=True)
    if _HUB.fullmatch(name):
        return CorpusSource(name, name)
    raise SurgeryError(f"There is no file or folder {name}. A Hub data set is written hf:owner/name[:config[:split]].")


def _expand(path: Path, visited: set[Path]) -> Iterator[Path]:
    """The files under a path. Links are followed, and `visited` keeps a folder from being read twice."""
    if not path.is_dir() or _is_saved_data_set(path):
        yield path
        return
    if path.resolve() in visited:
        return
    visited.add(path.resolve())
    for child in sorted(path.iterdir()):
        if not child.name.startswith(".") and child.name != "__pycache__":
            yield from _expand(child, visited)


def _is_saved_data_set(folder: Path) -> bool:
    has_one_split = (folder / "state.json").exists() and (folder / "dataset_info.json").exists()
    return has_one_split or (folder / "dataset_dict.json").exists()


def _holds_text(path: Path, encoding: str | None) -> bool:
    if not path.is_file():  # A folder here is a saved data set. Anything else is a broken link, a pipe or a device.
        return path.is_dir()
    if path.suffix.lower() in columnar.SUFFIXES:
        return True
    try:
        with open_text(path, encoding):
            return True
    except BinaryFile:
        return False


def _load_saved(path: Path) -> Any:
    import datasets

    return datasets.load_from_disk(str(path))


def _splits(loaded: Any) -> list[Any]:
    """The `train` split of a data set, or all its splits if there is no `train`."""
    if not isinstance(loaded, dict):
        return [loaded]
    return [loaded["train"]] if "train" in loaded else list(loaded.values())


def _data_set(name: str, load: Callable[[], Any]) -> Iterator[tuple[str, int, Any]]:
    try:
        for split in _splits(load()):
            yield from ((name, row, within_limit(record)) for row, record in enumerate(split, 1))
    except Exception as error:  # datasets passes on whatever its file systems and parsers raise.
        raise SurgeryError(f"Can't read the data set {name}: {first_line(error)}") from error
