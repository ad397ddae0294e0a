"""The entry point for transformers, which the package exports as `logitsurgery.load_model`."""

from logitsurgery.runtime_patch.engines.transformers.load import load_model

__all__ = ["load_model"]
