from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from logitsurgery.cli import options
from logitsurgery.cli.output import run, say, table
from logitsurgery.cli.recipes import yield_to_flags

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.build_keepset import KeepsetResult


def build_keepset(
    context: typer.Context,
    model: options.ModelOrGguf,
    corpus: options.Corpus = None,
    size: Annotated[int | None, Option(metavar="K", help="Keep exactly this many tokens.")] = None,
    coverage: Annotated[float | None, Option(help="Or the fewest that cover this share of held-out text.")] = None,
    output: Annotated[str, Option("--output", "-o", metavar="FILE")] = "keepset.json",
    fields: options.Fields = None,
    all_roles: options.AllRoles = False,
    skip_bad_records: options.SkipBad = False,
    encoding: options.Encoding = None,
    max_tokens: Annotated[int | None, Option(help="Count at most this many, shared among the sources.")] = None,
    weights: Annotated[list[str] | None, Option("--weight", metavar="SRC=W", help="Weigh a source. Repeats.")] = None,
    holdout: Annotated[float, Option(help="The share of documents kept aside to measure coverage.")] = 0.1,
    keep: Annotated[list[str] | None, Option(help="Pin an id, a string, or a file of them. Repeats.")] = None,
    keep_scripts: Annotated[list[str] | None, Option("--keep-script", help="Pin a script, such as Latin.")] = None,
    trim: Annotated[bool, Option("--trim", help="For prune --trim: count the pieces that lead to a token.")] = False,
    counts: Annotated[list[str] | None, Option(metavar="FILE", help="Saved counts to merge in. Repeats.")] = None,
    save_counts: Annotated[str | None, Option(metavar="FILE", help="Save the counts. With no K, only count.")] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Count part I (from 0) of N.")] = None,
    generate: Annotated[bool, Option("--generate", help="Count the model's own answers to the prompts.")] = False,
    server: Annotated[str | None, Option(metavar="URL", help="Generate on this OpenAI-compatible server.")] = None,
    served_model: options.ServedModel = None,
    answers: Annotated[str, Option(metavar="DIR", help="Where answers are saved, and resumed from.")] = "answers",
    max_new_tokens: Annotated[int, Option(help="The longest answer to generate.")] = 256,
    plot: Annotated[str | None, Option(metavar="FILE", help="Draw coverage against K (.png, .svg, .pdf).")] = None,
    draft_tokens: Annotated[int | None, Option(metavar="N", help="Estimate a drafter's accepted tokens.")] = None,
    acceptance: Annotated[
        float | None, Option(help="The chance that a draft of the full head is accepted.", show_default="0.7")
    ] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Choose the tokens to keep, from a corpus or by their script."""
    given = {**locals(), "weights": dict(map(_parse_weight, weights or ()))}
    yield_to_flags(context, given, ({"size"}, {"coverage"}))
    run("build_keepset", given, _show)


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
