"""Screens that are missing, damaged, another model's, or built while a server runs."""

import os
import shlex
import shutil
import time

import pytest

import logitsurgery
from logitsurgery.surgery.launch.library import library_path
from tests import tiny_gguf
from tests.llama_engine.kinds import STEPS, ask
from tests.llama_engine.release import PROMPT, SMALL
from tests.llama_engine.server import LAUNCHER, counts_in, serve


@pytest.fixture(autouse=True)
def empty_cache(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_CACHE", str(tmp_path / "cache"))


def stock_answer(llama, model):
    with llama.stock(model) as server:
        return ask(server, "default")


def unnamed(llama, model, builds=False):
    """A server whose model the launcher can't see. Unless it `builds`, the library has no Python to start."""
    script = shlex.join(["exec", str(llama.program("llama-server")), "-m", str(model)]) + ' "$@"'
    return serve([*LAUNCHER, "sh", "-c", script if builds else f"unset LOGITSURGERY_PYTHON; {script}", "sh"], *SMALL)


def assert_taken_up(server, expected, **request):
    """Every answer is stock's, before the screen is there and after."""

    def check():
        assert server.complete(prompt=PROMPT, n_predict=STEPS, **request) == expected

    check()
    server.await_screen(check)
    check()


def test_a_shell_scripts_model_gets_its_screen_in_the_background(llama, tmp_path):
    with unnamed(llama, shutil.copy(llama.model(), tmp_path / "it's é.gguf"), builds=True) as server:
        assert_taken_up(server, stock_answer(llama, llama.model()))
    assert "is being built" in server.lines[0] and server.counts["screened"] >= STEPS


def test_a_build_that_fails_says_why(llama, tmp_path):
    (tmp_path / "cache").touch()
    with unnamed(llama, llama.model(), builds=True) as server:
        assert ask(server, "default") == stock_answer(llama, llama.model())
        with pytest.raises(AssertionError, match="Name another folder"):
            server.await_screen(lambda: None)


def test_a_model_from_the_hubs_cache(llama, tmp_path):
    repository, commit = tmp_path / "hub/models--acme--tiny", "a" * 40
    for folder in ("refs", "blobs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    shutil.copy(llama.model(), repository / "blobs" / ("b" * 64))
    (repository / f"snapshots/{commit}/tiny-Q8_0.gguf").symlink_to(f"../../blobs/{'b' * 64}")
    command = [*LAUNCHER, llama.program("llama-server"), "-hf", "acme/tiny:Q8_0"]
    with serve(command, *SMALL, LLAMA_CACHE=str(tmp_path / "hub")) as server:
        assert_taken_up(server, stock_answer(llama, llama.model()))
    assert server.counts["screened"] >= STEPS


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
    command = [*LAUNCHER, llama.program("llama-server")]
    with serve(command, *SMALL, "--models-dir", model.parent, LLAMA_CACHE=str(tmp_path)) as server:
        assert_taken_up(server, stock_answer(llama, model), model="tiny")
    assert server.counts["screened"] >= STEPS


def test_a_server_that_sleeps_and_loads_its_model_again(llama):
    with llama.preloaded(library_path(), llama.model(), "--sleep-idle-seconds", 1) as server:
        first = ask(server, "default")
        while not server.client.get("/props").json()["is_sleeping"]:
            time.sleep(0.1)
        assert ask(server, "default") == first == stock_answer(llama, llama.model())
    assert [counts["screened"] for counts in counts_in(server.log) if counts["screened"]] == [STEPS - 1] * 2
