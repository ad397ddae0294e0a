"""`--version`: what a bug report needs to say about this machine."""

import importlib.metadata
import os
import platform
import shutil
from collections.abc import Iterator

_PACKAGES = ("vllm", "sglang", "transformers", "torch", "triton")


def describe_environment() -> Iterator[str]:
    """One line at a time, since the last ones wait for torch."""
    yield f"Python {platform.python_version()} on {platform.platform()}"
    for package in _PACKAGES:
        try:
            yield f"{package} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"{package} is not installed"
    yield f"llama-server is {shutil.which('llama-server') or 'not on PATH'}"
    for name in sorted(os.environ):
        if name.startswith("LOGITSURGERY_") and "KEY" not in name.split("_"):
            yield f"{name}={os.environ[name]}"
    try:
        from logitsurgery.runtime_patch.kernels.choose import KERNELS
    except Exception as error:  # A broken torch is what such a report is often about.
        yield f"No kernel can run, because {error!r} was raised"
        return
    for name, kernel in KERNELS.items():
        reason = kernel.unavailable()
        yield f"Kernel {name} can't run, because {reason}" if reason else f"Kernel {name} can run"
