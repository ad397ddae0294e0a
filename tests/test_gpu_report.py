"""`make gpu-report`, on the CPU and at a small size."""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu_report import Part, run_part


def test_the_report_has_every_part(tmp_path):
    output = tmp_path / "report.md"
    command = [
        "make",
        "gpu-report",
        f"PYTHON={sys.executable}",
        f"REPORT_OPTIONS=--device cpu --small --output {output}",
    ]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr + output.read_text()
    report = output.read_text()
    for expected in ("| 32 | cpu-int4, greedy |", "| 1 | pruned", "made at load", "| 8 | rescue, forced |", " passed"):
        assert expected in report
    assert list(tmp_path.iterdir()) == [output]


def test_a_part_that_crashes_or_hangs_is_reported():
    text, succeeded = run_part(Part("A", [["-c", "print('so far'); 1 / 0"]], deadline=600), time.monotonic())
    assert not succeeded and "so far" in text and "exited with code 1" in text and "ZeroDivisionError" in text
    text, succeeded = run_part(Part("B", [["-c", "import time; time.sleep(600)"]], deadline=0), time.monotonic())
    assert not succeeded and "ran out of time" in text
