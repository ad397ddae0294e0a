"""The calls into lm-evaluation-harness."""

import gc
import hashlib
import importlib.util
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.io.progress import hidden_if_quiet
from logitsurgery.surgery.options.measuring import EvaluateOptions


@dataclass(frozen=True)
class Tasks:
    manager: Any
    by_name: dict[str, Any]  # A group is listed as its tasks.


@dataclass(frozen=True)
class Run:
    """One model's results, by task."""

    metrics: dict[str, dict[str, Any]]  # The inner keys are "metric,filter".
    samples: dict[str, list[dict[str, Any]]]  # There is one sample for each problem and filter.
    screened_steps: int  # The number of calls of the head that went through rescue's screen.


def load_tasks(names: list[str]) -> Tasks:
    """Load the tasks. Each name is a task or a group of the harness, or a YAML task file."""
    if importlib.util.find_spec("lm_eval") is None:
        raise SurgeryError("evaluate needs lm-evaluation-harness. Install it with: pip install 'lm-eval>=0.4.13'")
    from lm_eval.tasks import TaskManager

    files = [name for name in names if name.endswith((".yaml", ".yml"))]
    for file in files:
        if not Path(file).is_file():
            raise SurgeryError(f"There is no task file {file}.")
    # The harness takes seconds to index its built-in tasks, so the index is skipped if only files are named.
    manager = TaskManager(include_defaults=len(files) < len(names))
    with _harness_errors(f"load the tasks {', '.join(names)}"):
        tasks = manager.load(names)["tasks"]
    if not tasks:
        raise SurgeryError(f"{', '.join(names)} holds no task.")
    return Tasks(manager, tasks)


@contextmanager
def _harness_errors(job: str) -> Iterator[None]:
    try:
        with hidden_if_quiet():
            yield
    except Exception as error:  # The harness passes on whatever YAML, Jinja and datasets raise.
        cause = " ".join(str(error).split())[:400]
        raise SurgeryError(f"lm-evaluation-harness can't {job}: {type(error).__name__}: {cause}") from error


def run_tasks(
    checkpoint: Checkpoint,
    tasks: Tasks,
    options: EvaluateOptions,
    rescue: RescueSettings | None = None,
    cache: Path | None = None,
) -> Run:
    """Run the tasks on one model. With `cache`, a folder, the model's earlier answers are not computed again."""
    from lm_eval import simple_evaluate

    gc.collect()  # Free the previous model before the next is loaded.
    tokenizer = load_vocabulary(checkpoint).tokenizer
    if options.chat_template and not tokenizer.chat_template:
        raise SurgeryError(f"{checkpoint.name} has no chat template. Leave out --chat-template.")
    runner = Runner(checkpoint, Placement.choose(options.device, options.dtype), rescue)
    if runner.not_rescued_because:
        raise SurgeryError(f"{checkpoint.name} can't be rescued, because {runner.not_rescued_because}.")
    model = _for_harness(runner, tokenizer, options.batch_size)
    # The harness would run git in the working folder, for a hash that nothing here reads.
    with (
        patch("lm_eval.evaluator.get_git_commit_hash", lambda: None),
        _harness_errors(f"run the tasks on {checkpoint.name}"),
    ):
        output = simple_evaluate(
            model=model,
            tasks=list(tasks.by_name.values()),
            task_manager=tasks.manager,
            limit=options.limit,
            num_fewshot=options.num_fewshot,
            gen_kwargs={"max_gen_toks": options.max_new_tokens} if options.max_new_tokens else None,
            apply_chat_template=options.chat_template,
            use_cache=str(cache / _cache_key(checkpoint, options)) if cache else None,
            bootstrap_iters=0,
        )
    return Run(output["results"], output["samples"], runner.handle.screened_steps if runner.handle else 0)


def _for_harness(runner: Runner, tokenizer: Any, batch_size: int) -> Any:
    """Wrap a loaded model for the harness, hiding its warning about loaded models, which a user can't act on."""
    from lm_eval.models.huggingface import HFLM

    logger = logging.getLogger(HFLM.__module__)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        return HFLM(runner.model, backend="causal", tokenizer=tokenizer, batch_size=batch_size)
    finally:
        logger.setLevel(level)


def _cache_key(checkpoint: Checkpoint, options: EvaluateOptions) -> str:
    """A key for everything that can change an answer. The harness itself keys an answer by its request alone."""
    import lm_eval
    import torch
    import transformers

    paths = [checkpoint.folder / name for name in checkpoint.files] or [checkpoint.folder]  # A GGUF is one file.
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]
    versions = [library.__version__ for library in (lm_eval, torch, transformers)]
    asking = [options.limit, options.num_fewshot, options.max_new_tokens, options.batch_size, options.chat_template]
    placement = str(Placement.choose(options.device, options.dtype))
    identity = [files, versions, checkpoint.trust_remote_code, asking, placement]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
