"""The one walk over a config's levels. A multimodal model keeps its language model's settings in a nested config."""

from collections.abc import Mapping
from typing import Any

TEXT_CONFIG = "text_config"


def value_of(level: Any, key: str) -> Any:
    """A key of one level, which is a dict or a transformers object."""
    return level.get(key) if isinstance(level, Mapping) else getattr(level, key, None)


def levels(config: Any) -> list[Any]:
    """The whole config, and then the language model's own if it has one."""
    nested = value_of(config, TEXT_CONFIG)
    return [config, nested] if nested else [config]


def setting(config: Any, *keys: str) -> Any:
    """The value of the first of these keys that is set. The language model's own level wins."""
    for key in keys:
        for level in reversed(levels(config)):
            value = value_of(level, key)
            if value is not None:
                return value
    return None
