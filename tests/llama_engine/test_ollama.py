"""Ollama 0.24, which makes the store of models, and a llama-server that is started as Ollama 0.30 starts it."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

import logitsurgery
from tests import tiny_gguf
from tests.llama_engine.release import PROMPT
from tests.llama_engine.server import CHECKOUT, LAUNCHER, OLLAMA_SAMPLING, START_SECONDS, serve

OLLAMA = CHECKOUT / ".venv-llama/ollama/bin/ollama"


@contextmanager
def ollama(folder):
    """Yields a function that runs a command of Ollama's against a launched server."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    variables = {"HOME": str(folder), "OLLAMA_HOST": address, "OLLAMA_MODELS": str(folder / "store")}
    variables = os.environ | variables | {"OLLAMA_NO_CLOUD": "1"}

    def run(*words):
        return subprocess.run([OLLAMA, *words], env=variables, capture_output=True, text=True, cwd=folder)

    with (folder / "log").open("w") as log:
        server = subprocess.Popen([*LAUNCHER, OLLAMA, "serve"], env=variables, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + START_SECONDS
        while run("list").returncode:
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.1)
        yield run
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    with ollama(folder) as run:
        for seed, name in enumerate(["tiny", "acme/Other:q8"]):
            tiny_gguf.write(folder / "model.gguf", seed=seed, head_type=["Q4_0", "Q8_0"][seed])
            (folder / "Modelfile").write_text("FROM ./model.gguf\n")
            assert (done := run("create", name)).returncode == 0, done.stderr
    return folder


def test_an_ollama_with_no_llama_server_gets_one_line(home):
    assert (home / "log").read_text().count("runs as stock, because it has no lib/ollama/llama-server") == 1


def test_a_model_is_taken_by_its_name(home, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "store"))
    monkeypatch.setenv("LOGITSURGERY_CACHE", str(tmp_path))
    assert [logitsurgery.inspect(name).dtype for name in ("tiny", "tiny:latest", "acme/other:q8")] == ["Q4_0"] * 2 + [
        "Q8_0"
    ]
    by_name, by_file = (
        logitsurgery.prepare_run(models=[one]).screens for one in ("acme/other:q8", home / "model.gguf")
    )
    assert by_name == by_file
    with pytest.raises(logitsurgery.SurgeryError, match="OLLAMA_MODELS"):
        logitsurgery.inspect("tiny:7b")


def test_a_blob_is_served_with_ollamas_command_line(llama, home, tmp_path, monkeypatch):
    """The flags and the variable are those of `startLlamaServer` in Ollama's llm/llama_server.go."""
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "store"))
    monkeypatch.setenv("LOGITSURGERY_CACHE", str(tmp_path))
    server, blob = llama.program("llama-server"), logitsurgery.inspect("tiny").model
    flags = ["--model", blob, "--no-webui", "-c", 512, "-np", 1, "--log-verbosity", 4, "--no-log-prefix"]
    flags += ["--no-log-timestamps", "--no-jinja", "--chat-template", "chatml", "-b", 512, "-ub", 512, "-t", 1]
    flags += ["--no-mmap"] if llama.name == "b9222" else ["--load-mode", "none"]
    request = {"prompt": PROMPT, "n_predict": 200, **OLLAMA_SAMPLING}
    with serve([server], *flags) as stock:
        expected = stock.complete(**request)
    inherited = logitsurgery.prepare_run(["ollama", "serve"]).variables | {"LD_LIBRARY_PATH": str(server.parent)}
    with serve([server], *flags, **inherited) as first:
        first.await_screen(lambda: first.complete(prompt=PROMPT, n_predict=2))
    with serve([server], *flags, **inherited) as second:
        assert second.complete(**request) == expected
    assert second.counts["screened"] >= 0.95 * second.counts.total() > 100
