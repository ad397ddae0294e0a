"""Whether a model is rescued, and how: from the environment, the checkpoint's marker and the engine's override."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.config import setting
from logitsurgery.runtime_patch.format.marker import DEFAULT_EXACT_TOP, Marker
from logitsurgery.runtime_patch.heads.demand import LARGEST_TOP_K
from logitsurgery.runtime_patch.heads.switch import on_or_off, switch_is_on

AUDIT = "LOGITSURGERY_AUDIT"
MAX_STATES = "LOGITSURGERY_MAX_STATES"
OVERRIDE = "logitsurgery_rescue"  # The key in a model's config, where an engine's override puts it.
_OVERRIDABLE = ("exact_top", "candidates", "max_states", "audit")


@dataclass(frozen=True)
class RescueSettings:
    exact_top: int = DEFAULT_EXACT_TOP  # The number of best tokens that are exact, unless the request is known.
    candidates: int = 1  # The least number of rows that are rescored.
    kept: tuple[int, ...] = ()  # Tokens that are always exact.
    max_states: int | None = None  # Use the screen for steps of up to this many states. None: time it at load.
    audit: float = 0.0  # The share of steps that are checked against the dense product.

    def __post_init__(self) -> None:
        if type(self.exact_top) is not int or not 1 <= self.exact_top <= LARGEST_TOP_K:
            raise SurgeryError(f"exact_top is {self.exact_top!r}. Use a whole number from 1 to {LARGEST_TOP_K}.")
        if type(self.candidates) is not int or self.candidates < 1:
            raise SurgeryError(f"candidates is {self.candidates!r}. Use a whole number of 1 or more.")
        if self.max_states is not None and (type(self.max_states) is not int or self.max_states < 0):
            raise SurgeryError(f"max_states ({MAX_STATES}) is {self.max_states!r}. Use a whole number of 0 or more.")
        if type(self.audit) not in (int, float) or not 0 <= self.audit <= 1:
            raise SurgeryError(f"audit ({AUDIT}) is {self.audit!r}. Use a share of steps, such as 0.01.")


def settings_of(marker: Marker | None) -> RescueSettings:
    """The settings of a model that is to be rescued, before any override."""
    settings = RescueSettings(max_states=_number(MAX_STATES, int), audit=_number(AUDIT, float) or 0.0)
    if marker is None or marker.rescue is None:
        return settings
    return replace(
        settings, exact_top=marker.rescue.exact_top, candidates=marker.rescue.candidates, kept=marker.keep_ids
    )


def find_settings(config: Any, marker: Marker | None) -> RescueSettings | None:
    """The settings for a model, or None if nothing asks to rescue it. The override wins over the other two."""
    override = setting(config, OVERRIDE)
    if isinstance(override, Mapping):
        if unknown := override.keys() - set(_OVERRIDABLE):
            raise SurgeryError(f"{OVERRIDE} has no setting {min(unknown)!r}. It takes {', '.join(_OVERRIDABLE)}.")
        return replace(settings_of(marker), **override)
    if override is not None:
        wanted = on_or_off(str(override), OVERRIDE)
    else:
        wanted = switch_is_on() or (marker is not None and marker.rescue is not None)
    return settings_of(marker) if wanted else None


def _number(variable: str, kind: type) -> Any:
    text = os.environ.get(variable, "").strip()
    try:
        return kind(text) if text else None
    except ValueError:
        example = "a share of steps, such as 0.01" if kind is float else "a whole number"
        raise SurgeryError(f"{variable} is {text!r}. Use {example}.") from None
