"""Reading users' small files, and writing outputs so that a failure leaves nothing half done."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.io.outputs import refuse_existing

PathLike = str | os.PathLike[str]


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
    """Write to the yielded path; it replaces `path` only if the block succeeds."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise SurgeryError(f"Can't write {path}: {error.strerror}.") from error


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
