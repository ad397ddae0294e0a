from typing import TYPE_CHECKING

import typer

from logitsurgery.cli.options import Given, flags_from
from logitsurgery.cli.output import run, say
from logitsurgery.surgery.options.measuring import RecordOptions

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.record import RecordResult


@flags_from(RecordOptions)
def record(_: typer.Context, given: Given) -> None:
    """Store the original model's logprobs, for verify."""
    run("record", given, _show, RecordOptions)


def _show(result: "RecordResult") -> None:
    positions = f"{result.positions:,} positions and {result.built_in_positions:,} of the built-in prompts"
    say(f"Wrote {result.output}: {positions}, at {result.bytes_per_position:,.0f} bytes each.", "bold")
    say("It holds the text of its corpus, as tokens. Share it only with those who may read that.")
