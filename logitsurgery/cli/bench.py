from typing import TYPE_CHECKING

import typer

from logitsurgery.cli.options import Given, flags_from
from logitsurgery.cli.output import run, say, table
from logitsurgery.surgery.options.measuring import BenchOptions

if TYPE_CHECKING:
    from logitsurgery.surgery.bench.head import HeadTiming
    from logitsurgery.surgery.commands.bench import BenchResult


@flags_from(BenchOptions)
def bench(_: typer.Context, given: Given) -> None:
    """Time each kind of head on this machine, then decoding."""
    run("bench", given, _show, BenchOptions)


def _remark(timing: "HeadTiming") -> str:
    remarks = [timing.baseline] if timing.kind == "full" else []
    if timing.rescored_share is not None:
        remarks.append(f"{timing.rescored_share:.2%} of rows rescored")
    if timing.eager_speedup is not None:
        remarks.append(f"{timing.eager_speedup:.2f}x without a graph")
    return ", ".join(remarks)


def _show(result: "BenchResult") -> None:
    say(f"{result.full_vocab:,} x {result.hidden_size:,} {result.dtype}, K = {result.kept:,}, on {result.hardware}\n")
    rows = (
        (
            one.kind,
            str(one.batch),
            f"{one.median_ms:.3f}",
            "{:.3f} to {:.3f}".format(*one.spread_ms),
            f"{one.speedup:.2f}x",
            f"{one.speedup_limit:.2f}x",
            f"{one.gb_per_s:.1f}",
            _remark(one),
        )
        for one in result.head
    )
    table(("Head", "M", "ms", "quartiles", "speed-up", "bytes allow", "GB/s", ""), rows)
    say(result.rescue)
    if result.agreement:
        say("\nStates on which the full head's best tokens come out")
        table(
            ("Head", "top 1", "top 20"), ((one.kind, f"{one.top1:.1%}", f"{one.top20:.1%}") for one in result.agreement)
        )
    if result.decode:
        say("\nDecoding one sequence in transformers")
        lines = (
            (one.kind, f"{one.tokens_per_s:.1f}", "{:.1f} to {:.1f}".format(*one.spread), f"{one.speedup:.2f}x")
            for one in result.decode
        )
        table(("Head", "tok/s", "quartiles", "speed-up"), lines)
