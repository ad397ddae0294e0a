"""Runs a library function for a command, prints its result as text or as JSON, and chooses the exit code."""

import json
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

import typer

import logitsurgery
from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.io.outputs import check_output, descriptor_of
from logitsurgery.surgery.io.printable import printable
from logitsurgery.surgery.io.progress import stage, write_to

# Exit code 1 is a failed gate of `verify`, `evaluate` or `replay`, and nothing else.
BAD_INPUT = 2
UNEXPECTED_ERROR = 70  # EX_SOFTWARE in sysexits.h.
INTERRUPTED = 130

Check = Callable[..., object]
_NOT_ARGUMENTS = ("config", "as_json")
_OUTPUTS = ("output", "save_counts", "plot", "report", "save_missed")


def run(function: str, options: dict[str, Any], show: Callable[[Any], None], check: Check | None = None) -> Any:
    """Call `logitsurgery.<function>`. Options that were not given are left to the library's defaults.

    `check` is given the same arguments first. Importing the function takes seconds, which a typing error need not cost.
    """
    try:
        return _run(function, options, show, check)
    except KeyboardInterrupt:
        code, message = INTERRUPTED, "Interrupted."
    except (SurgeryError, OSError) as error:
        code, message = BAD_INPUT, str(error)
    except BaseException as error:  # A panic in a Rust library is no Exception, nor is a stray sys.exit.
        code, message = UNEXPECTED_ERROR, report_crash(error)
    write_to(sys.stderr, printable(f"Error: {message}\n"))
    if options["as_json"]:
        write_to(sys.stdout, json.dumps({"error": message}) + "\n")
    raise typer.Exit(code)


def report_crash(error: BaseException) -> str:
    """Print the traceback, and return a line that says what it means."""
    write_to(sys.stderr, printable("".join(traceback.format_exception(error))))
    return f"logitsurgery did not expect this {type(error).__name__}: {error}. Please report it, with the traceback."


def _run(function: str, options: dict[str, Any], show: Callable[[Any], None], check: Check | None) -> Any:
    outputs = [options[name] for name in _OUTPUTS if options.get(name)]
    writes_to_stdout = any(descriptor_of(output) == 1 for output in outputs)
    if writes_to_stdout and options["as_json"]:
        raise SurgeryError("--json and an output can't share stdout. Name a file for the output.")
    for output in outputs if options.get("config") else ():
        check_output(output, [options["config"]])  # The recipe is the one input that the library never sees.

    arguments = {name: value for name, value in options.items() if value is not None and name not in _NOT_ARGUMENTS}
    if check:
        check(**arguments)
    with redirect_stdout(sys.stderr):  # Some libraries print.
        with stage("Importing torch and transformers"):
            command = getattr(logitsurgery, function)
        result = command(**arguments)
    for warning in getattr(result, "warnings", ()):
        write_to(sys.stderr, printable(f"Warning: {warning}\n"))
    if options["as_json"]:
        write_to(sys.stdout, json.dumps(asdict(result), allow_nan=False) + "\n")
    else:
        with redirect_stdout(sys.stderr if writes_to_stdout else sys.stdout):
            show(result)
    return result


def say(text: str = "", style: str | None = None) -> None:
    _print(printable(text), style=style, soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns are text, and the others are numbers."""
    from rich.table import Table

    shown = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        shown.add_column(printable(title), justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        shown.add_row(*map(printable, row))
    _print(shown)


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if abs(count) >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def _print(what: Any, **options: Any) -> None:
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)
    with console.capture() as captured:  # If rich did the writing, it would exit with 1 on a closed pipe.
        console.print(what, **options)
    write_to(sys.stdout, captured.get())
