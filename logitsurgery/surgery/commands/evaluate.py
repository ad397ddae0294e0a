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
from logitsurgery.surgery.corpus.corpus import Specs, as_list
from logitsurgery.surgery.evaluate.harness import HarnessOptions, load_tasks, run_tasks
from logitsurgery.surgery.evaluate.paired import TaskResult, compare_task
from logitsurgery.surgery.inference.rescue import rescue_settings
from logitsurgery.surgery.inference.runner import Placement
from logitsurgery.surgery.io.outputs import check_output
from logitsurgery.surgery.io.results import Readable
from logitsurgery.surgery.io.storage import PathLike


@dataclass(frozen=True)
class EvaluateResult(Readable):
    passed: bool  # No metric shows a significant loss.
    candidate: str
    reference: str
    kind: str  # The candidate's head is "rescue", "pruned" if it drops tokens, "trimmed", or else "other".
    tasks: list[TaskResult]
    screened_steps: int  # So many of the candidate's decode steps went through rescue's screen.
    warnings: list[str]


def evaluate(
    candidate: PathLike,
    *,
    tasks: Specs,
    reference: PathLike | None = None,
    rescue: bool = False,
    exact_top: int | None = None,
    limit: int | None = None,
    num_fewshot: int | None = None,
    max_new_tokens: int | None = None,
    batch_size: int = 8,
    chat_template: bool = False,
    cache: PathLike | None = None,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> EvaluateResult:
    """Run lm-evaluation-harness's `tasks` (names or YAML files) on both. A significant loss sets `passed` false."""
    names = [name.strip() for given in as_list(tasks) for name in str(given).split(",") if name.strip()]
    counts = [count for count in (limit, max_new_tokens, batch_size) if count is not None]
    refuse_any(
        (not names, "Name at least one task with --tasks."),
        (min(counts) < 1, "--limit, --max-new-tokens and --batch-size must be 1 or more."),
        (num_fewshot is not None and num_fewshot < 0, "--num-fewshot must be 0 or more."),
    )
    options = HarnessOptions(
        limit=limit, num_fewshot=num_fewshot, max_new_tokens=max_new_tokens, batch_size=batch_size,
        chat_template=chat_template, placement=Placement.choose(device, dtype),
    )  # fmt: skip
    checkpoint = open_model(candidate, trust_remote_code).with_weights()
    refuse_encoder_decoder(checkpoint)
    settings = rescue_settings(checkpoint, rescue, exact_top)
    original = _original(checkpoint, reference, rescue)
    check_output(cache, names, original.folder)
    loaded = load_tasks(names)

    before = run_tasks(original, loaded, options, cache=None if cache is None else Path(cache))
    after = run_tasks(checkpoint, loaded, options, settings)
    kind = _kind(checkpoint, original, settings is not None)
    results = [compare_task(name, task, before, after, kind) for name, task in loaded.by_name.items()]
    passed = not any(metric.significant_loss for task in results for metric in task.metrics)
    warnings = [*checkpoint.warnings, *_warnings(results)]
    return EvaluateResult(passed, checkpoint.name, original.name, kind, results, after.screened_steps, warnings)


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


def _warnings(results: Sequence[TaskResult]) -> list[str]:
    if any(task.exercises_head for task in results):
        return []
    return ["None of these tasks uses the changed head as decoding does. Add one that generates, such as gsm8k."]
