from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from logitsurgery.cli import options
from logitsurgery.cli.output import run, say

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.replay import ReplayResult

_SHOWN = 10


def replay(
    log: Annotated[str, Argument(metavar="LOG", help="JSONL of chat or completion requests in OpenAI's form.")],
    stock: Annotated[str, Option(metavar="URL", help="The server with the model's own head.")],
    changed: Annotated[str, Option(metavar="URL", help="The server with the changed head.")],
    greedy: Annotated[bool, Option("--greedy", help="Send every request with a temperature of 0.")] = False,
    max_different: Annotated[float, Option(help="Gate: the share of greedy answers that may differ.")] = 0.0,
    limit: Annotated[int | None, Option(help="Send only the first so many requests.")] = None,
    concurrency: Annotated[int, Option(help="Requests that a server is given at a time.")] = 1,
    skip_bad_records: options.SkipBad = False,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Send a log of requests to two servers. Exits 1 if greedy answers differ."""
    if not run("replay", locals(), _show).passed:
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
