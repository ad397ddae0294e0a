"""The routes by which weights can change in vLLM: calls into a worker, and user code beside an in-process engine."""

from typing import Any

from logitsurgery.runtime_patch.engines.common import updates
from logitsurgery.runtime_patch.engines.common.hooks import Original, install
from logitsurgery.runtime_patch.engines.vllm import contract

# vLLM makes these calls in the course of serving, and they write to no weight. Any other call may.
_READ_ONLY = frozenset(
    [
        "execute_model",
        "sample_tokens",
        "take_draft_token_ids",
        "execute_dummy_batch",
        "check_health",
        "probe_forward",
        "synchronize_device",
        "get_supported_tasks",
        "list_loras",
        "reset_mm_cache",
        "reset_encoder_cache",
        "extend_kv_cache",
        "set_kv_cache_reclaimable",
        "has_incomplete_weight_update",
        "release_late_interaction_query_cache",
    ]
)


def watch(model: Any) -> None:
    """Hook every route to the weights. The caller must first check `contract.UPDATES`."""
    install(
        {
            contract.RUN_METHOD: _run_method,
            contract.EXECUTE_RPC: _execute_rpc,
            contract.ADD_REQUEST_IN_PROCESS: _add_request_in_process,
            contract.WORKER_STEP: _worker_step,
            # A trainer's own executor may call the worker's update methods directly.
            **dict.fromkeys(contract.WRITERS, updates.may_write),
        }
    )
    updates.watch_load_weights(model)


def _call(method: Any, original: Original, *args: Any, **kwargs: Any) -> Any:
    """Run a call into a worker, noting that it may write weights. `method` is a name or a (pickled) function."""
    if isinstance(method, str) and method in _READ_ONLY:
        return original(*args, **kwargs)
    return updates.may_write(original, *args, **kwargs)


def _run_method(original: Original, obj: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    """`collective_rpc` arrives here in the engine's own process, and in a Ray actor."""
    return _call(method, original, obj, method, *args, **kwargs)


def _execute_rpc(original: Original, process: Any, rpc_request: tuple[Any, ...]) -> Any:
    """`collective_rpc` arrives here in a worker process. From vLLM 0.36 on, a number comes before the method."""
    method = rpc_request[1] if isinstance(rpc_request[0], int) else rpc_request[0]
    return _call(method, original, process, rpc_request)


def _add_request_in_process(original: Original, client: Any, request: Any) -> Any:
    """Recheck the weights when an idle in-process engine gets a request: user code may have written to them."""
    if not client.engine_core.scheduler.has_unfinished_requests():
        updates.suspect_a_change()
    return original(client, request)


def _worker_step(original: Original, worker: Any, scheduler_output: Any) -> Any:
    """Check the weights before a step. The check waits for the device, which vLLM forbids later in the step."""
    before_step(scheduler_output)
    return original(worker, scheduler_output)


def before_step(scheduler_output: Any) -> None:
    """Refresh stale screens. Both model runners call this too, because Ray's compiled graphs bypass the worker."""
    if scheduler_output.total_num_scheduled_tokens:
        updates.before_step()
