"""Finds code that is not the engine's own between the head and the sampler. Such code may read any logit.

Such code can arrive at any time: as a forward hook, a method set on one object, a patched class, a subclass, a
replaced function of a module, or another plugin's hook. So every step that would use the screen checks again.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, FunctionType
from typing import Any

from torch import nn

from logitsurgery.runtime_patch.engines.common.contract import EVERY_ENGINE_USES
from logitsurgery.runtime_patch.engines.common.hooks import layers_of
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason

Stage = tuple[Any, str]  # An object that the logits pass through, and the method by which they enter it.
FOREIGN_CALLER = Dense(Reason.FOREIGN_CODE, "it calls the head")
_SAMPLING_MODULE = re.compile(r"sampl(e|er|ing)\b")
_GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)


def is_called_by(modules: tuple[str, ...], packages: frozenset[str]) -> bool:
    """Whether the current call comes from one of the engine's `modules`, through code of `packages` alone."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(modules):
            return True
        if module.partition(".")[0] not in packages:
            return False
        frame = frame.f_back
    return False


def stages_down_to(model: nn.Module, processor: nn.Module, method: str) -> list[Stage]:
    """The modules from a model down to its logits processor, each paired with `method`, or else with `forward`."""
    path = next((name for name, module in model.named_modules() if module is processor), None)
    if path is None:
        raise LookupError("the model's logits processor was replaced")
    names = path.split(".")
    modules = [model.get_submodule(".".join(names[:depth])) for depth in range(len(names) + 1)]
    return [(module, method if hasattr(module, method) else "forward") for module in modules]


class CodePath:
    """Looks for foreign code in the stages that logits pass through, and caches the answer until one is patched.

    `find_stages` is given the model runner, and lists the stages.
    """

    def __init__(self, packages: frozenset[str], find_stages: Callable[[Any], Iterable[Stage]]) -> None:
        self.packages, self.find_stages = packages, find_stages
        self._lookups: _Lookups | None = None
        self._verdict: Dense | None = None

    def foreign_code(self, runner: Any) -> Dense | None:
        if self._lookups is None or not self._lookups.still_hold():
            lookups = _Lookups()
            culprit = self._inspect(runner, lookups)
            self._lookups, self._verdict = lookups, None if culprit is None else Dense(Reason.FOREIGN_CODE, culprit)
        return self._verdict

    def _inspect(self, runner: Any, lookups: "_Lookups") -> str | None:
        stages = list(self.find_stages(runner))
        owners = [owner for owner, _ in stages]
        lookups.note_links([runner, *owners])
        for hooks in _GLOBAL_HOOKS:
            if lookups.note_size(hooks):
                return "a forward hook on every module"
        for owner, method in stages:
            kind = type(owner).__name__
            is_called = isinstance(owner, nn.Module) and method == "forward"
            if is_called and any(map(lookups.note_size, (owner._forward_hooks, owner._forward_pre_hooks))):
                return f"a forward hook on {kind}"
            for name, layer in _reachable_code(owner, ["__call__", method] if is_called else [method], lookups):
                if (package := package_of(layer)) not in self.packages:
                    return f"{kind} runs {name} from {package}"
        return None


class _Lookups:
    """The attribute lookups of one inspection, with their results. Repeating them all takes a few microseconds."""

    def __init__(self) -> None:
        self._groups: dict[Callable[..., Any], tuple[list[Any], list[Any], list[Any]]] = {}
        self._containers: list[Any] = []
        self._sizes: list[int] = []

    def note(self, look_up: Callable[[Any, Any], Any], place: Any, name: Any) -> Any:
        places, names, values = self._groups.setdefault(look_up, ([], [], []))
        places.append(place)
        names.append(name)
        values.append(look_up(place, name))
        return values[-1]

    def note_size(self, container: Any) -> int:
        self._containers.append(container)
        self._sizes.append(len(container))
        return len(container)

    def note_links(self, objects: list[Any]) -> None:
        """Record each attribute or list item by which one of `objects` holds another, so that a swap is noticed."""
        wanted = {id(one) for one in objects}
        for holder in {id(one): one for one in objects}.values():
            for namespace in (getattr(holder, "__dict__", {}), getattr(holder, "_modules", {})):
                for name, value in namespace.items():
                    is_list = type(value) is list and any(id(item) in wanted for item in value)
                    if is_list or id(value) in wanted:
                        self.note(dict.get, namespace, name)
                    for index in range(self.note_size(value) if is_list else 0):
                        self.note(list.__getitem__, value, index)

    def still_hold(self) -> bool:
        if list(map(len, self._containers)) != self._sizes:
            return False
        try:
            return all(list(map(look_up, *group[:2])) == group[2] for look_up, group in self._groups.items())
        except Exception:  # An attribute is gone, or its new value can't be compared.
            return False


def _reachable_code(owner: Any, entries: list[str], lookups: _Lookups) -> Iterator[tuple[str, Any]]:
    """The `entries` methods of `owner`, and the methods and module-level functions that their code names."""
    kind, instance = lookups.note(getattr, owner, "__class__"), getattr(owner, "__dict__", {})
    seen: set[tuple[int, str]] = set()
    waiting: list[tuple[dict[str, Any] | None, str]] = [(None, name) for name in entries]
    while waiting:
        namespace, name = waiting.pop()
        if (id(namespace), name) in seen:
            continue
        seen.add((id(namespace), name))
        if namespace is not None:
            functions = [lookups.note(dict.get, namespace, name)]
        else:
            functions = [lookups.note(dict.get, instance, name)]
            if functions[0] is None or hasattr(kind, name):  # A hook on an object calls its class's function.
                functions.append(lookups.note(getattr, kind, name))
        for layer in (layer for function in functions if function is not None for layer in layers_of(function)):
            yield name, layer
            if isinstance(layer, FunctionType) and package_of(layer) not in EVERY_ENGINE_USES:
                names, module = layer.__code__.co_names, layer.__globals__
                waiting += [(None, one) for one in names if _is_method(kind, one) and namespace is None]
                waiting += [(module, one) for one in names if _is_function(module.get(one), layer, namespace)]


def _is_method(kind: type, name: str) -> bool:
    """Whether `name` is a method to inspect.

    `nn.Module`'s own, such as `to` and `float`, are skipped: code that names those is calling them on a tensor.
    """
    is_torchs = name != "forward" and issubclass(kind, nn.Module) and hasattr(nn.Module, name)
    return inspect.isfunction(getattr(kind, name, None)) and not is_torchs and not name.startswith("__")


def _is_function(value: Any, caller: FunctionType, callers_namespace: dict[str, Any] | None) -> bool:
    """Whether `value` is a function to inspect.

    Calls are followed within a method's own module and the engine's sampling code, and one call beyond those.
    """
    is_sampling_code = _SAMPLING_MODULE.search(str(caller.__globals__.get("__name__"))) is not None
    is_near = callers_namespace is None or callers_namespace is caller.__globals__ or is_sampling_code
    return is_near and callable(value) and not isinstance(value, type)


def package_of(layer: Any) -> str:
    """The package that defines a callable. `functools.wraps` copies `__module__`, so a function's globals decide."""
    if isinstance(layer, FunctionType):
        return str(layer.__globals__.get("__name__")).partition(".")[0]
    if isinstance(layer, functools.partial):
        return "functools"
    return type(layer).__module__.partition(".")[0]
