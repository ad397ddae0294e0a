"""Reading users' small files, and writing outputs so that a failure leaves nothing half done."""

import errno
import fcntl
import glob
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.limits import (
    MAX_SMALL_FILE,
    load_json,
    read_limited,
)
from logitsurgery.surgery.io.outputs import descriptor_of, is_stream, refuse_existing


def read_json(path: Path) -> Any:
    """JSON in any Unicode encoding, with or without a byte-order mark."""
    try:
        return load_json(read_limited(path, MAX_SMALL_FILE), path)
    except OSError as error:
        raise SurgeryError(f"Can't read {path}: {error.strerror}.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise SurgeryError(f"{path} should hold a JSON object, but holds a {type(value).__name__}.")
    return value


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    with staged_file(path) as partial:
        partial.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8")


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Write to the yielded path. What it holds goes to `path` only if the block succeeds."""
    try:
        with _staged_for_stream(path) if is_stream(path) else _staged_beside(Path(os.path.realpath(path))) as partial:
            yield partial
    except OSError as error:
        raise SurgeryError(f"Can't write {path}: {error.strerror}.") from error


@contextmanager
def _staged_beside(target: Path) -> Iterator[Path]:
    if target.is_symlink():  # Its links have been followed, so they must run in a circle.
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    target.parent.mkdir(parents=True, exist_ok=True)
    for leftover in target.parent.glob(f".{glob.escape(target.name)}.*.partial"):
        with suppress(OSError), _opened(leftover) as handle:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Its writer holds this lock for as long as it lives.
            shutil.rmtree(leftover)
    with _own_folder_beside(target) as folder:
        partial = folder / target.name
        yield partial
        _sync(partial)
        partial.replace(target)
        _sync(target.parent)


@contextmanager
def _own_folder_beside(target: Path) -> Iterator[Path]:
    """A new, locked folder. Another writer may clear it before it is locked, and then a second one is made."""
    while True:
        with (
            tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as folder,
            ExitStack() as locks,
        ):
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(locks.enter_context(_opened(Path(folder))), fcntl.LOCK_EX)
            if os.path.isdir(folder):
                yield Path(folder)
                return


def _sync(path: Path) -> None:
    """Without this, a power cut could leave an output's name on the disk, and not its content."""
    with _opened(path) as handle:
        try:
            os.fsync(handle)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some file systems can't sync a folder.
                raise


@contextmanager
def _opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    handle = os.open(path, flags)
    try:
        yield handle
    finally:
        os.close(handle)


@contextmanager
def _staged_for_stream(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        partial = Path(folder, path.name)
        yield partial
        # Opening /dev/stdout anew would empty a file that the shell has opened for appending.
        descriptor = descriptor_of(path)
        with (
            suppress(BrokenPipeError),
            partial.open("rb") as content,
            open(path if descriptor is None else os.dup(descriptor), "wb") as stream,
        ):
            shutil.copyfileobj(content, stream)


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Fill the yielded folder; it is renamed to `path` only if the block succeeds. Clears what a killed run left."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.mkdir(parents=True, exist_ok=True)
        with _locked(partial, path):
            try:
                for leftover in partial.iterdir():
                    if leftover.is_dir():
                        shutil.rmtree(leftover)
                    else:
                        leftover.unlink()
                yield partial
                for written in (*partial.rglob("*"), partial):
                    _sync(written)
                refuse_existing(path)
                partial.rename(path)
                _sync(path.parent)
            except BaseException:
                shutil.rmtree(partial, ignore_errors=True)
                raise
    except OSError as error:
        raise SurgeryError(f"Can't write {path}: {error.strerror}. Nothing was kept.") from error


@contextmanager
def _locked(folder: Path, output: Path) -> Iterator[None]:
    with _opened(folder, os.O_RDONLY | os.O_NOFOLLOW) as handle:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise SurgeryError(f"Another process is writing {output}. Wait for it, or choose another -o.") from error
        except OSError:
            pass  # Some network file systems have no locks.
        yield
