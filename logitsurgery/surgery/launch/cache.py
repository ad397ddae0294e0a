"""The folder of screens. Each is named after its head's bytes, so llama.cpp can never be given a stale one.

Reading a GGUF file takes seconds. So a note for each model lists its screens, and holds while its files are unchanged.
A wrong note can only delay a build, because the preloaded library works out the names for itself.
"""

import ctypes
import fcntl
import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.io.progress import announce
from logitsurgery.surgery.io.storage import write_json
from logitsurgery.surgery.launch.library import library_path, name_screen, screen_is_whole

VARIABLE = "LOGITSURGERY_CACHE"
_LIMIT = "LOGITSURGERY_CACHE_GB"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "logitsurgery")
    return Path(os.path.expanduser(os.environ.get(VARIABLE) or default)).absolute()


def screens_of(model: Path, cache: Path, ggml: str | None = None) -> list[Path]:
    """The screens of a model's heads, built if they are missing or damaged. `ggml` is for `expand_rows`."""
    note = _note_of(model, cache)
    if (screens := _noted_screens(note, cache)) is not None:
        return screens
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        with note.with_suffix(".lock").open("w") as lock:
            with suppress(OSError):  # Some network file systems have no locks. Both processes then build.
                fcntl.flock(lock, fcntl.LOCK_EX)
            screens = _noted_screens(note, cache)
            return _build_screens(model, note, cache, ggml) if screens is None else screens
    except OSError as error:
        raise SurgeryError(f"Can't write to {cache}: {error.strerror}. Name another folder in {VARIABLE}.") from error


def screens_built_apart(model: Path, cache: Path) -> list[Path]:
    """The same, built by another process. Short of memory, a library may end its process, and that can't be caught."""
    if (screens := _noted_screens(_note_of(model, cache), cache)) is not None:
        return screens
    command = [sys.executable, "-P", "-m", "logitsurgery.surgery.launch", str(model.absolute()), str(cache)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, errors="replace")
    except OSError as error:
        raise SurgeryError(f"The build did not start: {error.strerror}.") from error
    if (screens := _noted_screens(_note_of(model, cache), cache)) is None:
        raise SurgeryError(
            done.stdout.strip() or f"The build ended with status {done.returncode}. Memory may be short."
        )
    return screens


def _note_of(model: Path, cache: Path) -> Path:
    return cache / "models" / f"{hashlib.sha256(bytes(model.resolve())).hexdigest()}.json"


def _noted_screens(note: Path, cache: Path) -> list[Path] | None:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, ctypes.ArgumentError):
        noted = json.loads(note.read_bytes())
        is_current = all(_stamp(file) == stamp for file, stamp in noted["files"].items())
        if is_current and all(screen_is_whole(cache / name, *shape) for name, shape in noted["screens"].items()):
            return [cache / name for name in noted["screens"]]
    return None


def _stamp(file: str) -> list[int]:
    status = os.stat(file)
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _build_screens(path: Path, note: Path, cache: Path, ggml: str | None) -> list[Path]:
    limit = _limit()
    announce(f"logitsurgery: reading {path} to find or build its screen. Later starts skip this.")
    from logitsurgery.surgery.checkpoint.gguf_model import open_gguf, shape_of

    model = open_gguf(path)
    if not model.heads:
        raise SurgeryError(f"{path} has no output head.")
    # Another version of the library may name its screens differently.
    files = {file: _stamp(file) for file in (*(str(part.absolute()) for part in model.parts), str(library_path()))}
    screens = {}
    for head in model.heads:
        name = name_screen(head)
        screens[name] = shape_of(head)
        if not screen_is_whole(cache / name, *screens[name]):
            from logitsurgery.surgery.launch.screen_file import write_screen

            write_screen(head, cache / name, ggml)
    write_json(note, {"files": files, "screens": screens})
    _drop_oldest(cache, limit, spared=screens.keys())
    return [cache / name for name in screens]


def _limit() -> float:
    """In bytes."""
    text = os.environ.get(_LIMIT) or "4"
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise SurgeryError(f"{_LIMIT} is {text!r}. Give a number of gigabytes, such as 4.")


def _drop_oldest(cache: Path, limit: float, spared: Collection[str]) -> None:
    """The library renews a screen's time when it reads it. It keeps a copy, so a running server loses nothing."""
    screens = {}
    for path in cache.glob("[0-9a-f]" * 64 + ".screen"):
        with suppress(OSError):  # Another build may be dropping it.
            screens[path] = path.stat()
    size = sum(status.st_size for status in screens.values())
    for path in sorted(screens, key=lambda path: screens[path].st_mtime_ns):
        if size > limit and path.name not in spared:
            size -= screens[path].st_size
            with suppress(OSError):
                path.unlink()
