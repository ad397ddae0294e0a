from functools import partial
from typing import TYPE_CHECKING

import typer

from logitsurgery.cli.options import Given, flags_from
from logitsurgery.cli.output import run, say
from logitsurgery.cli.output import size as byte_size
from logitsurgery.cli.recipes import yield_to_flags
from logitsurgery.surgery.io.paths import command
from logitsurgery.surgery.options.making import PruneOptions

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.prune import PruneResult


@flags_from(PruneOptions)
def prune(context: typer.Context, given: Given) -> None:
    """Write a checkpoint with a smaller head, or a smaller model."""
    quantizing, rescuing = (
        {"quantize", "group_size", "symmetric", "calibration"},
        {"rescue"} if given["rescue"] else set(),
    )
    yield_to_flags(context, given, ({"keep_all"}, {"keepset", "trim"}), (rescuing, quantizing))
    run("prune", given, partial(_show, trust_remote_code=given["trust_remote_code"]), PruneOptions)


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
    if result.to_gguf:
        say(result.to_gguf)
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
