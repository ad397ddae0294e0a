"""Reads a model class's source, for uses of the head that no hook would see until they had done harm."""

import ast
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any


def reads_head_rows(model: Any, by_index_only: bool) -> str | None:
    """The module and line where the model's code indexes `lm_head.weight` or passes it to a function, or None."""
    for module, node in _nodes(model):
        used = [node.value] if isinstance(node, ast.Subscript) else []
        if not by_index_only:
            used += _operands(node)
        if any(_is_head_weight(value) for value in used):
            return f"{module}, line {getattr(node, 'lineno', 0)}"
    return None


def reads_attribute(model: Any, name: str) -> bool:
    """Whether the model's code reads or writes an attribute of this name."""
    return any(isinstance(node, ast.Attribute) and node.attr == name for _, node in _nodes(model))


def _operands(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        return [*node.args, *(keyword.value for keyword in node.keywords)]
    if isinstance(node, ast.Attribute) and node.attr in ("T", "t", "index_select", "float"):
        return [node.value]
    return []


def _is_head_weight(node: ast.AST) -> bool:
    if not isinstance(node, ast.Attribute) or node.attr != "weight":
        return False
    owner = getattr(node.value, "attr", None) or getattr(node.value, "id", "")
    return owner.endswith("lm_head")


def _nodes(model: Any) -> Iterator[tuple[str, ast.AST]]:
    """All the code in the modules that define the model's class and its bases, but for torch's own."""
    for module in dict.fromkeys(base.__module__ for base in type(model).__mro__):
        if module.partition(".")[0] not in ("torch", "builtins", "typing", "abc"):
            yield from ((module, node) for node in ast.walk(_tree(module)))


@cache
def _tree(module: str) -> ast.AST:
    try:
        return ast.parse(inspect.getsource(sys.modules[module]))
    except (OSError, TypeError, KeyError):  # A class that was made at run time has no source.
        return ast.Module([], [])
