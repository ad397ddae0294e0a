from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from logitsurgery.cli import options
from logitsurgery.cli.output import run, say

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.export import ExportResult


def export(
    keepset: Annotated[str, Argument(metavar="KEEPSET", help="In any known format, or a pruned checkpoint.")],
    format: Annotated[str, Option(help="sglang, fr-spec, eagle3, speculators, rtp-llm or pck04.")],
    output: Annotated[str, Option("--output", "-o", metavar="PATH", help="For eagle3, a folder or a .pt file.")],
    model: Annotated[str | None, Option(help="Gives the vocabulary, where KEEPSET does not.")] = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Write a keepset in another tool's format."""
    run("export", locals(), _show)


def _show(result: "ExportResult") -> None:
    say(f"Wrote {' and '.join(result.files)}: {result.kept:,} tokens.", "bold")
