"""The types with which each engine's `contract.py` lists the engine internals that we use, and their check."""

import dis
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

from logitsurgery.errors import SurgeryError

Release = tuple[int, ...]  # (major, minor)
# `unittest` is left out because its mocks are a way to patch an engine.
EVERY_ENGINE_USES = frozenset({"logitsurgery", "torch", "triton", "numpy", *sys.stdlib_module_names} - {"unittest"})


def resolve(owner: str) -> Any:
    """Import `module`, `module:Class`, or `module:function().attribute`, for which the function is called."""
    path, is_call, rest = owner.partition("()")
    found = pkgutil.resolve_name(path)
    if is_call:
        found = found()
    return getattr(found, rest.lstrip(".")) if rest else found


@dataclass(frozen=True)
class Function:
    """An engine function that we wrap or call. Its parameters must match exactly: a new one may change its meaning."""

    owner: str
    name: str
    parameters: str  # As Python writes them, less annotations and defaults. " | " separates those of two releases.

    def breaches(self, release: Release) -> Iterator[str]:
        function = getattr(resolve(self.owner), self.name, None)
        if function is None:
            yield f"{self} is gone"
        elif (found := parameters_of(function)) not in self.parameters.split(" | "):
            yield f"{self} now takes ({found})"

    def __str__(self) -> str:
        return f"{self.owner.rpartition(':')[2]}.{self.name}"


@dataclass(frozen=True)
class Attributes:
    """Attributes that we read or set, of a module, of a class or of its instances."""

    owner: str
    names: str  # Separated by white space.
    since: Release = ()  # The first release that has the attributes.
    until: Release | None = None  # The last release that is known to have the attributes.

    def breaches(self, release: Release) -> Iterator[str]:
        if release < self.since or (self.until is not None and release > self.until):
            return
        owner = resolve(self.owner)
        for name in self.names.split():
            if not _has_attribute(owner, name):
                yield f"{self.owner.rpartition(':')[2]}.{name} is gone"


Terms = tuple[Function | Attributes, ...]


@dataclass(frozen=True)
class Engine:
    name: str
    package: str
    tested: tuple[Release, ...]  # The releases that the tests run.
    libraries: tuple[str, ...] = ()  # Packages whose functions the engine's own sampler calls.

    @cached_property
    def packages(self) -> frozenset[str]:
        """The packages whose code counts as the engine's own."""
        return EVERY_ENGINE_USES | {self.package, *self.libraries}

    @property
    def version(self) -> str:
        return str(getattr(resolve(self.package), "__version__", "of an unknown version"))

    @property
    def release(self) -> Release:
        return tuple(int(part) for part in self.version.split(".")[:2] if part.isdigit())

    def breach(self, terms: Terms) -> str | None:
        """Which of the listed internals the installed engine has changed, worded to follow "because". None if none."""
        found: list[str] = []
        for term in terms:
            try:
                found += term.breaches(self.release)
            except Exception:  # Importing a module of the engine can raise anything.
                found.append(f"{term.owner} can't be found")
        if not found:
            return None
        changes = "; ".join(dict.fromkeys(found))
        tested = " and ".join(".".join(map(str, release)) for release in self.tested)
        return (
            f"{self.name} {self.version} has changed what logitsurgery relies on ({changes}). "
            f"This logitsurgery is tested with {self.name} {tested}"
        )

    def untested(self) -> str | None:
        """The installed release's name, or None if the tests run that release.

        An untested release may sample differently without changing any signature.
        """
        return None if self.release in self.tested and "dev" not in self.version else f"{self.name} {self.version}"


def refusal(model: str, breach: str) -> SurgeryError:
    return SurgeryError(f"{model} has a pruned head, and {breach}. Install such a release, or upgrade logitsurgery.")


def parameters_of(function: Any) -> str:
    signature = inspect.signature(function)
    bare = [one.replace(annotation=one.empty, default=one.empty) for one in signature.parameters.values()]
    return str(inspect.Signature(bare))[1:-1]


def _has_attribute(owner: Any, name: str) -> bool:
    """`hasattr`, which for a class also finds annotated fields and the attributes that its methods assign."""
    if hasattr(owner, name):
        return True
    for base in getattr(owner, "__mro__", ()):
        methods = (inspect.unwrap(member) for member in vars(base).values() if isinstance(member, FunctionType))
        if name in inspect.get_annotations(base) or any(_assigns(method.__code__, name) for method in methods):
            return True
    return False


def _assigns(code: CodeType, name: str) -> bool:
    if name not in code.co_names:
        return False
    return any(step.opname == "STORE_ATTR" and step.argval == name for step in dis.get_instructions(code))
