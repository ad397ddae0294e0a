"""Runs a library function for a command, and prints its result as text or as JSON."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

import typer

import logitsurgery
from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.io.printable import printable

_NOT_ARGUMENTS = ("context", "config", "as_json")


def run(function: str, options: dict[str, Any], show: Callable[[Any], None]) -> Any:
    """Options that were not given are left to the library's defaults. Bad input exits 2."""
    arguments = {name: value for name, value in options.items() if value is not None and name not in _NOT_ARGUMENTS}
    try:
        with redirect_stdout(sys.stderr):  # some libraries print
            result = getattr(logitsurgery, function)(**arguments)
    except (SurgeryError, OSError) as error:
        typer.echo(printable(f"Error: {error}"), err=True)
        if options["as_json"]:
            print(json.dumps({"error": str(error)}))
        raise typer.Exit(2) from None
    for warning in getattr(result, "warnings", ()):
        typer.echo(printable(f"Warning: {warning}"), err=True)
    if options["as_json"]:
        print(json.dumps(asdict(result), allow_nan=False))
    else:
        show(result)
    return result


def say(text: str = "", style: str | None = None) -> None:
    _console().print(printable(text), style=style, soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns are text, and the others are numbers."""
    from rich.table import Table

    grid = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        grid.add_column(printable(title), justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        grid.add_row(*map(printable, row))
    _console().print(grid)


def size(count: float) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if abs(count) >= pair[1]), ("kB", 1e3))
    return f"{count / scale:.1f} {unit}"


def _console() -> Any:
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)
