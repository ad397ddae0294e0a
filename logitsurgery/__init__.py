"""Faster LLM decoding from a smaller output head.

The names in `__all__` are the public interface; every submodule is internal. They are imported on first use, so
that the command line and the engine plugins start without loading what they don't need.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from logitsurgery.runtime_patch.errors import SurgeryError
    from logitsurgery.runtime_patch.transformers_adapter import load_model
    from logitsurgery.surgery.bench.run import bench
    from logitsurgery.surgery.checkpoint.inspection import inspect
    from logitsurgery.surgery.checkpoint.stored_head import head_rows
    from logitsurgery.surgery.keepset.build import build_keepset
    from logitsurgery.surgery.keepset.exchange import export
    from logitsurgery.surgery.prune import prune
    from logitsurgery.surgery.verify.record import record
    from logitsurgery.surgery.verify.run import verify

_HOMES = {
    "SurgeryError": "runtime_patch.errors",
    "bench": "surgery.bench.run",
    "build_keepset": "surgery.keepset.build",
    "export": "surgery.keepset.exchange",
    "head_rows": "surgery.checkpoint.stored_head",
    "inspect": "surgery.checkpoint.inspection",
    "load_model": "runtime_patch.transformers_adapter",
    "prune": "surgery.prune",
    "record": "surgery.verify.record",
    "verify": "surgery.verify.run",
}
__all__ = [
    "SurgeryError",
    "bench",
    "build_keepset",
    "export",
    "head_rows",
    "inspect",
    "load_model",
    "prune",
    "record",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
