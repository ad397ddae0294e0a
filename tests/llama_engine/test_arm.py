"""The library for aarch64, in an aarch64 build of llama.cpp under qemu."""

import subprocess

import pytest

import logitsurgery
from tests import tiny_gguf
from tests.arm.emulated import COMPILER
from tests.llama_engine.release import build_library
from tests.llama_engine.server import CHECKOUT, counts_in

QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
PROGRAM = CHECKOUT / ".venv-llama/aarch64/bin/llama-completion"


@pytest.mark.extended
@pytest.mark.parametrize("head_type", ["F16", "Q4_0", "Q8_0"])
def test_a_tiny_model_gets_stocks_tokens(tmp_path, monkeypatch, head_type):
    """The saved session holds the tokens. This build repacks both quantized heads."""
    monkeypatch.setenv("LOGITSURGERY_CACHE", str(tmp_path / "cache"))
    model = tiny_gguf.write(tmp_path / "model.gguf", head_type=head_type)
    variables = logitsurgery.prepare_run(models=[model]).variables | {"LOGITSURGERY_MAX_STATES": 16}
    variables["LD_PRELOAD"] = build_library(tmp_path, "-O2", compiler=COMPILER)
    flags = ["-m", model, "-t", "1", "-c", "256", "--seed", "0", "-n", "60", "-p", "abc def", "--prompt-cache-all"]
    for name, settings in (("stock", {}), ("launched", variables)):
        words = [word for variable, value in settings.items() for word in ("-E", f"{variable}={value}")]
        command = [*QEMU, *words, PROGRAM, *flags, "--prompt-cache", tmp_path / name]
        log = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stderr.decode()
    assert (tmp_path / "stock").read_bytes() == (tmp_path / "launched").read_bytes()
    assert "cpu-neon" in log and (", repacked" in log) == (head_type != "F16") and counts_in(log)[0]["screened"] >= 58
