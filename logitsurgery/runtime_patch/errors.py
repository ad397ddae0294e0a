"""The one exception that logitsurgery raises on purpose."""

from typing import Any


class SurgeryError(ValueError):
    """Bad input, or a job that can't be done right. The message names the cause and the way out."""


def check_format_version(found: Any, newest: int, what: str) -> None:
    """Refuse a stored file that this release can't be sure to read correctly."""
    if type(found) is not int or found < 1:
        raise SurgeryError(f"{what} has no valid format_version (found {found!r}). Write it again.")
    if found > newest:
        raise SurgeryError(
            f"{what} has format_version {found}, and this logitsurgery reads up to {newest}. Upgrade logitsurgery."
        )
