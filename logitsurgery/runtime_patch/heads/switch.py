"""Reads `LOGITSURGERY_RESCUE`. This module imports no torch, since the llama.cpp launcher uses it too."""

import os

from logitsurgery.errors import SurgeryError

SWITCH = "LOGITSURGERY_RESCUE"
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def on_or_off(text: str, name: str) -> bool:
    if text.lower() not in (*_ON, *_OFF):
        raise SurgeryError(f"{name} is {text!r}. Use 1 or true to turn rescue on, and 0 or false to turn it off.")
    return text.lower() in _ON


def switch_is_on() -> bool:
    """Whether LOGITSURGERY_RESCUE asks for rescue. Raises for a value that is not understood."""
    return on_or_off(os.environ.get(SWITCH, "").strip() or "0", SWITCH)


def switched_off() -> str | None:
    """Why LOGITSURGERY_RESCUE forbids rescue, or None. A value that is not understood counts as off."""
    text = os.environ.get(SWITCH, "").strip()
    if not text or text.lower() in _ON:
        return None
    return f"{SWITCH} is {text}" if text.lower() in _OFF else f"{SWITCH} is {text!r}, which is neither 1 nor 0"
