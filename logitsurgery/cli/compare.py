from typing import TYPE_CHECKING, Annotated

from typer import Option

from logitsurgery.cli import options
from logitsurgery.cli.output import run, say, table

if TYPE_CHECKING:
    from logitsurgery.surgery.compare.result import CompareResult


def compare(
    model: options.Model,
    corpus: options.Corpus = None,
    sizes: Annotated[
        list[int] | None, Option("--size", metavar="K", help="Prune and trim to this K. Repeats.", show_default="a few")
    ] = None,
    max_tokens: options.MaxScored = None,
    fields: options.Fields = None,
    all_roles: options.AllRoles = False,
    skip_bad_records: options.SkipBad = False,
    encoding: options.Encoding = None,
    min_agreement: options.MinAgreement = 0.99,
    max_lost_mass: options.MaxLostMass = 0.01,
    max_kl: options.MaxKl = 0.02,
    max_copy_misses: options.MaxCopyMisses = None,
    max_added_bits: options.MaxAddedBits = 0.3,
    max_token_growth: options.MaxTokenGrowth = 0.15,
    max_shattered: options.MaxShattered = 0.05,
    report: options.Report = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Compare every kind of head for a model, and recommend one."""
    run("compare", locals(), _show)


def _show(result: "CompareResult") -> None:
    from logitsurgery.surgery.compare.report import HEADER, cells, notes

    say(f"{result.model}\n")
    table(HEADER, map(cells, result.heads))
    say("\n" + "\n".join(notes(result)))
    choice = result.choice
    others = [head for head in result.heads if head.passed and head.command and head is not choice]
    if others:
        say("\nTo make another head that passes")
    for head in others:
        say(f"  {head.name}:\n    {head.command}")
    say(f"\nRecommended: {choice.name}. {result.reason}", "bold")
    if choice.command:
        say(f"    {choice.command}\n    {choice.verify_command}")
    if choice.kind == "rescue":
        say("To serve it with no new checkpoint, start vLLM or SGLang with LOGITSURGERY_RESCUE=1.")
