"""Which paths a command may write to. Every command asks here before it does any work.

An output never overwrites an input or a model's own file, and never lands in the source model or in the Hub cache. A
link is followed, so it is the place that it leads to that must pass. A stream, such as /dev/stdout or a named pipe, is
written into.
"""

import glob
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.options.fields import PathLike

Inputs = Iterable[PathLike | None]

_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin", "consolidated*", "adapter_model.*", "*.gguf")
# Engines load files of these names, so a new one would change a checkpoint too.
_LOADED = (*_WEIGHTS, "*config.json", "tokenizer*", "added_tokens.json", "chat_template*", "vocab.json", "merges.txt")
_OWN = (*_LOADED, "keepset.json", "trim_map.json", "README*", "LICENSE*", "*.py", "*.model", "rescue.safetensors")


def check_output_file(path: PathLike | None, inputs: Inputs, model: PathLike | None = None) -> None:
    """`inputs` are files, folders or globs that the command reads, and its other outputs. "-" is standard input."""
    if path is None:
        return
    if os.path.isdir(path):
        raise SurgeryError(f"The output {path} is a folder. Name a file.")
    if os.path.exists(path) and not os.path.isfile(path) and not is_stream(path):
        raise SurgeryError(f"The output {path} is a disk or a socket. Name a file.")
    check_output(path, inputs, model)


def check_output(path: PathLike | None, inputs: Inputs, model: PathLike | None = None) -> None:
    """The same, for an output that may be a folder."""
    if path is None or (os.path.exists(path) and stat.S_ISCHR(os.stat(path).st_mode)):
        return  # /dev/null and terminals hold nothing that could be lost.
    target = Path(os.path.realpath(path))
    if any(_would_overwrite(target, one) for one in inputs if one is not None):
        raise SurgeryError(f"The output {path} is also an input. Choose another name.")
    # In the Hub cache a model's files are links that lead out of its folder, so the link's own place matters too.
    for place in (Path(os.path.realpath(Path(path).parent), Path(path).name), target):
        folder = _model_folder_around(place, model)
        if folder:
            raise SurgeryError(
                f"The output {path} lies in the model {folder}, whose files are never written to. Name another place."
            )
        if in_hub_cache(place):
            raise SurgeryError(
                f"The output {path} lies in the Hub cache, which is never written to. Name another place."
            )
    if not is_stream(path):
        check_writable(target)


def check_writable(path: Path) -> None:
    """So that a long run does not end by losing its result."""
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise SurgeryError(f"Can't write {path}: {folder} is {'not writable' if folder.is_dir() else 'no folder'}.")


def refuse_existing(path: Path) -> None:
    if is_stream(path):
        raise SurgeryError(f"A folder can't be written to {path}. Name a new folder with -o, or pass --dry-run.")
    if os.path.lexists(path):
        raise SurgeryError(f"{path} already exists. Remove it, or choose another output with -o.")


def is_stream(path: PathLike) -> bool:
    """Whether a path is written into, and never replaced: a terminal, a pipe, /dev/null, or an open descriptor."""
    if not os.path.exists(path):
        return False
    mode = os.stat(path).st_mode
    return stat.S_ISCHR(mode) or stat.S_ISFIFO(mode) or descriptor_of(path) is not None


def descriptor_of(path: PathLike) -> int | None:
    """The number of the open file that a path such as /dev/stdout stands for."""
    name = Path(os.path.abspath(path))
    if str(name.parent) in ("/dev/fd", "/proc/self/fd") and name.name.isdecimal():
        return int(name.name)
    return {"/dev/stdout": 1, "/dev/stderr": 2}.get(str(name))


def _would_overwrite(target: Path, read: PathLike) -> bool:
    name = "/dev/stdin" if os.fspath(read) == "-" else os.path.expanduser(read)
    matches = [name] if os.path.lexists(name) else [name, *glob.glob(name, recursive=True)]
    for match in matches:
        if Path(os.path.realpath(match)) == target:
            return True
        if target.is_file() and os.path.exists(match):
            is_in_folder = os.path.isdir(match) and target.is_relative_to(os.path.realpath(match))
            if is_in_folder or target.samefile(match):
                return True
    return False


def _model_folder_around(place: Path, model: PathLike | None) -> Path | None:
    """The command's source model, or another model that `place` is a file of. Other checkpoints may get new files."""
    is_models_own = any(map(place.match, _OWN if os.path.lexists(place) else _LOADED))
    named = Path(os.path.realpath(os.path.expanduser(model))) if model is not None else None
    for folder in (place, *place.parents):
        has_config = os.path.isfile(folder / "config.json") or os.path.isfile(folder / "adapter_config.json")
        if folder == named and os.path.isdir(folder):
            return folder
        if is_models_own and has_config and any(next(folder.glob(pattern), None) for pattern in _WEIGHTS):
            return folder
    return None


def in_hub_cache(place: Path) -> bool:
    from huggingface_hub.constants import HF_HUB_CACHE

    # A cache may also lie anywhere else, where the names of its folders give it away.
    in_repository = any(
        folder.name.startswith(("models--", "datasets--")) and os.path.isdir(folder / "snapshots")
        for folder in place.parents
    )
    return in_repository or place.is_relative_to(os.path.realpath(HF_HUB_CACHE))
