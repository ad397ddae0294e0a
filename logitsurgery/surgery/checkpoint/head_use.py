"""Finds a class whose forward pass takes rows out of its head's weight, which only a full head can serve."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.layout import skeleton


def reads_head_rows(checkpoint: Checkpoint) -> bool:
    """Whether the model's `forward` reads its head's rows itself.

    The class is run with no weights and no body. If the class needs other inputs, the source of `forward` is read
    instead.
    """
    model = skeleton(checkpoint)
    if model is None or not isinstance(model.get_output_embeddings(), torch.nn.Linear):
        return False
    try:
        return _reads_when_run(model)
    except Exception:  # Model code can raise anything.
        return _reads_in_source(model)


class _BodyOutput:
    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _Watch(TorchFunctionMode):
    """Notes any operation that makes a tensor from the weight."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.has_seen = weight, False

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_given = any(one is self.weight for one in (*args, *(kwargs or {}).values()))
        result = function(*args, **(kwargs or {}))
        self.has_seen |= is_given and isinstance(result, Tensor)
        return result


@torch.no_grad()
def _reads_when_run(model: Any) -> bool:
    head, calls = model.get_output_embeddings(), []
    states, logits = (torch.zeros((1, 2, size), device="meta") for size in (head.in_features, head.out_features))
    for body in {model.base_model, model.get_decoder()} - {model}:
        body.forward = lambda *_, **__: _BodyOutput(states)
    head.forward = lambda *_: calls.append(head) or logits  # type: ignore[func-returns-value]
    with _Watch(head.weight) as watch:
        model(input_ids=torch.zeros((1, 2), dtype=torch.int64, device="meta"))
    return watch.has_seen or not calls


def _reads_in_source(model: Any) -> bool:
    head = model.get_output_embeddings()
    weight = "." + next(name for name, module in model.named_modules() if module is head).rpartition(".")[2] + ".weight"
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(type(model).forward)))
    except (OSError, TypeError, SyntaxError):
        return False
    nodes = list(_reachable(tree, model))
    reads = sum(isinstance(node, ast.Attribute) and ast.unparse(node).endswith(weight) for node in nodes)
    facts = tuple(f"{weight}.{name}" for name in ("dtype", "device", "shape"))
    return reads > sum(isinstance(node, ast.Attribute) and ast.unparse(node).endswith(facts) for node in nodes)


def _reachable(node: ast.AST, model: Any) -> Iterator[ast.AST]:
    """Every node, less the branches of `if self.config.flag` that this config does not take."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if (
        isinstance(node, ast.If)
        and isinstance(node.test, ast.Attribute)
        and ast.unparse(node.test.value) == "self.config"
    ):
        children = [*(node.body if getattr(model.config, node.test.attr, True) else node.orelse)]
    for child in children:
        yield from _reachable(child, model)
