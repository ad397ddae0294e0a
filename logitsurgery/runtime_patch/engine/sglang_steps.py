"""Tells the rescued head what each of SGLang's steps will do with its logits.

SGLang runs the head inside its decode graph, before the step's masks exist, and a graph can't change with the requests.
So in a decode step the head is postponed (see `sglang_postponing.py`), and runs just before the sampler. In any other
step it runs where it is, and uses the screen only if no request has a mask.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.engine import updates
from logitsurgery.runtime_patch.engine.hooks import Hook, Original, install, missing, setting
from logitsurgery.runtime_patch.engine.sglang_postponing import finish, hide_states, is_unfinished
from logitsurgery.runtime_patch.engine.sglang_requests import sampling_of
from logitsurgery.runtime_patch.engine.sglang_rescue import ASKED
from logitsurgery.runtime_patch.engine.unrecognised import say_dense, unless_changed
from logitsurgery.runtime_patch.heads.demand import Demand, Need, Sampling, needs_of, probe_roles
from logitsurgery.runtime_patch.heads.dense import NoGain

_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_WORKER = "sglang.srt.managers.tp_worker:TpModelWorker"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater:WeightUpdater"
_MANAGER = "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_PIPELINE = "sglang.srt.sampling.sampling_pipeline"
_WRITERS = (
    (_UPDATER, "update_weights_from_disk"),
    (_UPDATER, "update_weights_from_tensor"),
    (_UPDATER, "update_weights_from_ipc"),
    (_UPDATER, "load_weights_from_distributed"),
    (_UPDATER, "end_weight_update"),
    (_MANAGER, "plugin_weight_update"),
    (_MANAGER, "check_weights"),
)


@dataclass(frozen=True)
class _Batch:
    """The requests of the step that is running."""

    requests: list[Sampling | None]
    will_sample: bool  # Whether `ModelRunner.sample` is the first to read the logits.


_BATCH: ContextVar[_Batch | None] = ContextVar("logitsurgery_batch", default=None)


def watch_steps() -> None:
    """Raises NoGain if this SGLang's steps or weight updates can't be seen."""
    hooks: list[Hook] = [
        (_WORKER, "forward_batch_generation", _generate, ("batch",)),
        (_RUNNER, "forward", _forward, ("forward_batch",)),
        (_RUNNER, "sample", _sample, ("logits_output", "forward_batch")),
        (_MANAGER, "resume_memory_occupation", updates.may_discard, ()),
        *((owner, name, updates.may_write, ()) for owner, name in _WRITERS),
    ]
    called: list[Hook] = [(_PIPELINE, "_adjust_before_watermark", print, ("logits", "sampling_info"))]
    if missing(hooks + called):
        raise NoGain(f"this SGLang has changed {', '.join(missing(hooks + called))}")
    install(hooks)


def _generate(original: Original, worker: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    known = None
    if batch is not None and hasattr(worker.model_runner.model, "logitsurgery_rescue"):
        known = unless_changed("SGLang", _read_batch, worker.model_runner, batch)
    updates.before_step(was_idle=batch is not None and _starts_afresh(batch))
    with setting(_BATCH, known):
        return original(worker, batch, *args, **kwargs)


def _starts_afresh(batch: Any) -> bool:
    return batch.forward_mode.is_extend() and not batch.forward_mode.is_target_verify() and _was_idle(batch)


def _was_idle(batch: Any) -> bool:
    """On a GPU, a stream with nothing queued. A CPU has no queue."""
    return batch.device != "cuda" or torch.cuda.current_stream().query()


def _read_batch(runner: Any, batch: Any) -> _Batch | None:
    pipeline = runner.sampling_pipeline
    observed = runner.sampling_observer is not None or runner.forward_observer is not None
    if observed or pipeline.watermark is not None or type(pipeline.sampler).__module__ != "sglang.srt.layers.sampler":
        say_dense("a watermark, an observer or another sampler reads the logits")
        return None
    requests = [sampling_of(request, runner.model_config.vocab_size) for request in batch.reqs]
    return _Batch(requests, will_sample=batch.forward_mode.is_decode() and None not in requests)


def _needs(runner: Any, states_each: int) -> tuple[Need, ...] | None:
    batch, rescue = _BATCH.get(), getattr(runner.model, "logitsurgery_rescue", None)
    if batch is None or rescue is None or not batch.requests:
        return None
    return needs_of(batch.requests, [states_each] * len(batch.requests), rescue.settings.exact_top)


def _demand_in_place(runner: Any, forward_batch: Any) -> Demand | None:
    """For a head that runs inside the forward pass: a prefill's last token, or the verification of drafts."""
    batch = _BATCH.get()
    if batch is None or forward_batch.return_logprob or forward_batch.is_prefill_only:
        return None
    if forward_batch.token_indices_to_pool is not None or forward_batch.multi_item_delimiter_indices is not None:
        return None
    if any(request is None or request.edits for request in batch.requests):
        return None
    needs = _needs(runner, 1)
    if needs is None:
        return None
    if not forward_batch.forward_mode.is_target_verify():
        return Demand(needs)
    # A request may have any number of drafts here, so all must want the same.
    return Demand(needs[:1]) if len(set(needs)) == 1 else None


def _forward(original: Original, runner: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
    updates.before_step(was_idle=False)
    demand = unless_changed("SGLang", _demand_in_place, runner, forward_batch)
    with setting(ASKED, demand):
        output = original(runner, forward_batch, *args, **kwargs)
    hide_states(runner.model, output.logits_output)
    batch = _BATCH.get()
    will_sample = batch is not None and batch.will_sample and not forward_batch.is_prefill_only
    if is_unfinished(output.logits_output) and not will_sample:
        finish(output.logits_output, None)
    return output


def _sample(original: Original, runner: Any, logits_output: Any, forward_batch: Any, **kwargs: Any) -> Any:
    if is_unfinished(logits_output):
        finish(logits_output, unless_changed("SGLang", _demand_at_sampling, runner, forward_batch))
    return original(runner, logits_output, forward_batch, **kwargs)


def _demand_at_sampling(runner: Any, forward_batch: Any) -> Demand | None:
    from sglang.srt.sampling.sampling_pipeline import _adjust_before_watermark

    needs, batch, head = _needs(runner, 1), _BATCH.get(), runner.model.logitsurgery_rescue.head
    if needs is None or batch is None or head is None or not head.screens(len(needs), needs):
        return None
    if not any(request and request.edits for request in batch.requests):
        return Demand(needs)

    def edit(probe: Tensor) -> None:
        _adjust_before_watermark(probe, forward_batch.sampling_info)

    return Demand(needs, probe_roles(edit, range(len(needs)), forward_batch.sampling_info.vocab_size, head.rows.device))
