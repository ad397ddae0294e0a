"""Renumbers the settings that hold token ids or a vocabulary's size, in any config. A key's name says what it holds."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.config import levels
from logitsurgery.surgery.trim.ids import IdMap

_IDS = re.compile(
    r"(^|[_.])(token_(ids?|index|indices)(_list)?|suppress_tokens|words_ids|sequence_bias|padding_idx"
    r"|(bos|eos|eot|eod|pad|unk)_(ids?|index))$"
)
_TEXT_SIZE = re.compile(r"(^|\.)_?(padded_|unpadded_)?vocab_size(_unpadded)?$")
_OTHER_BOUNDARY = re.compile(r"(^|\.)(vocab_size_per_layer_input|vocab_offset)$")
_COMPUTES_WITH_IDS = re.compile(
    r"(?<!no_repeat_)(?<!matching_)ngram|engram|hash|\.ple\.|centroid|token_(map|offset)|vocabulary_map|_to_id$"
    r"|forced_decoder_ids|token_ids_|draft_vocab"
)
_MAY_BE_ID = re.compile(r"_(ids?|index|idx)$")
_NO_ID = re.compile(r"layer|expert|label|type_id|^(additional|type|mel|audio)_vocab|divisible|multiple")
_SIZE = re.compile(
    r"size|len(gth)?s?(_|$)|dim|position|window|(^|_)((num|n|d|max|min)_|rate|top_k)|theta|base|width|height|count|pixels"
)


def named_ids(config: Any) -> set[int]:
    """Every id that a config's settings need."""
    ids = {token for key, value in settings_in(config) if _IDS.search(key) for token in _ids_in(key, value)}
    for level in _dicts(config):
        if type(level.get("vocab_offset")) is int:  # Such a level's ids are found by subtraction, so all must stay.
            ids.update(range(level["vocab_offset"], level["vocab_offset"] + level.get("vocab_size", 0)))
    return ids


def id_settings(config: Any) -> dict[str, list[int]]:
    """The token ids in each setting that holds any, by the setting's path."""
    return {key: list(_ids_in(key, value)) for key, value in settings_in(config) if _IDS.search(key)}


def settings_in(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from settings_in(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _dicts(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        for inner in value.values():
            yield from _dicts(inner)


def _numbers(value: Any) -> Iterator[int]:
    if type(value) is int:
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _numbers(inner)


def _ids_in(key: str, value: Any) -> Iterator[int]:
    return _numbers([ids for ids, _ in value or ()] if key.endswith("sequence_bias") else value)


@dataclass(frozen=True)
class Renumbering:
    ids: IdMap
    added: Collection[int]  # The old ids of the special and added tokens.
    where: str  # The file's name, for messages.

    def config(self, config: dict[str, Any]) -> dict[str, Any]:
        return self._level(config, levels(config))

    def _level(self, level: dict[str, Any], text_levels: list[Any]) -> dict[str, Any]:
        """Renumber one level of a config.

        A nested config may have a vocabulary of its own, as an audio codec's does.
        """
        own_size = level.get("vocab_size")
        is_text = own_size in (None, self.ids.vocab) or any(level is one for one in text_levels)
        renumbered: dict[str, Any] = {}
        for key, value in level.items():
            is_nested = isinstance(value, dict) and not any(one.search(str(key)) for one in (_IDS, _COMPUTES_WITH_IDS))
            if is_nested:
                renumbered[key] = self._level(value, text_levels)
            elif isinstance(value, list) and value and all(isinstance(inner, dict) for inner in value):
                renumbered[key] = [self._level(inner, text_levels) for inner in value]
            elif not is_text and _TEXT_SIZE.search(str(key)):
                renumbered[key] = value
            else:
                renumbered[key] = self.setting(str(key), value)
                if not is_text and _IDS.search(str(key)) and renumbered[key] != value:
                    raise self._refusal(key, f"lies beside a vocab_size of {own_size}, so it may not be a text token")
        return renumbered

    def setting(self, key: str, value: Any) -> Any:
        numbers = list(_numbers(value))
        if not any(numbers):
            return value
        if _COMPUTES_WITH_IDS.search(key):
            raise self._refusal(key, "suggests that the model computes with token ids")
        if _IDS.search(key):
            if key == "sequence_bias":
                return [[self._renumbered(key, ids), bias] for ids, bias in value]
            return self._renumbered(key, value)
        if type(value) is int and (_TEXT_SIZE.search(key) or _OTHER_BOUNDARY.search(key)):
            return self.ids.count_below(value)
        moved = [number for number in numbers if number not in self.ids or self.ids.new(number) != number]
        if not moved or _NO_ID.search(key):
            return value
        if _MAY_BE_ID.search(key) and all(number in self.added for number in moved):
            return self._renumbered(key, value)
        is_special = any(number in self.added for number in moved) and not _SIZE.search(key)
        names_tokens = key.endswith("_tokens" if isinstance(value, list) else "_token") and not _SIZE.search(key)
        if is_special or (names_tokens and "per_token" not in key) or _MAY_BE_ID.search(key) or "vocab" in key:
            raise self._refusal(key, f"holds {moved[0]}, which may or may not stand for a token")
        return value

    def _renumbered(self, key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._renumbered(key, inner) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._renumbered(key, inner) for inner in value)
        if type(value) is int and value not in self.ids:
            raise self._refusal(key, f"holds the id {value}, which is dropped")
        return self.ids.new(value) if type(value) is int else value

    def _refusal(self, key: str, reason: str) -> SurgeryError:
        return SurgeryError(f"Can't trim: {key} in {self.where} {reason}. Rescue and pruning keep every id as it is.")


def with_defaults(stated: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """`stated`, plus each setting that differs between `before` and `after`, since class defaults hold old ids too."""
    merged = dict(stated)
    for key, value in after.items():
        if value != before[key]:
            is_nested = isinstance(value, dict) and isinstance(stated.get(key), dict)
            merged[key] = with_defaults(stated[key], before[key], value) if is_nested else stated.get(key) or value
    return merged
