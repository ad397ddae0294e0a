from typing import TYPE_CHECKING

import typer

from logitsurgery.cli.options import Given, flags_from
from logitsurgery.cli.output import run, say, table
from logitsurgery.surgery.options.measuring import EvaluateOptions

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.evaluate import EvaluateResult


@flags_from(EvaluateOptions)
def evaluate(_: typer.Context, given: Given) -> None:
    """Run benchmark tasks on both models. Exits 1 on a significant loss, or if none could have shown."""
    if not run("evaluate", given, _show, EvaluateOptions).passed:
        raise typer.Exit(1)


def _show(result: "EvaluateResult") -> None:
    say(f"{result.candidate}{', rescued,' if result.kind == 'rescue' else ''} against {result.reference}\n")
    rows = []
    for task in result.tasks:
        for metric in task.metrics:
            name = metric.name if metric.filter == "none" else f"{metric.name} ({metric.filter})"
            low, high = (_number(end, "+") for end in metric.interval)
            values = [_number(metric.reference), _number(metric.candidate), _number(metric.difference, "+")]
            rows.append([task.name, name, *values, f"{low} to {high}", "LOSS" if metric.significant_loss else ""])
    table(["Task", "metric", "original", "candidate", "difference", "95% interval", ""], rows, left=2)
    say()
    for task in result.tasks:
        if task.changed_answers is not None:
            say(f"{task.name}: {task.changed_answers:,} of {task.problems:,} answers changed.")
        say(f"{task.name}: {task.note or 'This task exercises the changed head.'}")
    if result.screened_steps:
        say(f"{result.screened_steps:,} decode steps went through rescue's screen.")
    say(f"\n{result.verdict}", "bold green" if result.passed else "bold yellow" if result.inconclusive else "bold red")


def _number(value: float | None, sign: str = "") -> str:
    return "not finite" if value is None else f"{value:{sign}.4f}"
