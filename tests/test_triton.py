"""The GPU's kernels, as far as they can be checked without one."""

import os
import subprocess
import sys
from pathlib import Path

CARDS = ("80", "89", "90", "100", "120")


def check(*arguments, **environment):
    command = [sys.executable, "-W", "ignore", "-m", "tests.triton_checks", *arguments]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout.splitlines()


def test_under_the_interpreter_they_agree_with_the_reference():
    assert check("interpret") == ["cuda-2bit agrees", "cuda-int4 agrees"]


def test_they_compile_for_each_card(tmp_path):
    assert check("compile", *CARDS, TRITON_CACHE_DIR=str(tmp_path)) == [f"compiled for {card}" for card in CARDS]
