"""The one walk over a config's levels. A multimodal model keeps its language model's settings in a nested config."""

from collections.abc import Mapping
from typing import Any

# Of several nested configs that have a vocabulary, the language model's is named like one of these.
_LANGUAGE_WORDS = ("text", "llm", "language", "thinker", "transformer_layer")


def value_of(level: Any, key: str) -> Any:
    """A key of one level, which is a dict or a transformers object."""
    return level.get(key) if isinstance(level, Mapping) else getattr(level, key, None)


def named_levels(config: Any) -> dict[str, Any]:
    """The whole config, and each nested one down to the language model's, by the prefix of its keys."""
    key = _language_key(config)
    if key is None:
        return {"": config}
    return {"": config, **{f"{key}.{prefix}": level for prefix, level in named_levels(value_of(config, key)).items()}}


def levels(config: Any) -> list[Any]:
    return list(named_levels(config).values())


def setting(config: Any, *keys: str) -> Any:
    """The value of the first of these keys that is set. The language model's own level wins."""
    innermost_first = levels(config)[::-1]
    for key in keys:
        for level in innermost_first:
            value = value_of(level, key)
            if value is not None:
                return value
    return None


def _language_key(level: Any) -> str | None:
    if value_of(level, "text_config"):
        return "text_config"
    if value_of(level, "vocab_size") is not None and value_of(level, "hidden_size") is not None:
        return None
    entries = level if isinstance(level, Mapping) else vars(level)
    nested = [key for key, value in entries.items() if isinstance(value, Mapping) or hasattr(value, "to_dict")]
    with_vocabulary = [key for key in nested if setting(entries[key], "vocab_size") is not None]
    named = [key for key in with_vocabulary if any(word in str(key) for word in _LANGUAGE_WORDS)]
    if named:
        return named[0]
    is_only_vocabulary = len(with_vocabulary) == 1 and value_of(level, "vocab_size") is None
    return with_vocabulary[0] if is_only_vocabulary else None
