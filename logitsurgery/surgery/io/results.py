"""What the results of all commands share."""

from dataclasses import fields, is_dataclass
from typing import Any

_WIDTH = 110  # A longer value is cut to this many characters.
_ITEMS = 12  # A longer list is cut to this many lines.


class Readable:
    """A notebook shows such a dataclass with one field on each line."""

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        lines = [type(self).__name__]
        for name, value in _set_fields(self).items():
            if isinstance(value, list) and not isinstance(value[0], int | float):
                lines.append(f"  {name}:")
                lines += [f"    {_brief(item)}" for item in value[:_ITEMS]]
                if len(value) > _ITEMS:
                    lines.append(f"    and {len(value) - _ITEMS} more")
            else:
                lines.append(f"  {name}: {_brief(value)}")
        return "\n".join(lines)


def _set_fields(result: Any) -> dict[str, Any]:
    values = {field.name: getattr(result, field.name) for field in fields(result)}
    return {name: value for name, value in values.items() if value not in (None, [], {})}


def _brief(value: Any) -> str:
    if isinstance(value, str):
        return value if value.isprintable() else repr(value)
    if isinstance(value, float):
        return f"{value:.4g}"
    if is_dataclass(value):
        text = ", ".join(f"{name}={_brief(inner)}" for name, inner in _set_fields(value).items())
    elif isinstance(value, dict):
        text = "; ".join(f"{name}: {_brief(inner)}" for name, inner in value.items())
    elif isinstance(value, list | tuple):
        text = f"[{', '.join(map(_brief, value))}]"
    else:
        text = str(value)
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH - 3]}..."
