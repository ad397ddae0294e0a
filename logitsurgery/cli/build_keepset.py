from pathlib import Path
from typing import TYPE_CHECKING

import typer

from logitsurgery.cli.options import Given, flags_from
from logitsurgery.cli.output import run, say, table
from logitsurgery.cli.recipes import yield_to_flags
from logitsurgery.surgery.options.making import BuildKeepsetOptions

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.build_keepset import KeepsetResult


@flags_from(BuildKeepsetOptions)
def build_keepset(context: typer.Context, given: Given) -> None:
    """Choose the tokens to keep, from a corpus or by their script."""
    given["weights"] = dict(map(_parse_weight, given["weights"] or ()))
    yield_to_flags(context, given, ({"size"}, {"coverage"}))
    run("build_keepset", given, _show, BuildKeepsetOptions)


def _parse_weight(text: str) -> tuple[str, float]:
    name, _, weight = text.rpartition("=")
    try:
        return name, float(weight)
    except ValueError:
        raise typer.BadParameter(f"--weight {text} must be SRC=NUMBER, such as chats.jsonl=2.") from None


def _show(result: "KeepsetResult") -> None:
    if result.sources:
        _show_sources(result)
    if result.counts_file:
        say(f"\nWrote the counts to {result.counts_file}.")
    if result.output is None:
        return
    if result.coverage_by_size:
        _show_coverage(result)
    if result.acceptance:
        say("\nEstimate, not a measurement: tokens accepted in a speculative step, the target's own included")
        rows = ((one.source, f"{one.with_full_head:.2f}", f"{one.with_keepset:.2f}") for one in result.acceptance)
        table(("Source", "full head", "this keepset"), rows)
    if result.dropped:
        dropped = ", ".join(f"{token.text!r} ({token.count})" for token in result.dropped[:12])
        say(f"\nMost frequent dropped tokens: {dropped}")
    say("\nPinned: " + ", ".join(f"{count} {reason}" for reason, count in result.pinned.items()) + ".")
    if result.filled:
        say(f"{result.filled:,} kept tokens are not in the corpus, and come from the tokenizer's own order.")
    say(f"Wrote {result.output}: {result.kept:,} of {result.full_vocab:,} tokens.", "bold")


def _show_sources(result: "KeepsetResult") -> None:
    rows = []
    for source in result.sources:
        numbers = [f"{number:,}" for number in (source.documents, source.tokens, source.held_out_tokens)]
        rows.append([source.name, ", ".join(source.fields) or "(whole text)", *numbers])
    table(("Source", "fields read", "documents", "tokens", "held out"), rows, left=2)
    if any(source.first_text for source in result.sources):
        say("\nThe first text counted")
    for source in result.sources:
        if source.first_text:
            say(f"  {Path(source.name).name or source.name}: {source.first_text!r}")


def _show_coverage(result: "KeepsetResult") -> None:
    sizes = result.coverage_by_size
    say("\nCoverage of held-out text")
    names = list(sizes[0].by_source) if len(sizes[0].by_source) > 1 else []
    rows = [[Path(name).name or name, *(f"{at.by_source[name]:.2%}" for at in sizes)] for name in names]
    rows.append(["all", *(f"{at.coverage:.2%}" for at in sizes)])
    rows.append(
        ["Chance that a 256-token answer needs a dropped token", *(f"{at.answer_miss_chance:.0%}" for at in sizes)]
    )
    table(["K", *(f"{'*' * (at.size == result.kept)}{at.size:,}" for at in sizes)], rows)
