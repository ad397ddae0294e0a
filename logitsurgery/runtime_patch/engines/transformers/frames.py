"""Reads the call stack, for `allow_estimates` and a pruned head's stand-in."""

from collections.abc import Iterator
from types import FrameType


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame, then its caller, and so on."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__") or "code with no module")
