"""JSON that lies inside a string, as logs and tables store it."""

import ast
import json
import re
from typing import Any

_LONGEST_LITERAL = 1 << 20  # Python's parser takes hundreds of bytes of memory for each character.
_PYTHON_LITERAL = re.compile(r"\s*\[*\{'")
_ITEM_END = re.compile(r"\}(?=\r?\n +\{)")  # numpy prints an array with a line end in place of each comma.
_ESCAPES = re.compile(r"\\\\|(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+")


def unpack(value: Any) -> Any:
    """The list or object that a string holds as JSON, or as pandas prints it. Any other value is returned as it is."""
    if not isinstance(value, str) or value.lstrip()[:1] not in ("[", "{", '"'):
        return value
    try:
        if _PYTHON_LITERAL.match(value) and len(value) <= _LONGEST_LITERAL:
            return json.loads(json.dumps(ast.literal_eval(_ITEM_END.sub("},", value.strip()))))
        inner = unpack(json.loads(value, strict=False))  # Some logs encode a value twice.
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return value if isinstance(inner, str) else inner


def as_written(value: Any) -> str:
    """A value as a model would write it. Escapes such as `\\u0414` in JSON come from whoever stored it."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if "\\u" not in text or text.lstrip()[:1] not in ("[", "{", '"'):
        return text
    try:
        parsed = json.loads(text, strict=False)
    except ValueError:
        return text  # In prose or code, an escape is what was written.
    if isinstance(parsed, str):
        return as_written(parsed)
    return _ESCAPES.sub(_unescaped, text)


def _unescaped(match: re.Match[str]) -> str:
    return match[0] if match[0] == "\\\\" else str(json.loads(f'"{match[0]}"'))
