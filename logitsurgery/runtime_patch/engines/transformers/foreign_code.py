"""Finds code that is not transformers' own between a model's head and its sampler. Such code may read any logit."""

import functools
import inspect
from typing import Any

from torch import nn

from logitsurgery.runtime_patch.engines.common.foreign_code import package_of
from logitsurgery.runtime_patch.engines.common.hooks import layers_of
from logitsurgery.runtime_patch.engines.transformers.head import has_own_forward
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason


def foreign_package(function: Any) -> str | None:
    """The package that patched or overrode `function`, or None if it is transformers' own."""
    packages = map(package_of, layers_of(function))
    return next((package for package in packages if package not in ("transformers", "torch", "logitsurgery")), None)


def has_own_hook(model: nn.Module) -> bool:
    """Whether logitsurgery has a pre-hook on the model, as on every rescued model."""
    return any(
        package_of(getattr(hook, "__self__", None)) == "logitsurgery" for hook in model._forward_pre_hooks.values()
    )


def foreign_code_above(model: nn.Module, head_name: str) -> Dense | None:
    """Find a foreign hook or `forward` on the modules that the logits return through. Our own pre-hook is allowed."""
    names = head_name.split(".")
    for depth in range(len(names)):
        module = model.get_submodule(".".join(names[:depth]))
        kind: Any = type(module)
        if module._forward_hooks or len(module._forward_pre_hooks) > (depth == 0) or has_own_forward(module):
            return Dense(Reason.FOREIGN_CODE, f"a forward hook on {kind.__name__}")
        if package := _foreign_method(kind, kind.__call__, kind.forward):
            return Dense(Reason.FOREIGN_CODE, f"it is in {package}")
    return None


@functools.lru_cache(maxsize=16)
def _foreign_method(kind: type, call: Any, forward: Any) -> str | None:
    """The foreign package behind a class's `__call__`, its `forward`, or a method that `forward` names, or None."""
    names = getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_names", ())
    named = filter(inspect.isfunction, (getattr(kind, name, None) for name in names))
    return next(filter(None, map(foreign_package, (call, forward, *named))), None)


def is_hooked(head: nn.Module) -> bool:
    """Whether the head has a patch, or any hook beside our two. Such code may change the product or read any logit."""
    others = (head._backward_hooks, head._backward_pre_hooks, nn.modules.module._has_any_global_hook())
    is_patched = has_own_forward(head) or package_of(nn.Linear.forward) != "torch"
    return len(head._forward_pre_hooks) != 1 or len(head._forward_hooks) != 1 or any(others) or is_patched
