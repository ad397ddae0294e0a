import math
from typing import TYPE_CHECKING, Any

import typer

from logitsurgery.cli.options import Given, flags_from
from logitsurgery.cli.output import run, say, table
from logitsurgery.errors import NEEDS_LISTED_ONLY, refuse_any
from logitsurgery.surgery.options.fields import is_url
from logitsurgery.surgery.options.measuring import VerifyOptions

if TYPE_CHECKING:
    from logitsurgery.surgery.verify.verdict import VerifyResult


@flags_from(VerifyOptions)
def verify(_: typer.Context, given: Given) -> None:
    """Check a changed model against the original. Exits 1 if it fails."""
    if not run("verify", given, _show, _check).passed:
        raise typer.Exit(1)


def _check(**arguments: Any) -> None:
    options = VerifyOptions(**arguments)
    # A rescued server is asked for many answers, which takes too long for a run that can only fail.
    is_slow = is_url(options.candidate) and (options.rescue or options.decode_steps)
    refuse_any((is_slow and not options.listed_only and options.max_kl < math.inf, NEEDS_LISTED_ONLY))


def _show(result: "VerifyResult") -> None:
    from logitsurgery.surgery.verify.display import gate_title, gate_value, number

    say(result.candidate + (f" against {result.reference}\n" if result.reference else "\n"))
    if result.served_head:
        say(f"{result.served_head}\n")
    if result.tested.kind == "drafter" and not result.problems:
        say(f"This drafter's head has {result.kept:,} rows. Its d2t, t2d and draft_vocab_size agree with that.")
    if result.positions:
        _show_figures(result)
    for pair in result.greedy:
        if pair.why:
            say(f"\nGreedy, after ...{(pair.prompt + pair.shared)[-70:]!r} ({pair.parted_at} tokens in)")
            say(f"  reference: {pair.reference[:90]!r}\n  candidate: {pair.candidate[:90]!r}\n  {pair.why}")
    if result.greedy:
        same = sum(pair.why is None for pair in result.greedy)
        say(f"\n{same} of {len(result.greedy)} greedy answers are identical.\n")
    _show_copies(result)
    for gate in result.gates:
        limit = "no limit" if gate.limit is None else f"limit {number(gate.figure, gate.limit)}"
        mark, style = ("ok", None) if gate.passed else ("?", "yellow") if gate.positions_needed else ("FAIL", "red")
        say(f"{mark:4}  {gate_title(gate)}: {gate_value(gate, result.figures_of(gate))} ({limit})", style)
    for problem in result.problems:
        say(f"FAIL  {problem.cause}: {problem.message}", "red")
    for line in result.advice:
        say(f"- {line}")
    passed_style = "bold yellow" if result.copy_miss_rate else "bold green"
    say(f"\n{result.verdict}", passed_style if result.passed else "bold red")


def _show_copies(result: "VerifyResult") -> None:
    if result.copy_miss_rate is None:
        return
    missed = round(result.copy_miss_rate * result.copied_values)
    say(f"Values copied from a prompt: {missed} of {result.copied_values} can't be written as the original does.")
    for miss in result.copy_misses[:4]:
        if result.tested.kind == "trimmed":
            say(f"  {miss.value!r} is not in its answer, {miss.wrote[:160]!r}.")
            continue
        respelt = ", which is right but in other tokens" if miss.respelt else ""
        say(f"  For {miss.value!r} it goes on {miss.wrote[:40]!r}{respelt}.")
    say()


def _show_figures(result: "VerifyResult") -> None:
    from logitsurgery.surgery.verify.display import columns, figure, interval, number

    shown = columns(result.gates)
    sources = result.by_source if len(result.by_source) > 1 else {}
    named = [*sources.items(), ("all", result), *((f"built-in {name}", one) for name, one in result.built_in.items())]
    rows = [[name, f"{one.positions:,}", *(figure(one, column) for column in shown)] for name, one in named]
    rows.insert(len(sources) + 1, ["  95% interval", "", *(interval(result, column) for column in shown)])
    table(["Source", "positions", *shown.values()], rows)
    say()
    if result.kl_percentiles:
        say("KL by position: " + ", ".join(f"{k} {number('kl_kept', v)}" for k, v in result.kl_percentiles.items()))
    if result.rows_rescored is not None:
        say(f"Rows rescored: {figure(result, 'rows_rescored')} a position, on average.")
    elif result.max_logit_error is not None:
        say(f"Largest error in a kept logit: {figure(result, 'max_logit_error')}")
    if result.perplexity is not None:
        ratio = interval(result, "perplexity_ratio")
        ratio = f" (ratio {ratio})" if ratio else ""
        say(
            f"Perplexity on tokens that both can emit: {figure(result, 'reference_perplexity')} -> "
            f"{figure(result, 'perplexity')}{ratio}"
        )
    for name, reason in result.unavailable.items():
        say(f"No exact {name}: {reason}.")
