from typing import TYPE_CHECKING

import typer

from logitsurgery.cli.options import Given, flags_from
from logitsurgery.cli.output import run, say
from logitsurgery.surgery.options.making import ExportOptions

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.export import ExportResult


@flags_from(ExportOptions)
def export(_: typer.Context, given: Given) -> None:
    """Write a keepset in another tool's format."""
    run("export", given, _show)


def _show(result: "ExportResult") -> None:
    say(f"Wrote {' and '.join(result.files)}: {result.kept:,} tokens.", "bold")
