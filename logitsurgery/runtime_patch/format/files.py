"""Finds a checkpoint's files from inside an engine, for a folder or a Hub id."""

import json
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from logitsurgery.errors import SurgeryError

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"


def stays_inside(name: str) -> bool:
    """Whether a file name taken from a checkpoint points into that checkpoint's folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    return not path.is_absolute() and ".." not in path.parts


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
        # Every engine that we adapt reaches the Hub through transformers. The head's arithmetic does not need it.
        from transformers.utils import cached_file

        try:
            found = cached_file(
                self.model,
                name,
                revision=self.revision,
                cache_dir=self.cache_dir,
                token=self.token,
                subfolder=self.subfolder,
            )
        except OSError:
            return None
        return Path(found) if found else None

    def need(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise SurgeryError(f"{self.model} lacks {name}. Copy the whole checkpoint folder, subfolders included.")
        return path

    def stored_rows(self, module: str) -> int | None:
        """The rows of the stored weight whose module ends in this name, if there is one."""
        from safetensors import safe_open

        endings = (f"{module}.weight", f"{module}.weight_packed")
        shards = [SINGLE]
        if index := self.find(INDEX):
            weight_map = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
            shards = [shard for name, shard in weight_map.items() if name.endswith(endings)]
        for path in filter(None, map(self.find, shards)):
            with safe_open(path, "pt") as tensors:
                for name in filter(lambda name: name.endswith(endings), tensors.keys()):
                    return int(tensors.get_slice(name).get_shape()[0])
        return None
