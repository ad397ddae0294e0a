import os
import shutil
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from logitsurgery.cli import options, output
from logitsurgery.surgery.io.progress import write_to

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.run import RunResult


def run(
    command: Annotated[list[str] | None, Argument(metavar="-- COMMAND...", help="What starts the engine.")] = None,
    models: Annotated[
        list[str] | None, Option("--model", metavar="GGUF", help="A file or an Ollama model to prepare. Repeats.")
    ] = None,
    print_env: Annotated[bool, Option("--print-env", help="Print the variables, and start nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Start llama.cpp, Ollama, llama-cpp-python, vLLM or SGLang with rescue on."""
    only_prints = print_env or as_json
    if not (command or models or only_prints):
        raise BadParameter("Give a command, such as: logitsurgery run -- llama-server -m model.gguf")
    if command and not only_prints and shutil.which(command[0]) is None:
        raise BadParameter(f"Can't run {command[0]}: it is not on PATH, or is not executable.")
    show = _show_variables if print_env else (lambda _: None) if command else _show_screens
    result = output.run("prepare_run", {"command": command, "models": models, "as_json": as_json}, show)
    if command and not only_prints:
        _become(command, result.variables)


def _show_variables(result: "RunResult") -> None:
    write_to(sys.stdout, "".join(f"{name}={value}\n" for name, value in result.variables.items()))


def _show_screens(result: "RunResult") -> None:
    for screen in result.screens:
        output.say(f"The screen is in {screen} ({output.size(os.path.getsize(screen))}).")


def _starting_environment() -> dict[str, str]:
    """Python and its libraries set variables for themselves, such as LC_CTYPE, which the command must not inherit."""
    if sys.platform != "linux":
        return dict(os.environ)
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry[1:])


def _become(command: list[str], variables: dict[str, str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, _starting_environment() | variables)
    except OSError as error:
        write_to(sys.stderr, f"Error: Can't run {command[0]}: {error.strerror}.\n")
        raise Exit(output.BAD_INPUT) from error
