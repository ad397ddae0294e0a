from typing import TYPE_CHECKING

import typer

from logitsurgery.cli.options import Given, flags_from
from logitsurgery.cli.output import run, say, table
from logitsurgery.surgery.options.measuring import CompareOptions

if TYPE_CHECKING:
    from logitsurgery.surgery.verify.compare.result import CompareResult


@flags_from(CompareOptions)
def compare(_: typer.Context, given: Given) -> None:
    """Compare every kind of head for a model, and recommend one."""
    run("compare", given, _show, CompareOptions)


def _show(result: "CompareResult") -> None:
    from logitsurgery.surgery.verify.compare.report import HEADER, cells, notes

    say(f"{result.model}\n")
    table(HEADER, map(cells, result.heads))
    say("\n" + "\n".join(notes(result)))
    choice = result.choice
    others = [head for head in result.heads if head.passed and head.command and head is not choice]
    if others:
        say("\nTo make another head that is within the gates")
    for head in others:
        say(f"  {head.name} ({head.verdict}):\n    {head.command}")
    say(f"\nRecommended: {choice.name}. {result.reason}", "bold")
    if choice.command:
        say(f"    {choice.command}\n    {choice.verify_command}")
    if choice.kind == "rescue":
        say("To serve it with no new checkpoint, start vLLM or SGLang with LOGITSURGERY_RESCUE=1.")
