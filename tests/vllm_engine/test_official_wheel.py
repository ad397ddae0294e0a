"""The vLLM team's own wheel can't generate on a CPU, but its loader and layers run the same tests."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
OFFICIAL = Path(sys.prefix, "official")


def test_loader_and_heads(tmp_path):
    assert (OFFICIAL / "vllm").is_dir(), f"Run {HERE / 'install.sh'} {sys.prefix}"
    script = "import sys, pytest, tests.vllm_engine, vllm; assert vllm.__version__ == '0.35.0'; sys.exit(pytest.main())"
    options = ["-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    result = subprocess.run(
        [sys.executable, "-c", script, HERE / "layers", *options],
        cwd=HERE.parents[1],
        env={**os.environ, "PYTHONPATH": str(OFFICIAL), "VLLM_CACHE_ROOT": str(OFFICIAL / "cache")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-12000:] + result.stderr[-4000:]
