"""An environment that holds only an engine, into which logitsurgery is installed with `pip install --no-deps`."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[1]


def _needed(lines):
    """The installed distributions that these requirements lead to."""
    found, seen, waiting = {}, set(), [(line, "") for line in lines]
    while waiting:
        line, extra = waiting.pop()
        requirement = Requirement(line)
        if (line, extra) in seen or (requirement.marker and not requirement.marker.evaluate({"extra": extra})):
            continue
        seen.add((line, extra))
        try:
            installed = found[requirement.name] = distribution(requirement.name)
        except PackageNotFoundError:  # The tests' environments lack the engines' CUDA libraries.
            continue
        waiting += [(inner, one) for inner in installed.requires or () for one in ("", *requirement.extras)]
    return found.values()


def bare_python(folder, requirements, bare=(), files=()):
    """Its packages are links to this environment's: `requirements` with theirs, `bare` without, and loose `files`."""
    venv.create(folder, symlinks=True)
    ours, python = Path(sysconfig.get_path("purelib")), folder / "bin/python"
    site = folder / ours.relative_to(sys.prefix)
    packages = [*_needed(requirements), *map(distribution, bare)]
    for name in {*(file.parts[0] for package in packages for file in package.files or ()), *files} - {".."}:
        if (ours / name).exists():
            (site / name).symlink_to(ours / name)
    project = folder / "project"
    shutil.copytree(CHECKOUT / "logitsurgery", project / "logitsurgery", ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, project)
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", project], check=True)
    check = """
import importlib.util, pkgutil, logitsurgery.runtime_patch as runtime
assert not any(map(importlib.util.find_spec, ["pyarrow", "pandas", "matplotlib", "datasets", "xopen"]))
for module in pkgutil.walk_packages(runtime.__path__, "logitsurgery.runtime_patch."):
    if not module.name.rpartition(".")[2].startswith("_"):
        importlib.import_module(module.name)
"""
    subprocess.run([python, "-c", check], check=True, cwd=folder)
    return python
