"""Reading users' small files, and writing outputs so that a failure leaves nothing half done."""

import errno
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.io.outputs import descriptor_of, is_stream, refuse_existing


def read_json(path: Path) -> Any:
    """JSON in any Unicode encoding, with or without a byte-order mark."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise SurgeryError(f"Can't read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise SurgeryError(f"{path} is not valid JSON: {error}.") from error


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
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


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
                refuse_existing(path)
                partial.rename(path)
            except BaseException:
                shutil.rmtree(partial, ignore_errors=True)
                raise
    except OSError as error:
        raise SurgeryError(f"Can't write {path}: {error.strerror}. Nothing was kept.") from error


@contextmanager
def _locked(folder: Path, output: Path) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise SurgeryError(f"Another process is writing {output}. Wait for it, or choose another -o.") from error
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(handle)
