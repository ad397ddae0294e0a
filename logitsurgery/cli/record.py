from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from logitsurgery.cli import options
from logitsurgery.cli.output import run, say

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.record import RecordResult


def record(
    model: Annotated[str, Argument(metavar="MODEL|URL", help="The original model, or its server.")],
    corpus: Annotated[list[str], Option(metavar="SRC", help="Text that no keepset will see. Repeats.")],
    output: Annotated[str, Option("--output", "-o", metavar="FILE")] = "reference.safetensors",
    max_tokens: options.MaxScored = None,
    fields: options.Fields = None,
    all_roles: options.AllRoles = False,
    skip_bad_records: options.SkipBad = False,
    encoding: options.Encoding = None,
    top: Annotated[int | None, Option(help="Tokens listed a position.", show_default="64, or 20 for a URL")] = None,
    prompts: options.Prompts = 4,
    new_tokens: options.NewTokens = 32,
    tokenizer: options.Tokenizer = None,
    served_model: options.ServedModel = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Store the original model's logprobs, for verify."""
    run("record", locals(), _show)


def _show(result: "RecordResult") -> None:
    positions = f"{result.positions:,} positions and {result.built_in_positions:,} of the built-in prompts"
    say(f"Wrote {result.output}: {positions}, at {result.bytes_per_position:,.0f} bytes each.", "bold")
