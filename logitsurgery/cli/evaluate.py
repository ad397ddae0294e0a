from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from logitsurgery.cli import options
from logitsurgery.cli.output import run, say, table

if TYPE_CHECKING:
    from logitsurgery.surgery.commands.evaluate import EvaluateResult


def evaluate(
    candidate: Annotated[str, Argument(metavar="MODEL", help="A checkpoint, or any model with --rescue.")],
    tasks: Annotated[list[str], Option(metavar="NAME,FILE", help="lm-evaluation-harness tasks, or YAML task files.")],
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="What to compare with.", show_default="its source model")
    ] = None,
    rescue: Annotated[bool, Option("--rescue", help="Evaluate an unmodified model with a rescued head.")] = False,
    exact_top: options.ExactTop = None,
    limit: Annotated[int | None, Option(help="At most this many problems of each task.")] = None,
    num_fewshot: Annotated[int | None, Option(help="Examples in each prompt.", show_default="the task's")] = None,
    max_new_tokens: Annotated[int | None, Option(help="The longest answer.", show_default="the task's")] = None,
    batch_size: Annotated[int, Option(help="Problems to run at once.")] = 8,
    chat_template: Annotated[bool, Option("--chat-template", help="Ask through the model's chat template.")] = False,
    cache: Annotated[str | None, Option(metavar="DIR", help="Keep the original's answers for later runs.")] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Run benchmark tasks on both models. Exits 1 on a significant loss."""
    if not run("evaluate", locals(), _show).passed:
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
    if result.passed:
        say("\nPASSED: no significant loss. A loss that lies inside an interval is not ruled out.", "bold green")
    else:
        say("\nFAILED: a significant loss.", "bold red")


def _number(value: float | None, sign: str = "") -> str:
    return "not finite" if value is None else f"{value:{sign}.4f}"
