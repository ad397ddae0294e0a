"""The routes by which weights can change in SGLang: messages to a scheduler, and direct calls of its updater."""

from typing import Any

from logitsurgery.runtime_patch.engines.common import updates
from logitsurgery.runtime_patch.engines.common.hooks import Original, install
from logitsurgery.runtime_patch.engines.sglang import contract

# These messages arrive in the course of serving, and write to no weight. Any other message may.
_READ_ONLY = frozenset(
    [
        "TokenizedGenerateReqInput",
        "BatchTokenizedGenerateReqInput",
        "TokenizedEmbeddingReqInput",
        "BatchTokenizedEmbeddingReqInput",
        "AbortReq",
        "OpenSessionReqInput",
        "CloseSessionReqInput",
        "GetInternalStateReq",
        "FlushCacheReqInput",
    ]
)


def watch(model: Any) -> None:
    """Hook every route to the weights. The caller must first check `contract.UPDATES`."""
    writers = dict.fromkeys(contract.WRITERS, updates.may_write)
    install({contract.DISPATCH: _dispatch, contract.FORWARD: _forward, **writers})
    updates.watch_load_weights(model)


def _dispatch(original: Original, dispatcher: Any, obj: Any) -> Any:
    if type(obj).__name__ in _READ_ONLY:
        return original(dispatcher, obj)
    return updates.may_write(original, dispatcher, obj)


def _forward(original: Original, *args: Any, **kwargs: Any) -> Any:
    updates.before_step()
    return original(*args, **kwargs)
