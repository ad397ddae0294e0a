"""Which paths a command may write to. Every command asks here before it does any work."""

import os
from collections.abc import Iterable
from pathlib import Path

from logitsurgery.errors import SurgeryError

PathLike = str | os.PathLike[str]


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


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise SurgeryError(f"{path} already exists. Remove it, or choose another output with -o.")
