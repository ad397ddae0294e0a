"""Screens that are missing, damaged, another model's, or built while a server runs."""

import os
import shlex
import shutil
import subprocess
import time

import pytest

import logitsurgery
from logitsurgery.surgery.launch.library import library_path
from tests import tiny_gguf
from tests.llama_engine.kinds import STEPS, ask
from tests.llama_engine.release import SMALL
from tests.llama_engine.server import CHECKOUT, LAUNCHER, counts_in, serve


@pytest.fixture(autouse=True)
def empty_cache(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_CACHE", str(tmp_path / "cache"))


def stock_answer(llama, model):
    with llama.stock(model) as server:
        return ask(server, "default")


def unnamed(llama, model):
    """A server whose model the launcher can't see."""
    script = shlex.join(["exec", str(llama.program("llama-server")), "-m", str(model)]) + ' "$@"'
    return serve([*LAUNCHER, "sh", "-c", script, "sh"], *SMALL)


def test_a_screen_is_taken_up_without_a_restart(llama, tmp_path):
    expected = stock_answer(llama, llama.model())
    with unnamed(llama, shutil.copy(llama.model(), tmp_path / "it's é.gguf")) as server:
        assert ask(server, "default") == expected
        advice = server.log_path.read_text().split("needs no restart: logitsurgery run")[1].splitlines()[0]
        subprocess.run([*LAUNCHER[:-1], *shlex.split(advice)], check=True, cwd=CHECKOUT)
        time.sleep(1.1)  # The library looks once a second.
        assert ask(server, "default") == expected
    assert server.counts["no screen"] >= STEPS and server.counts["screened"] == STEPS


@pytest.mark.parametrize("damage", ["a bit", "cut short", "another head's"])
def test_a_damaged_screen_is_passed_over(llama, damage):
    ours, other = logitsurgery.prepare_run(models=[llama.model(), llama.model(seed=3)]).screens
    with open(other if damage == "another head's" else ours, "rb") as file:
        content = bytearray(file.read())
    content[len(content) // 2] ^= damage == "a bit"
    with open(ours, "wb") as file:
        file.write(content[: -1 if damage == "cut short" else None])
    with unnamed(llama, llama.model()) as server:
        assert ask(server, "default") == stock_answer(llama, llama.model())
    assert server.counts.keys() == {"no screen"} and sum("is damaged" in line for line in server.lines) == 1


def test_a_file_whose_head_has_changed_gets_no_stale_screen(llama, tmp_path):
    model = tiny_gguf.write(tmp_path / "model.gguf")
    logitsurgery.prepare_run(models=[model])
    before = model.stat()
    tiny_gguf.write(model, edit=lambda tensors: tensors["output.weight"][5000].fill(0.3))
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    with unnamed(llama, model) as server:
        ask(server, "default")
    assert server.counts.keys() == {"no screen"}
    with llama.launched(model) as server:
        assert ask(server, "default") == stock_answer(llama, model)
    assert server.counts["screened"] == STEPS - 1


def test_a_router(llama, tmp_path):
    """It starts a server for each model, which inherits the library."""
    (tmp_path / "models").mkdir()
    model = tiny_gguf.write(tmp_path / "models/tiny.gguf")
    command = [*LAUNCHER[:-1], "--model", model, "--", llama.program("llama-server")]
    body = {"model": "tiny", "prompt": [1, 300], "n_predict": STEPS}
    with serve(command, *SMALL, "--models-dir", model.parent, LLAMA_CACHE=str(tmp_path)) as server:
        found = server.complete(**body)
    with llama.stock(model) as stock:
        assert found == stock.complete(**body)
    assert server.counts["screened"] == STEPS - 1


def test_a_server_that_sleeps_and_loads_its_model_again(llama):
    with llama.preloaded(library_path(), llama.model(), "--sleep-idle-seconds", 1) as server:
        first = ask(server, "default")
        while not server.client.get("/props").json()["is_sleeping"]:
            time.sleep(0.1)
        assert ask(server, "default") == first == stock_answer(llama, llama.model())
    assert [counts["screened"] for counts in counts_in(server.log) if counts["screened"]] == [STEPS - 1] * 2
