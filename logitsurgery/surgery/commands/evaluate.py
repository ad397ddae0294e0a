"""`evaluate`: run benchmark tasks on the original model and on the candidate, and compare them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from logitsurgery.errors import refuse_any
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.gguf_checkpoint import open_model
from logitsurgery.surgery.checkpoint.layout import refuse_encoder_decoder
from logitsurgery.surgery.checkpoint.origin import open_original
from logitsurgery.surgery.checkpoint.trim_map import read_trim_map
from logitsurgery.surgery.corpus.corpus import as_list
from logitsurgery.surgery.evaluate.harness import load_tasks, run_tasks
from logitsurgery.surgery.evaluate.paired import TaskResult, compare_task
from logitsurgery.surgery.inference.rescue import rescue_settings
from logitsurgery.surgery.inference.runner import Placement
from logitsurgery.surgery.io.outputs import check_output
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.options.fields import PathLike, takes
from logitsurgery.surgery.options.measuring import EvaluateOptions

_NO_DECODING = "None of these tasks uses the changed head as decoding does. Add one that generates, such as gsm8k."


@dataclass(frozen=True)
class EvaluateResult(Readable):
    passed: bool  # No metric shows a significant loss, and at least one could have.
    candidate: str
    reference: str
    kind: str  # The candidate's head is "rescue", "pruned" if it drops tokens, "trimmed", or else "other".
    tasks: list[TaskResult]
    screened_steps: int  # The number of the candidate's decode steps that went through rescue's screen.
    warnings: list[str]
    inconclusive: str | None = None  # Why no loss could have been shown, and what would show one.

    @property
    def verdict(self) -> str:
        if self.inconclusive:
            return f"INCONCLUSIVE: {self.inconclusive}"
        if self.passed:
            return "PASSED: no significant loss. A loss that lies inside an interval is not ruled out."
        return "FAILED: a significant loss."


@takes(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> EvaluateResult:
    """Run lm-evaluation-harness's `tasks` on both. They pass if a loss could have shown, and none did."""
    names = [name.strip() for given in as_list(options.tasks) for name in str(given).split(",") if name.strip()]
    counts = [count for count in (options.limit, options.max_new_tokens, options.batch_size) if count is not None]
    refuse_any(
        (not names, "Name at least one task with --tasks."),
        (min(counts) < 1, "--limit, --max-new-tokens and --batch-size must be 1 or more."),
        (options.num_fewshot is not None and options.num_fewshot < 0, "--num-fewshot must be 0 or more."),
    )
    Placement.choose(options.device, options.dtype)  # A device that is not there is refused before any work.
    checkpoint = open_model(options.candidate, options.trust_remote_code).with_weights()
    refuse_encoder_decoder(checkpoint)
    settings = rescue_settings(checkpoint, options.rescue)
    original = _original(checkpoint, options.reference, options.rescue)
    check_output(options.cache, names, original.folder)
    loaded = load_tasks(names)

    before = run_tasks(original, loaded, options, cache=None if options.cache is None else Path(options.cache))
    after = run_tasks(checkpoint, loaded, options, settings)
    kind = _kind(checkpoint, original, settings is not None)
    results = [compare_task(name, task, before, after, kind) for name, task in loaded.by_name.items()]
    has_loss = any(metric.significant_loss for task in results for metric in task.metrics)
    warnings = [*checkpoint.warnings, *_warnings(results)]
    inconclusive = None if has_loss else _inconclusive(results)
    passed = not has_loss and not inconclusive
    return EvaluateResult(
        passed, checkpoint.name, original.name, kind, results, after.screened_steps, warnings, inconclusive
    )


def _original(checkpoint: Checkpoint, reference: PathLike | None, rescue: bool) -> Checkpoint:
    if reference is not None:
        return open_model(reference, checkpoint.trust_remote_code).with_weights()
    return checkpoint if rescue and checkpoint.marker is None else open_original(checkpoint)


def _kind(checkpoint: Checkpoint, original: Checkpoint, is_rescued: bool) -> str:
    if read_trim_map(checkpoint) and checkpoint.vocab_size != original.vocab_size:
        return "trimmed"
    if is_rescued:
        return "rescue"
    return "pruned" if checkpoint.marker and checkpoint.marker.drops_tokens else "other"


def _too_small(task: TaskResult) -> str | None:
    needed = [metric.problems_needed for metric in task.metrics]
    if None in needed:
        return None
    return (
        f"The {task.problems:,} problems of {task.name} could not have shown even a total loss. At the original's "
        f"score that takes about {min(filter(None, needed), default=0):,} problems, and a small loss many more."
    )


def _inconclusive(results: Sequence[TaskResult]) -> str | None:
    reasons = [_too_small(task) for task in results if task.exercises_head]
    return None if None in reasons else " ".join(filter(None, reasons)) or _NO_DECODING


def _warnings(results: Sequence[TaskResult]) -> list[str]:
    relevant = [task for task in results if task.exercises_head]
    if not relevant:
        return [_NO_DECODING]
    return [] if _inconclusive(results) else list(filter(None, map(_too_small, relevant)))
