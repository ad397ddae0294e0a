"""`--config`: a YAML file with a `model` and a section for each command, whose keys are that command's flags."""

import os
from pathlib import Path
from typing import Any

import typer

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.limits import (
    MAX_TYPED_FILE,
    read_limited,
)

SECTIONS = ("compare", "build-keepset", "prune", "record", "verify", "evaluate")


def use_recipe(context: typer.Context, path: str | None) -> str | None:
    """Makes the recipe's values the defaults, so that flags override them."""
    if path is None:
        return None
    import yaml

    recipe = _read(path)
    if not isinstance(recipe, dict) or not recipe.keys() <= {"model", *SECTIONS}:
        raise typer.BadParameter(f"{path} may hold only the keys model, {', '.join(SECTIONS)}.")
    section = recipe.get(context.command.name) or {}
    if not isinstance(section, dict):
        raise typer.BadParameter(f"{context.command.name} in {path} must map flags to their values.")

    parameters = context.command.params
    by_flag = {flag.lstrip("-").lower(): one for one in parameters for flag in (*one.opts, *one.secondary_opts)}
    defaults: dict[Any, Any] = {"model": recipe["model"]} if "model" in recipe else {}
    seen = set()
    for key, value in section.items():
        option = by_flag.get(str(key))
        if option is None or option.name == "config":
            raise typer.BadParameter(f"{path} sets {key}, but {context.command.name} has no --{key}.")
        if option.name in seen:
            raise typer.BadParameter(f"{path} sets {key} twice, in two spellings. Give it once.")
        seen.add(option.name)
        values = value if isinstance(value, list) else [value]
        if any(isinstance(one, dict | list) for one in values) or (isinstance(value, list) and not option.multiple):
            raise typer.BadParameter(f"{key} in {path} takes {'a list of values' if option.multiple else 'one value'}.")
        if f"--{key}" in option.secondary_opts:  # `asymmetric: true` is `symmetric: false`.
            if value.lower() not in yaml.SafeLoader.bool_values:
                raise typer.BadParameter(f"{key} in {path} takes true or false.")
            values = [str(not yaml.SafeLoader.bool_values[value.lower()])]
        values = [os.path.expanduser(one) if one.startswith("~/") else one for one in values]
        if value not in ("", "null", "~"):
            defaults[option.name] = values if option.multiple else values[0]
    context.default_map = defaults
    return path


def _read(path: str) -> Any:
    """Every value stays text, and is then parsed like the value of a typed flag: `keep: [no]` pins "no"."""
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            """YAML itself would keep only the last of a repeated key."""
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    where = f"{path}, line {key.start_mark.line + 1}"
                    raise typer.BadParameter(f"{where}: {key.value} is given twice. List several values as [a, b].")
                seen.add(str(key.value))
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(read_limited(Path(path), MAX_TYPED_FILE), Loader)
    except RecursionError as error:
        raise typer.BadParameter(f"{path} is nested too deeply for a recipe, which has three levels.") from error
    except (OSError, yaml.YAMLError, SurgeryError) as error:
        raise typer.BadParameter(f"can't read {path}: {error}") from error


def yield_to_flags(context: typer.Context, options: dict[str, Any], *rivals: tuple[set[str], set[str]]) -> None:
    """A typed flag overrides the recipe's options that exclude the flag: --coverage drops the recipe's `size`."""
    origin = {name: getattr(context.get_parameter_source(name), "name", None) for name in options}
    for one, other in rivals:
        for typed, losing in ((one, other), (other, one)):
            if any(origin[name] == "COMMANDLINE" for name in typed):
                options.update({name: None for name in losing if origin[name] == "DEFAULT_MAP"})
