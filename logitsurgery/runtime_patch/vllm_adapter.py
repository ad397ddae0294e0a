"""The `vllm.general_plugins` entry point. `engines/vllm/` does the work."""

from logitsurgery.runtime_patch.engines.vllm import load


def register() -> None:
    """Install the hooks. vLLM may call `register` more than once in a process."""
    load.register()
