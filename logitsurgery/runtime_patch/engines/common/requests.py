"""What both engines' `requests.py` share: finding the settings that a request has changed."""

from functools import cache
from typing import Any


@cache
def _defaults(kind: type) -> Any:
    return kind()


def changed_fields(params: Any, engines_class: type) -> set[str]:
    """The fields of a request's `SamplingParams` that differ from the defaults. A subclass's own fields count too."""
    defaults = _defaults(engines_class)
    return {name for name in params.__struct_fields__ if getattr(params, name) != getattr(defaults, name, None)}
