"""A pruned head in vLLM: K logits become V, row numbers become token ids, and other keepsets are kept out."""

import functools
import json
from importlib.metadata import entry_points
from typing import Any

from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.common.hooks import Original, install, wrap
from logitsurgery.runtime_patch.engines.common.state import HeadState, scatter_of, state_of
from logitsurgery.runtime_patch.engines.common.stored_head import update_refusal
from logitsurgery.runtime_patch.engines.vllm import contract
from logitsurgery.runtime_patch.engines.vllm.probe import Probe
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.marker import read_marker
from logitsurgery.runtime_patch.heads.choose import HeadChoice
from logitsurgery.runtime_patch.heads.pruned import Scatter


def attach(state: HeadState, model: Any, model_config: Any) -> None:
    """Finish a loaded model whose checkpoint stores K rows."""
    install({contract.RELOAD_WEIGHTS: _reload_weights, contract.START_WEIGHT_UPDATE: _start_weight_update})
    scatter = state.scatter
    if scatter and scatter.drops_tokens and model_config.runner_type == "generate":
        if model_config.logits_processors or entry_points(group="vllm.logits_processors"):
            scatter.allow_mixing()
        check = scatter.remask if _revives_dropped_tokens(model, scatter, model_config) else scatter.check_width
        wrap(model, "compute_logits", functools.partial(_checked_logits, check))


def _revives_dropped_tokens(model: Any, scatter: Scatter, model_config: Any) -> bool:
    """Whether the class caps its logits after the processor, which would give dropped tokens an ordinary logit."""
    head = next(module for module in model.modules() if scatter_of(module) and hasattr(module, "embedding_dim"))
    states = scatter.keep_ids.new_ones((1, head.embedding_dim), dtype=model_config.dtype)
    probe = Probe(lambda layer, given: given.new_ones((len(given), layer.num_embeddings_per_partition)))
    try:
        logits = probe.run(model, states)
        return logits is None or not scatter.survives(logits)
    except Exception:  # The class may not be ready to run yet. Masking again is always right.
        return True


def _checked_logits(check: Original, compute_logits: Original, *args: Any, **kwargs: Any) -> Tensor | None:
    logits = compute_logits(*args, **kwargs)
    return None if logits is None else check(logits)


def _tied_to_keepset(worker: Any) -> HeadChoice | None:
    """The `HeadChoice` of the worker's model if its checkpoint stores fewer than V rows, and otherwise None."""
    state = state_of(worker.get_model())
    stored = state.choice.stored if state else None
    return state.choice if state and stored and stored.kept < stored.full_vocab else None


def _reload_weights(
    original: Original,
    worker: Any,
    weights_iterator: Any = None,
    weights_path: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    choice = _tied_to_keepset(worker)
    if choice and weights_iterator is not None:
        raise update_refusal("bare tensors don't say which keepset they have")
    # A checkpoint of PCK-04 has no marker. Only its own files may be read again.
    if choice and (weights_path or read_marker(worker.model_config.hf_config)):
        path = weights_path or worker.model_config.model
        files = ModelFiles(path, None if weights_path else worker.model_config.revision)
        if not choice.can_reload(read_marker(json.loads(files.need("config.json").read_bytes()), path), path):
            raise update_refusal(f"{path} has another")
    return original(worker, weights_iterator, weights_path, *args, **kwargs)


def _start_weight_update(original: Original, worker: Any, *args: Any, **kwargs: Any) -> Any:
    if _tied_to_keepset(worker):
        raise update_refusal("a trainer's tensors don't say which keepset they have")
    return original(worker, *args, **kwargs)


def widen_logits(original: Original, processor: Any, lm_head: Any, *args: Any, **kwargs: Any) -> Any:
    logits = original(processor, lm_head, *args, **kwargs)  # The logits are already capped and scaled.
    scatter = scatter_of(lm_head)
    if scatter is None or logits is None or processor.logits_as_input:
        return logits
    # A drafter that shares the head may have a smaller vocabulary.
    return scatter(logits)[..., : processor.org_vocab_size]


def refuse_ungathered(
    original: Original,
    processor: Any,
    hidden_states: Tensor,
    lm_head: Any,
    embedding_bias: Tensor | None,
    skip_gather: bool = False,
    **kwargs: Any,
) -> Any:
    if skip_gather and (scatter := scatter_of(lm_head)) and scatter.drops_tokens:
        raise SurgeryError("This model reads ungathered logits, whose columns are not token ids on a pruned head.")
    return original(processor, hidden_states, lm_head, embedding_bias, skip_gather, **kwargs)


def top_tokens(original: Original, processor: Any, lm_head: Any, *args: Any, **kwargs: Any) -> Tensor:
    return token_ids(lm_head, original(processor, lm_head, *args, **kwargs))


def token_ids(lm_head: Any, rows: Tensor) -> Tensor:
    scatter = scatter_of(lm_head)
    return scatter.token_ids(rows) if scatter else rows
