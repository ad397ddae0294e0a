"""The rules of docs/contributing.md: which folder may import which, and how long a function may be."""

import ast
import graphlib
import sys
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "logitsurgery"
# The package's own __init__ names every public function, and imports each one when it is first used.
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if path.parent != PACKAGE]
LONGEST_FUNCTION = 60


def imports_of(path):
    """The dotted names that a file imports anywhere, as tuples. `from a import b` gives (a, b)."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ((*node.module.split("."), alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)


def place_of(name):
    """The folders and the file that a dotted name of this package lies in."""
    parts = list(name[1:])
    while parts and not (PACKAGE.joinpath(*parts).is_dir() or PACKAGE.joinpath(*parts).with_suffix(".py").is_file()):
        parts.pop()
    return tuple(parts)


def links():
    """Each import within the package, as (the importing file's place, the imported file's place)."""
    for path in FILES:
        for name in imports_of(path):
            if name[0] == "logitsurgery" and place_of(name):
                yield path.relative_to(PACKAGE).with_suffix("").parts, place_of(name)


def check_no_cycle(pairs):
    """Within each folder, its files and subfolders must have an order in which none imports a later one."""
    graph = defaultdict(set)
    for importer, imported in pairs:
        for depth, (ours, theirs) in enumerate(zip(importer, imported, strict=False), 1):
            if ours != theirs:
                graph[importer[:depth]].add(imported[:depth])
                break
    graphlib.TopologicalSorter(graph).prepare()


def test_no_folder_imports_one_that_imports_it():
    check_no_cycle(links())


def test_a_cycle_between_folders_would_be_found():
    with pytest.raises(graphlib.CycleError):
        check_no_cycle([*links(), (("surgery", "io", "new"), ("surgery", "corpus", "text"))])


def test_imports_run_from_the_cli_to_the_runtime():
    order = ["cli", "surgery", "runtime_patch", "errors"]
    assert [pair for pair in links() if pair[1][0] in order[: order.index(pair[0][0])]] == []


def test_only_commands_and_the_cli_import_commands():
    importers = {importer[:2] for importer, imported in links() if imported[:2] == ("surgery", "commands")}
    assert {place for place in importers if place[0] != "cli"} <= {("surgery", "commands")}


def test_the_runtime_needs_only_what_an_engine_has():
    allowed = {"torch", "triton", "safetensors", "transformers", "huggingface_hub", "numpy", "vllm", "sglang"}
    allowed.add("prometheus_client")  # Both engines require it.
    used = {name[0] for path in (PACKAGE / "runtime_patch").rglob("*.py") for name in imports_of(path)}
    assert used - set(sys.stdlib_module_names) - {"logitsurgery"} <= allowed


def test_no_function_is_long():
    """A command's list of options does not count, so a function is measured from its first statement."""
    long = [
        f"{path.relative_to(PACKAGE)}: {node.name}"
        for path in FILES
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.FunctionDef) and node.end_lineno - node.body[0].lineno >= LONGEST_FUNCTION
    ]
    assert long == []
