from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from logitsurgery.cli import options
from logitsurgery.cli.output import run, say, table

if TYPE_CHECKING:
    from logitsurgery.surgery.bench.head import HeadTiming
    from logitsurgery.surgery.commands.bench import BenchResult


def bench(
    model: Annotated[str | None, Argument(metavar="[MODEL]", help="A folder or a Hub id, pruned or not.")] = None,
    shape: Annotated[str | None, Option(metavar="VxH", help="Time only the head, with no model.")] = None,
    size: Annotated[int | None, Option(metavar="K", help="Rows kept.", show_default="an eighth")] = None,
    keepset: Annotated[str | None, Option(metavar="FILE", help="Take K from this keepset.")] = None,
    corpus: options.Corpus = None,
    index: Annotated[bool, Option("--index", help="Time a faiss index over the rows too.")] = False,
    batches: Annotated[list[int] | None, Option("--batch", metavar="M", show_default="1, 8, 64, 512")] = None,
    new_tokens: options.NewTokens = 32,
    seconds: Annotated[float, Option(help="To spend on each batch size, in at least three rounds.")] = 5.0,
    device: options.Device = None,
    dtype: Annotated[str | None, Option(show_default="the model's own, or bfloat16")] = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Time each kind of head on this machine, then decoding."""
    run("bench", locals(), _show)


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
