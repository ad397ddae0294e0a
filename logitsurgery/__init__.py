"""Faster LLM decoding from a smaller output head.

The names in `__all__` are the public interface; every submodule is internal. They are imported on first use, so
that the command line and the engine plugins start without loading what they don't need.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

if TYPE_CHECKING:
    from logitsurgery.errors import SurgeryError
    from logitsurgery.runtime_patch.transformers_adapter import RescueHandle, allow_estimates, load_model, rescue
    from logitsurgery.surgery.commands.bench import bench
    from logitsurgery.surgery.commands.build_keepset import build_keepset
    from logitsurgery.surgery.commands.compare import compare
    from logitsurgery.surgery.commands.evaluate import evaluate
    from logitsurgery.surgery.commands.export import export
    from logitsurgery.surgery.commands.head_rows import head_rows
    from logitsurgery.surgery.commands.inspect import inspect
    from logitsurgery.surgery.commands.prune import prune
    from logitsurgery.surgery.commands.record import record
    from logitsurgery.surgery.commands.replay import replay
    from logitsurgery.surgery.commands.run import prepare_run
    from logitsurgery.surgery.commands.verify import verify
    from logitsurgery.surgery.io.progress import quiet

_HOMES = {
    "RescueHandle": "runtime_patch.transformers_adapter",
    "SurgeryError": "errors",
    "allow_estimates": "runtime_patch.transformers_adapter",
    "bench": "surgery.commands.bench",
    "build_keepset": "surgery.commands.build_keepset",
    "compare": "surgery.commands.compare",
    "evaluate": "surgery.commands.evaluate",
    "export": "surgery.commands.export",
    "head_rows": "surgery.commands.head_rows",
    "inspect": "surgery.commands.inspect",
    "load_model": "runtime_patch.transformers_adapter",
    "prepare_run": "surgery.commands.run",
    "prune": "surgery.commands.prune",
    "quiet": "surgery.io.progress",
    "record": "surgery.commands.record",
    "replay": "surgery.commands.replay",
    "rescue": "runtime_patch.transformers_adapter",
    "verify": "surgery.commands.verify",
}
__all__ = [
    "RescueHandle",
    "SurgeryError",
    "allow_estimates",
    "bench",
    "build_keepset",
    "compare",
    "evaluate",
    "export",
    "head_rows",
    "inspect",
    "load_model",
    "prepare_run",
    "prune",
    "quiet",
    "record",
    "replay",
    "rescue",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
