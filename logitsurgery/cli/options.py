"""Makes a command's arguments and flags from the fields of its options."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, Field, fields
from types import NoneType, UnionType
from typing import Annotated, Any

import typer

from logitsurgery.cli.recipes import SECTIONS, use_recipe

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
_Config = Annotated[
    str | None,
    typer.Option(metavar="FILE", callback=use_recipe, is_eager=True, help="A YAML recipe. Flags override it."),
]
Given = dict[str, Any]  # The values of a command line, by the name of each field.
Command = Callable[[typer.Context, Given], None]


def flags_from(options: Any) -> Callable[[Command], Callable[..., None]]:
    """The command is given the context and the values. A command with a section in recipes gets --config too."""

    def decorate(run: Command) -> Callable[..., None]:
        @functools.wraps(run)
        def command(context: typer.Context, **given: Any) -> None:
            run(context, given)

        own = inspect.get_annotations(options)
        parameters = [_keyword("context", typer.Context, inspect.Parameter.empty)]
        parameters += map(_parameter, sorted(fields(options), key=lambda one: (one.kw_only, one.name not in own)))
        parameters += [_keyword("config", _Config, None)] if run.__name__.replace("_", "-") in SECTIONS else []
        parameters.append(_keyword("as_json", Json, False))
        typing.cast(Any, command).__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {one.name: one.annotation for one in parameters}
        return command

    return decorate


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _parameter(field: Field[Any]) -> inspect.Parameter:
    flag, kind = field.metadata["flag"], _typed_as(field.type)
    if field.default is MISSING:
        default: Any = inspect.Parameter.empty
    else:  # None leaves the default to the function.
        default = None if flag.shown_default or typing.get_origin(kind) is list else field.default
    shown: dict[str, Any] = {"help": flag.help, "metavar": flag.metavar, "show_default": flag.shown_default or True}
    names = flag.names or (f"--{field.name.replace('_', '-')}",)
    declared = typer.Option(*names, **shown) if field.kw_only else typer.Argument(**shown)
    return _keyword(field.name, Annotated[kind | None if default is None else kind, declared], default)


def _typed_as(annotation: Any) -> Any:
    """A sequence becomes a flag that repeats, and a path becomes text."""
    is_union = typing.get_origin(annotation) in (UnionType, typing.Union)
    choices = [one for one in (typing.get_args(annotation) if is_union else [annotation]) if one is not NoneType]
    for one in choices:
        if typing.get_origin(one) in (Sequence, Mapping):
            return list[int] if typing.get_args(one) == (int,) else list[str]
    return choices[0] if choices[0] in (bool, int, float) else str
