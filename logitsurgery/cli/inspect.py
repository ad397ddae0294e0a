from typing import TYPE_CHECKING, Any

import typer

from logitsurgery.cli.options import Given, flags_from
from logitsurgery.cli.output import run, say, size, table
from logitsurgery.surgery.options.measuring import InspectOptions

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.inspect import Estimate, InspectResult


@flags_from(InspectOptions)
def inspect(_: typer.Context, given: Given) -> None:
    """Say whether surgery is worth it, without reading the weights."""
    run("inspect", given, _show)


def _show(result: "InspectResult") -> None:
    say(f"{result.model} ({result.architecture}, body {result.body_quantization or 'not quantized'})")
    tying = "tied to the embedding" if result.tied else "untied"
    say(f"Head: {result.head}, {result.rows:,} x {result.hidden_size:,} {result.dtype}, {tying}")
    say(f"A decode step reads {size(result.step_bytes)}, and the head is {size(result.head_bytes)} of it.")
    if result.surgery:
        _show_surgery(result.surgery)
    say(result.verdict, "bold")
    sequences = "one sequence" if result.batch == 1 else f"{result.batch:,} sequences"
    say(f"\nEstimate, not a measurement: the best speed-up for {sequences}, if time follows bytes.")
    _show_estimates(result.estimates)
    if gpu := result.gpu:
        say(f"\nEstimate, not a measurement: on a GPU with {gpu.gb_per_s:,.0f} GB/s and {gpu.launch_us:g} us a launch,")
        say(f"a step takes {gpu.step_us:,.0f} us, and the head {gpu.head_us:,.0f} us of it. The best speed-up there:")
        _show_estimates(result.estimates, "gpu_speedup")
    if result.speculation:
        drafts, share = result.speculation.draft_tokens, result.speculation.head_share
        say(f"\nWith {drafts} MTP drafts a step, the head is read {drafts + 1} times, and is {share:.0%} of the bytes.")
        say("Estimate, not a measurement: the best speed-up with K rows for the drafter, if no draft is lost.")
        _show_estimates(result.speculation.estimates)


def _show_surgery(done: dict[str, Any]) -> None:
    source = done["source"]["model"] or "a model that it does not name"
    if done["kind"] == "rescue":
        say(f"Rescued from {source}. Its screen adds {size(done['rescue_bytes'])} of memory.")
    else:
        say(f"Kept {done['kept']:,} of {done['full_vocab']:,} rows of {source}.")
        say(f"Kind: {done['kind']}. Quantization: {done['quantization'] or 'none'}. Fill: {done['fill']}.")


def _show_estimates(estimates: list["Estimate"], figure: str = "speedup") -> None:
    for one in estimates:
        if one.scheme == "rescue":
            say(f"Rescue, with the same answers: {getattr(one, figure):.2f}x")
    cells = {(one.kept, one.scheme): f"{getattr(one, figure):.2f}x" for one in estimates if one.scheme != "rescue"}
    schemes, sizes = list(dict.fromkeys(scheme for _, scheme in cells)), sorted({kept for kept, _ in cells})
    rows = ([f"{kept:,}", *(cells.get((kept, name), "") for name in schemes)] for kept in sizes)
    if cells:
        table(["K", *schemes], rows, left=0)
