"""From outside the checkout, a wheel runs the main job, and an install from a git URL with no compiler rescues."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
RESCUE = """
import logging, os, sys, logitsurgery
os.environ["LOGITSURGERY_MAX_STATES"] = "8"
logging.basicConfig(level="INFO", stream=sys.stdout)
logitsurgery.load_model(sys.argv[1], rescue=True)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_installed_package(trained, texts, tmp_path, how):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(
        CHECKOUT / "logitsurgery", project / "logitsurgery", ignore=shutil.ignore_patterns("__pycache__", "*.so")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "build-wheel.sh"):
        shutil.copy(CHECKOUT / name, project)
    if how == "wheel":
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        run(project / "build-wheel.sh", tmp_path / "dist", env=os.environ | {"PATH": path})
        (origin,) = (tmp_path / "dist").glob("*-cp311-abi3-manylinux*.whl")
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"],
        ):
            run("git", *arguments, cwd=project)
        origin = f"git+{project.as_uri()}"
    compiler = {"CC": "no-such-compiler"} if how == "git" else {}
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, origin, env=os.environ | compiler)
    shutil.rmtree(project)
    assert "vllm.general_plugins" in next(site.glob("*.dist-info/entry_points.txt")).read_text()

    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import logitsurgery; print(logitsurgery.__file__)", **outside).startswith(
        str(site)
    )
    tool = site / "bin/logitsurgery"
    assert len(list(site.rglob("*.abi3.so"))) == (2 if how == "wheel" else 0)
    assert ("without a C compiler" in run(tool, "--version", **outside)) == (how == "git")
    if how == "git":
        assert "kernel cpu-int4" in run(sys.executable, "-c", RESCUE, trained, **outside)
        return
    run(tool, "build-keepset", trained, "--corpus", texts.seen, "--size", 1000, **outside)
    run(tool, "prune", trained, "-o", "pruned", **outside)
    assert "built-in code" in run(tool, "verify", "pruned", "--report", "report.html", **outside)
    assert "Passed" in (tmp_path / "report.html").read_text()
