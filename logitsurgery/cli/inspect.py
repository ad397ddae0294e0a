from typing import TYPE_CHECKING

from logitsurgery.cli import options
from logitsurgery.cli.output import run, say, size, table

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.inspect import InspectResult


def inspect(
    model: options.Model, trust_remote_code: options.TrustRemoteCode = False, as_json: options.Json = False
) -> None:
    """Say whether surgery is worth it, without reading the weights."""
    run("inspect", locals(), _show)


def _show(result: "InspectResult") -> None:
    say(f"{result.model} ({result.architecture}, body {result.body_quantization or 'not quantized'})")
    tying = "tied to the embedding" if result.tied else "untied"
    say(f"Head: {result.head}, {result.rows:,} x {result.hidden_size:,} {result.dtype}, {tying}")
    say(f"A decode step reads {size(result.step_bytes)}, and the head is {size(result.head_bytes)} of it.")
    if done := result.surgery:
        say(f"Kept {done['kept']:,} of {done['full_vocab']:,} rows of {done['source'].get('model')}.")
        say(f"Kind: {done['kind']}. Quantization: {done['quantization'] or 'none'}. Fill: {done['fill']}.")
        if done["rescue"]:
            say(f"Rescue rescores {done['rescue']['candidates']} rows. It adds {size(done['rescue_bytes'])} of memory.")
    say(result.verdict, "bold")
    say("\nEstimate, not a measurement: the best speed-up for one sequence, if time follows bytes.")
    schemes = list(dict.fromkeys(one.scheme for one in result.estimates))
    cells = {(one.kept, one.scheme): f"{one.speedup:.2f}x" for one in result.estimates}
    sizes = sorted({one.kept for one in result.estimates})
    table(
        ["K", *schemes], ([f"{kept:,}", *(cells.get((kept, name), "") for name in schemes)] for kept in sizes), left=0
    )
