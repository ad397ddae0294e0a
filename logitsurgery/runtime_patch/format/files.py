"""Finds a checkpoint's files from inside an engine, for a folder or a Hub id."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from torch import Tensor

from logitsurgery.errors import SurgeryError

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"


def stays_inside(name: str) -> bool:
    """Whether a file name taken from a checkpoint points into that checkpoint's folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    return not path.is_absolute() and ".." not in path.parts


def reads_index(has_file: Callable[[str], object]) -> bool:
    """Whether a checkpoint's weights are the files that its index names. As in transformers, a single file wins."""
    return not has_file(SINGLE) and bool(has_file(INDEX))


@dataclass(frozen=True)
class ModelFiles:
    model: str
    revision: str | None = None
    cache_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    subfolder: str = ""

    def find(self, name: str) -> Path | None:
        if not stays_inside(name):
            raise SurgeryError(f"{self.model} names the file {name!r}, which lies outside its folder.")
        try:
            return self._fetch(name)
        except OSError:
            return None

    def need(self, name: str) -> Path:
        path = self.find(name)
        if path is not None:
            return path
        if Path(self.model).is_dir():
            raise SurgeryError(f"{self.model} lacks {name}. Copy the whole checkpoint folder, subfolders included.")
        try:
            return self._fetch(name)
        except OSError as error:
            raise SurgeryError(f"Can't get {name} of {self.model}: {error}") from error

    def _fetch(self, name: str) -> Path:
        # Every engine that we adapt reaches the Hub through transformers. The head's arithmetic does not need it.
        from transformers.utils import cached_file

        access = {"revision": self.revision, "cache_dir": self.cache_dir, "token": self.token}
        found = cached_file(self.model, name, subfolder=self.subfolder, **access)
        if found is None:
            raise FileNotFoundError(name)
        return Path(found)

    def first_rows(self, module: str, count: int) -> tuple[int, Tensor] | None:
        """The number of rows of the stored weight whose module ends in this name, and the first `count` of them."""
        from safetensors import safe_open

        endings = (f"{module}.weight", f"{module}.weight_packed")
        weights_files = [SINGLE]
        if reads_index(self.find):
            weight_map = json.loads(self.need(INDEX).read_bytes())["weight_map"]
            weights_files = [file for name, file in weight_map.items() if name.endswith(endings)]
        for path in filter(None, map(self.find, weights_files)):
            with safe_open(path, "pt") as tensors:
                for name in filter(lambda name: name.endswith(endings), tensors.keys()):
                    stored = tensors.get_slice(name)
                    rows = int(stored.get_shape()[0])
                    return rows, stored[: min(count, rows)]
        return None
