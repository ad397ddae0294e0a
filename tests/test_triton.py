"""The GPU's kernels, as far as they can be checked without one.

Triton picks between compiling and interpreting as it is imported, so each test runs pytest in a process of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

INTERPRETED = ("-p", "tests.interpreted_kernels")


def passed(*arguments, **environment):
    """The number of tests, all of which must pass."""
    command = [sys.executable, "-m", "pytest", "-q", "-W", "ignore", "-p", "no:cacheprovider", *arguments]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    return int(result.stdout.splitlines()[-1].split()[0])


def test_under_the_interpreter_they_keep_the_contract():
    two_bits = "own_top_k or padded_rows or (sorting and (rounded or capped)) or under_masks or far_too_low"
    selection = f"interpreter_checks or (cuda-2bit and ({two_bits})) or (cuda-int4 and rescore_nothing)"
    assert passed(*INTERPRETED, "tests/interpreter_checks.py", "tests/gpu/test_kernels.py", "-k", selection) == 14


def test_they_compile_for_each_card_and_keep_their_counts(tmp_path):
    assert passed("tests/stub_checks.py", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
