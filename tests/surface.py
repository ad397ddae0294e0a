"""Describes the public surface as sorted lines. `stored/surface.txt` holds those that a release has promised.

To pin what a new release adds, append the new lines of `python -m tests.surface` to that file. Never remove a line.
"""

import dataclasses
import inspect
import json
import tempfile
import typing
from pathlib import Path

import typer
from typer.testing import CliRunner

import logitsurgery
from logitsurgery.cli import app
from tests import tiny

V1 = Path(__file__).parent / "stored" / "v1"
# These objects are keyed by the user's own names, or by what happened in the run.
NAMED_BY_THE_RUN = ("by_source", "unavailable")


def flags():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        position = 0
        for option in command.params:
            if option.param_type_name == "argument":
                yield f"flag {name} argument {position}"
                position += 1
                continue
            for spelling in (*option.opts, *option.secondary_opts):
                takes = "switch" if option.is_flag else "value"
                yield f"flag {name} {spelling} {takes}"
                if option.multiple:
                    yield f"flag {name} {spelling} repeats"
                if not option.required:
                    yield f"flag {name} {spelling} defaults to {option.default!r}"


def arguments():
    for name in logitsurgery.__all__:
        yield f"name {name}"
        function = getattr(logitsurgery, name)
        if inspect.isclass(function):
            yield from (f"name {name} is a {base.__name__}" for base in function.__mro__[1:])
            continue
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            yield f"argument {name} {parameter.name}"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"argument {name} {parameter.name} is number {position}"
            if parameter.default is not parameter.empty:
                yield f"argument {name} {parameter.name} defaults to {parameter.default!r}"
        yield from _fields(f"field {name} result", typing.get_type_hints(function)["return"])


def _fields(path, annotation):
    if dataclasses.is_dataclass(annotation):
        for name, inner in typing.get_type_hints(annotation).items():
            yield f"{path}.{name}"
            yield from _fields(f"{path}.{name}", inner)
    for inner in typing.get_args(annotation):
        yield from _fields(path, inner)


def json_keys(folder):
    """The keys that real runs print, which include those of plain dictionaries."""
    model, keepset = V1 / "model", V1 / "keepset.json"
    corpus = tiny.write_jsonl(folder / "text.jsonl", [{"text": text} for text in tiny.sentences(60)])
    quick = ["--max-tokens", 200, "--prompts", 1, "--new-tokens", 2]
    runs = {
        "build-keepset": ["build-keepset", model, "--corpus", corpus, "--size", 270, "-o", folder / "keepset.json"],
        "prune": ["prune", model, "--keepset", keepset, "-o", folder / "pruned"],
        "prune --rescue": ["prune", model, "--keepset", keepset, "--rescue", "-o", folder / "rescued"],
        "inspect": ["inspect", folder / "pruned"],
        "inspect rescued": ["inspect", folder / "rescued"],
        "inspect stored": ["inspect", V1 / "rescued"],
        "record": ["record", model, "--corpus", corpus, "-o", folder / "reference.safetensors", *quick],
        "verify": ["verify", folder / "pruned", "--corpus", corpus, *quick],
        "verify rescued": ["verify", folder / "rescued", *quick],
        "export": ["export", keepset, "--format", "sglang", "-o", folder / "map.pt"],
        "bench": ["bench", model, "--batch", 1, "--seconds", 0, "--new-tokens", 1],
        "bad input": ["inspect", folder / "nowhere"],
    }
    for name, words in runs.items():
        result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
        yield from _keys(f"json {name} ", json.loads(result.stdout))


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(path, item)
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in NAMED_BY_THE_RUN:
                yield from _keys(f"{path}.{key}", item)


def describe(folder):
    return sorted({*flags(), *arguments(), *json_keys(Path(folder))})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print("\n".join(describe(scratch)))
