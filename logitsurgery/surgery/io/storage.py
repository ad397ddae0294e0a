"""Reading users' small files, and writing outputs so that a failure leaves nothing half done."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError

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


def check_output(path: PathLike | None, inputs: Iterable[PathLike | None], model: PathLike | None = None) -> None:
    """Refuse, before any work, an output that would overwrite an input or land in the source model."""
    if path is None:
        return
    target = Path(path).resolve()
    if any(source is not None and Path(source).resolve() == target for source in inputs):
        raise SurgeryError(f"The output {path} is also an input. Choose another name.")
    if model is not None and Path(model).is_dir():
        # The parent too: in a Hub cache the files are links that lead out of the folder.
        places = (target, Path(path).absolute().parent.resolve())
        if any(place.is_relative_to(Path(model).resolve()) for place in places):
            raise SurgeryError(f"The output {path} lies in the model {model}, which is never written to. Use -o.")


def check_output_file(path: PathLike | None, inputs: Iterable[PathLike | None], model: PathLike | None = None) -> None:
    check_output(path, inputs, model)
    if path is not None and Path(path).is_dir():
        raise SurgeryError(f"The output {path} is a folder. Name a file.")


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


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise SurgeryError(f"{path} already exists. Remove it, or choose another output with -o.")


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Fill the yielded folder; it is renamed to `path` only if the block succeeds. Clears what a killed run left."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.mkdir(parents=True, exist_ok=True)
        with _locked(partial, path):
            try:
                for leftover in partial.iterdir():
                    shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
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
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(handle)
