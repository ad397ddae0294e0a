"""How an option is declared, and how a function comes to take a command's options as its arguments."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ParamSpec, TypeVar, cast

from logitsurgery.errors import SurgeryError

PathLike = str | os.PathLike[str]
Specs = PathLike | Sequence[PathLike]
P = ParamSpec("P")
Options = TypeVar("Options")
Result = TypeVar("Result")
Check = Callable[[Any], str | None]  # Gives what is wrong with a value, as the words that follow the flag.


def is_url(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


@dataclass(frozen=True)
class Flag:
    """How an option appears on the command line."""

    help: str | None
    metavar: str | None
    names: tuple[str, ...]  # If empty, the flag is named after the field.
    shown_default: str | None
    check: Check | None


def option(
    default: Any = MISSING,
    help: str | None = None,
    metavar: str | None = None,
    *,
    names: tuple[str, ...] = (),
    shown: str | None = None,
    check: Check | None = None,
) -> Any:
    """A field of a command's options. `shown` describes a default that the command works out for itself."""
    return field(default=default, metadata={"flag": Flag(help, metavar, names, shown, check)})


def check_fields(options: Any) -> None:
    """Options are checked as they are made, which is before torch or a model is loaded."""
    for one in fields(options):
        check, value = one.metadata["flag"].check, getattr(options, one.name)
        if check and value is not None and (fault := check(value)):
            raise SurgeryError(f"--{one.name.replace('_', '-')} {value} {fault}.")


def takes(options: Callable[P, Options]) -> Callable[[Callable[[Options], Result]], Callable[P, Result]]:
    """Makes a function of one options object into a function of that object's fields."""

    def decorate(run: Callable[[Options], Result]) -> Callable[P, Result]:
        @functools.wraps(run)
        def command(*args: P.args, **kwargs: P.kwargs) -> Result:
            return run(options(*args, **kwargs))

        result = run.__annotations__["return"]
        command.__annotations__ = {one.name: one.type for one in fields(cast(Any, options))} | {"return": result}
        cast(Any, command).__signature__ = inspect.signature(options).replace(return_annotation=result)
        return command

    return decorate
