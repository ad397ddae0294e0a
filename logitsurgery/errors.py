"""The one exception that logitsurgery raises on purpose."""

from typing import Any

NEEDS_LISTED_ONLY = (
    "A server lists only its top tokens, which bounds KL from below alone, so that gate can't pass. Add --listed-only "
    "to gate on what the lists show."
)


class SurgeryError(ValueError):
    """Bad input, or a job that can't be done right. The message names the cause and the way out."""


class NewerFormat(SurgeryError):
    """A file from a later release, as opposed to a damaged one."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def refuse_any(*faults: tuple[object, str]) -> None:
    """Raise the message of the first fault whose condition holds."""
    for holds, message in faults:
        if holds:
            raise SurgeryError(message)


def check_format_version(found: Any, newest: int, what: str) -> None:
    """Refuse a stored file that this release can't be sure to read correctly."""
    if type(found) is not int or found < 1:
        raise SurgeryError(f"{what} has no valid format_version (found {found!r}). Write it again.")
    if found > newest:
        raise NewerFormat(
            f"{what} has format_version {found}, and this logitsurgery reads up to {newest}. Upgrade logitsurgery."
        )
