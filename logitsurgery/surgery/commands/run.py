"""`run`: the variables that turn rescue on for any engine, and the screens that llama.cpp needs beforehand."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.heads.switch import SWITCH, switched_off
from logitsurgery.surgery.io.paths import starts_as_gguf
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.launch import cache
from logitsurgery.surgery.launch.library import library_path, why_unusable
from logitsurgery.surgery.launch.ollama import ollama_blob
from logitsurgery.surgery.launch.programs import why_closed
from logitsurgery.surgery.options.fields import PathLike

# How llama.cpp is told its model and its draft model.
_MODEL_FLAGS = ("-m", "--model", "-md", "--model-draft", "--spec-draft-model")
_MODEL_VARIABLES = ("LLAMA_ARG_MODEL", "LLAMA_ARG_SPEC_DRAFT_MODEL")


@dataclass(frozen=True)
class RunResult(Readable):
    variables: dict[str, str]  # Add these to the command's environment.
    screens: list[str]  # The files that hold the screens of the command's GGUF models.
    warnings: list[str]


def prepare_run(command: Sequence[str] = (), *, models: Sequence[PathLike] = ()) -> RunResult:
    """Build the screens of the GGUF files in `command`, and of `models`, which may be Ollama's. Runs no command.

    A fault in one of `models` is raised. A fault in a file that `command` names is only a warning, and is left for the
    engine to report.
    """
    if isinstance(command, str) or isinstance(models, str | os.PathLike):
        raise SurgeryError("Give the command as a list of words, and the models as a list of files.")
    if command and (cause := switched_off()):
        return RunResult({SWITCH: "0"}, [], [f"Rescue stays off, because {cause}."])
    variables, folder = {SWITCH: "1"}, cache.cache_folder()
    named = _models_in(command)
    if obstacle := why_unusable():
        if models:
            raise SurgeryError(f"No screen can be built for llama.cpp, because {obstacle}.")
        may_be_llama_cpp = not command or named or "llama" in Path(command[0]).name
        return RunResult(variables, [], [f"llama.cpp runs as stock, because {obstacle}."] if may_be_llama_cpp else [])

    screens: list[Path] = []
    warnings: list[str] = []
    for model in models:
        screens += cache.screens_of(ollama_blob(os.fspath(model)) or Path(os.path.expanduser(model)), folder)
    if command and (cause := why_closed(command[0])):
        named, warnings = [], [f"{command[0]} runs as stock, because {cause}."]
    for path in named:
        try:
            screens += cache.screens_built_apart(path, folder)
        except SurgeryError as error:
            warnings.append(f"No screen was built for {path}. {error}")
    # The dynamic loader splits LD_PRELOAD at colons and at spaces.
    preloaded = [*os.environ.get("LD_PRELOAD", "").replace(":", " ").split(), str(library_path())]
    variables |= {
        cache.VARIABLE: str(folder),
        "LOGITSURGERY_PYTHON": sys.executable,
        "LD_PRELOAD": ":".join(dict.fromkeys(preloaded)),
    }
    return RunResult(variables, list(dict.fromkeys(map(str, screens))), warnings)


def _models_in(command: Sequence[str]) -> list[Path]:
    """`-m` names a module to Python, and `--model` a folder to vLLM, so only GGUF files count."""
    names = [value for flag, value in pairwise(command) if flag.replace("_", "-") in _MODEL_FLAGS]
    names += [os.environ.get(variable, "") for variable in _MODEL_VARIABLES]
    return [Path(name) for name in dict.fromkeys(names) if starts_as_gguf(name)]
