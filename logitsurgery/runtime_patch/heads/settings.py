"""Whether a model is rescued, and how: from the environment, the checkpoint's marker and the engine's override."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.config import setting
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.heads.switch import on_or_off, switch_is_on

AUDIT = "LOGITSURGERY_AUDIT"
MAX_STATES = "LOGITSURGERY_MAX_STATES"
OVERRIDE = "logitsurgery_rescue"  # The key in a model's config, where an engine's override puts it.
_OVERRIDABLE = ("max_states", "audit")


@dataclass(frozen=True)
class RescueSettings:
    max_states: int | None = None  # Use the screen for steps of up to this many states. None: time it at load.
    audit: float = 0.0  # The share of steps that are checked against the dense product.

    def __post_init__(self) -> None:
        if self.max_states is not None and (type(self.max_states) is not int or self.max_states < 0):
            raise SurgeryError(f"max_states ({MAX_STATES}) is {self.max_states!r}. Use a whole number of 0 or more.")
        if type(self.audit) not in (int, float) or not 0 <= self.audit <= 1:
            raise SurgeryError(f"audit ({AUDIT}) is {self.audit!r}. Use a share of steps, such as 0.01.")


def environment_settings() -> RescueSettings:
    """The settings of a model that is to be rescued, before any override."""
    return RescueSettings(max_states=_number(MAX_STATES, int), audit=_number(AUDIT, float) or 0.0)


def find_settings(config: Any, marker: Marker | None) -> RescueSettings | None:
    """A model's rescue settings, or None if nothing asks for rescue. The override wins over marker and environment."""
    override = setting(config, OVERRIDE)
    if isinstance(override, Mapping):
        if unknown := override.keys() - set(_OVERRIDABLE):
            raise SurgeryError(f"{OVERRIDE} has no setting {min(unknown)!r}. It takes {', '.join(_OVERRIDABLE)}.")
        return replace(environment_settings(), **override)
    if override is not None:
        wanted = on_or_off(str(override), OVERRIDE)
    else:
        wanted = switch_is_on() or (marker is not None and marker.rescue is not None)
    return environment_settings() if wanted else None


def _number(variable: str, kind: type) -> Any:
    text = os.environ.get(variable, "").strip()
    try:
        return kind(text) if text else None
    except ValueError:
        example = "a share of steps, such as 0.01" if kind is float else "a whole number"
        raise SurgeryError(f"{variable} is {text!r}. Use {example}.") from None
