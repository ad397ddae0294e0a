from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from logitsurgery.cli import options
from logitsurgery.cli.output import run, say
from logitsurgery.cli.output import size as byte_size
from logitsurgery.cli.recipes import yield_to_flags
from logitsurgery.surgery.io.paths import command

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.prune import PruneResult


def prune(
    context: typer.Context,
    model: options.ModelOrGguf,
    keepset: Annotated[str | None, Option(metavar="FILE", show_default="keepset.json")] = None,
    output: Annotated[str | None, Option("--output", "-o", metavar="PATH", show_default="MODEL-pruned")] = None,
    trim: Annotated[
        bool, Option("--trim", help="Cut the tokenizer and the embedding too, so that no plugin is needed.")
    ] = False,
    rescue: Annotated[
        bool, Option("--rescue/--no-rescue", help="Keep the model's own answers. It needs no keepset.")
    ] = False,
    candidates: Annotated[int | None, Option(help="The least rows that rescue rescores.", show_default="32")] = None,
    exact_top: options.ExactTop = None,
    quantize: Annotated[str | None, Option(metavar="SCHEME", help="w8a8, w8a16, w4a16, fp8 or nvfp4.")] = None,
    keep_all: Annotated[bool, Option("--keep-all", help="Use no keepset: only quantize.")] = False,
    size: Annotated[int | None, Option(metavar="K", help="Keep the first K of the keepset's ranking.")] = None,
    group_size: Annotated[int | None, Option(help="32, 64 or 128.", show_default="the largest that fits")] = None,
    symmetric: Annotated[bool, Option("--symmetric/--asymmetric", help="For w4a16.")] = True,
    calibration: Annotated[list[str] | None, Option(metavar="SRC", help="Text for GPTQ. Repeats.")] = None,
    calibration_tokens: Annotated[int, Option(help="Calibrate on at most this many.")] = 32768,
    fields: options.Fields = None,
    all_roles: options.AllRoles = False,
    skip_bad_records: options.SkipBad = False,
    encoding: options.Encoding = None,
    fill: Annotated[str, Option(help="Dropped tokens' logit: -inf, or finite for guidance.")] = "-inf",
    source_keepset: Annotated[str | None, Option(metavar="FILE", help="What PCK-04 pruned MODEL with.")] = None,
    target: Annotated[str | None, Option(metavar="MODEL", help="For a drafter: the model that it drafts for.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan, and write nothing.")] = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Write a checkpoint with a smaller head, or a smaller model."""
    given = dict(locals())
    quantizing = {"quantize", "group_size", "symmetric", "calibration"}
    yield_to_flags(context, given, ({"keep_all"}, {"keepset", "trim"}), ({"rescue"} if rescue else set(), quantizing))
    if not given["rescue"]:
        yield_to_flags(context, given, ({"rescue", "quantize"}, {"candidates", "exact_top"}))
    run("prune", given, partial(_show, trust_remote_code=trust_remote_code))


def _show(result: "PruneResult", trust_remote_code: bool) -> None:
    if result.kind == "rescue":
        say(f"{result.head} keeps all {result.full_vocab:,} rows, and no weight changes.")
        memory = byte_size(result.rescue_bytes)
        say(f"Its screen is built at load, and takes {memory} of memory, or twice that in 4 bits.")
    else:
        _show_rows(result)
    if result.model_bytes is not None:
        before = result.model_bytes - result.added_bytes
        say(f"Its weights go from {byte_size(before)} to {byte_size(result.model_bytes)}.")
        say("Token ids have changed, so drafters, adapters and logit_bias tables for the source do not carry over.")
    if result.dry_run:
        if result.rewritten or result.copied:
            say(f"Would rewrite: {', '.join([*result.rewritten, 'config.json', 'README.md'])}")
            say(f"Would copy: {', '.join(result.copied)}")
        say(f"Dry run: nothing was written to {result.output}.", "bold")
    else:
        flags = ["--trust-remote-code"] if trust_remote_code else []
        say(f"Wrote {result.output}. Next: {command('verify', result.output, *flags)}", "bold")


def _show_rows(result: "PruneResult") -> None:
    how = f", {result.quantization}" if result.quantization else ""
    how += f", calibrated on {result.calibration_tokens:,} tokens" if result.calibration_tokens else ""
    before, after = byte_size(result.head_bytes_before), byte_size(result.head_bytes_after)
    say(f"{result.head}: {result.kept:,} of {result.full_vocab:,} rows{how}. {before} -> {after}.")
    if result.untied:
        say(f"The head was tied to the embedding. Untying adds its {result.kept:,} rows ({after}) to the model's size.")
    if result.model_bytes is None:
        change = "grows" if result.added_bytes > 0 else "shrinks"
        say(f"The checkpoint {change} by {byte_size(abs(result.added_bytes))}.")
