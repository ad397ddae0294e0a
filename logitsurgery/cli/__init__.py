"""The command line. Each command reads its options, calls the library and shows the result.

Nothing here imports torch or transformers until a command runs, so that `--help` is quick.
"""

import os
import sys
from typing import Annotated

import typer

from logitsurgery import __version__
from logitsurgery.cli import (
    bench,
    build_keepset,
    compare,
    evaluate,
    export,
    inspect,
    prune,
    record,
    replay,
    run,
    verify,
)
from logitsurgery.cli.output import BAD_INPUT, UNEXPECTED_ERROR, report_crash
from logitsurgery.surgery.commands.version import describe_environment

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
# Everything from COMMAND on is the command's, even without the two dashes.
app.command(context_settings={"allow_interspersed_args": False})(run.run)
for _command in (
    inspect.inspect,
    compare.compare,
    build_keepset.build_keepset,
    prune.prune,
    record.record,
    verify.verify,
    replay.replay,
    evaluate.evaluate,
    export.export,
    bench.bench,
):
    app.command()(_command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"logitsurgery {__version__}")
        for line in describe_environment():
            typer.echo(line)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show what a bug report needs.")
    ] = False,
) -> None:
    """Make LLM decoding faster by shrinking the output head.

    Start with compare, which prints the commands to run next. Exit 0: done. 1: a gate failed. 2: bad input.
    70: an unexpected error. 130: interrupted.
    """


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not os.isatty(2):
        os.environ.setdefault("TQDM_DISABLE", "1")
    try:
        app(prog_name="logitsurgery")
    except SystemExit as stop:
        # Commands guard their own printing. typer's help or version may still meet a closed pipe.
        if isinstance(stop.__context__, BrokenPipeError):
            sys.exit(0)
        raise
    except BrokenPipeError:  # typer could not print a usage error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        sys.exit(BAD_INPUT)
    except Exception as error:
        report_crash(error)
        sys.exit(UNEXPECTED_ERROR)
