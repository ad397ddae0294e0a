"""A pruned head in vLLM: K logits become V, row numbers become token ids, and other keepsets are kept out."""

import functools
import json
from typing import Any

import torch

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engine.hooks import Hook, Original, install, missing
from logitsurgery.runtime_patch.engine.loading import Build
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.marker import Marker, read_marker
from logitsurgery.runtime_patch.heads.pruned import Scatter, announce

_WORKER = "vllm.v1.worker.gpu_worker:Worker"


def attach(marker: Marker, build: Build, model: Any, model_config: Any) -> None:
    """Finish a model whose checkpoint stores K rows."""
    model.logitsurgery_marker = marker
    guards: list[Hook] = [
        (_WORKER, "reload_weights", _reload_weights, ()),
        (_WORKER, "start_weight_update", _start_weight_update, ()),
    ]
    if missing(guards):
        raise SurgeryError(f"This vLLM has changed {', '.join(missing(guards))}. Upgrade logitsurgery.")
    install(guards)
    if marker.rescue:
        return
    for head in build.heads:
        head.scatter = Scatter(marker, next(head.parameters()).device)
        announce(model_config.model, marker, head)
    if build.heads and marker.drops_tokens and model_config.runner_type == "generate":
        head = build.heads[0]
        needs_remask = _revives_dropped_tokens(model, head, model_config)
        model.compute_logits = _guarded(model.compute_logits, head.scatter, needs_remask)


@torch.no_grad()
def _revives_dropped_tokens(model: Any, head: Any, model_config: Any) -> bool:
    """Some classes cap their logits after the processor, which turns the fill into a logit like any other."""
    head.logitsurgery_stand_in = True
    try:
        states = torch.ones((1, head.embedding_dim), dtype=model_config.dtype, device=head.scatter.keep_ids.device)
        logits = model.compute_logits(states)
        return logits is None or not head.scatter.survives(logits)
    except Exception:  # A class may not be ready to run yet. Masking again is always right.
        return True
    finally:
        del head.logitsurgery_stand_in


def _guarded(compute_logits: Original, scatter: Scatter, needs_remask: bool) -> Original:
    @functools.wraps(compute_logits)
    def wrapper(*args: Any, **kwargs: Any) -> torch.Tensor | None:
        logits = compute_logits(*args, **kwargs)
        if logits is None:
            return None
        return scatter.remask(logits) if needs_remask else scatter.check_width(logits)

    return wrapper


def _stored_marker(worker: Any) -> Marker | None:
    """The marker of the worker's model, if its rows stand for other tokens than an ordinary head's."""
    marker = getattr(worker.get_model(), "logitsurgery_marker", None)
    return marker if marker and marker.kept < marker.full_vocab else None


def _refuse_update(reason: str) -> SurgeryError:
    return SurgeryError(
        f"This model's head holds the rows of one keepset, and {reason}. Restart the engine on the new checkpoint, or "
        "serve the source model with LOGITSURGERY_RESCUE=1, which follows weight updates."
    )


def _reload_weights(
    original: Original,
    worker: Any,
    weights_iterator: Any = None,
    weights_path: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    marker = _stored_marker(worker)
    if marker and weights_iterator is not None:
        raise _refuse_update("bare tensors don't say which keepset they have")
    if marker and (weights_path or read_marker(worker.model_config.hf_config)):
        path = weights_path or worker.model_config.model
        files = ModelFiles(path, None if weights_path else worker.model_config.revision)
        new = read_marker(json.loads(files.need("config.json").read_bytes()), path)
        same_rows = new is not None and new.replaces_head and (new.kind, new.keep_ids) == (marker.kind, marker.keep_ids)
        if not same_rows or (marker.rescue and path != worker.model_config.model):
            raise _refuse_update(f"{path} has another")
    return original(worker, weights_iterator, weights_path, *args, **kwargs)


def _start_weight_update(original: Original, worker: Any, *args: Any, **kwargs: Any) -> Any:
    if _stored_marker(worker):
        raise _refuse_update("a trainer's tensors don't say which keepset they have")
    return original(worker, *args, **kwargs)


def widen_logits(original: Original, processor: Any, lm_head: Any, *args: Any, **kwargs: Any) -> Any:
    logits = original(processor, lm_head, *args, **kwargs)  # These are already capped and scaled.
    if not hasattr(lm_head, "logitsurgery_marker") or logits is None or processor.logits_as_input:
        return logits
    # A drafter that shares the head may have a smaller vocabulary.
    return lm_head.scatter(logits)[..., : processor.org_vocab_size]


def refuse_ungathered(
    original: Original,
    processor: Any,
    hidden_states: torch.Tensor,
    lm_head: Any,
    embedding_bias: torch.Tensor | None,
    skip_gather: bool = False,
    **kwargs: Any,
) -> Any:
    marker = getattr(lm_head, "logitsurgery_marker", None)
    if marker and skip_gather and marker.drops_tokens:
        raise SurgeryError("This model reads ungathered logits, whose columns are not token ids on a pruned head.")
    if hasattr(lm_head, "logitsurgery_stand_in"):  # Only what follows the product is being tried out.
        return hidden_states.new_ones((len(hidden_states), lm_head.scatter.kept))
    return original(processor, hidden_states, lm_head, embedding_bias, skip_gather, **kwargs)


def top_tokens(original: Original, processor: Any, lm_head: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    rows = original(processor, lm_head, *args, **kwargs)
    return lm_head.scatter.token_ids(rows) if hasattr(lm_head, "logitsurgery_marker") else rows
