"""The `sglang.srt.plugins` entry point. `engines/sglang/` does the work."""

from logitsurgery.runtime_patch.engines.sglang import load


def register() -> None:
    """Install the hooks. SGLang only logs what a plugin raises here, so a model is refused later, from a hook."""
    load.register()
