"""The `sglang.srt.plugins` entry point. `engines/sglang/` does the work."""

from logitsurgery.runtime_patch.engines.sglang import load


def register() -> None:
    """SGLang only logs what a plugin raises, so every refusal lies in a hook."""
    load.register()
