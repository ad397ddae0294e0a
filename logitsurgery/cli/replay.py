from typing import TYPE_CHECKING

import typer

from logitsurgery.cli.options import Given, flags_from
from logitsurgery.cli.output import run, say
from logitsurgery.surgery.options.measuring import ReplayOptions

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.replay import ReplayResult

_SHOWN = 10


@flags_from(ReplayOptions)
def replay(_: typer.Context, given: Given) -> None:
    """Send a log of requests to two servers. Exits 1 if greedy answers differ."""
    if not run("replay", given, _show, ReplayOptions).passed:
        raise typer.Exit(1)


def _show(result: "ReplayResult") -> None:
    for one in sorted(result.differences, key=lambda one: one.sampled)[:_SHOWN]:
        say(f"Line {one.line}{' (sampled)' if one.sampled else ''}, after ...{one.shared[-60:]!r}")
        say(f"  stock:   {one.stock[:90]!r}\n  changed: {one.changed[:90]!r}")
    for name, server in (("Stock", result.stock), ("Changed", result.changed)):
        say(f"{name}, {server.url}: {server.tokens_per_s:,.1f} tokens a second. {server.head}")
    sampled = sum(one.sampled for one in result.differences)
    others = result.requests - result.refused - result.greedy_requests
    greedy = f"{len(result.differences) - sampled} of {result.greedy_requests:,} greedy ones"
    say(f"Answers that differ: {greedy}, and {sampled} of {others:,} sampled ones.")
    say("PASSED" if result.passed else "FAILED", "bold green" if result.passed else "bold red")
