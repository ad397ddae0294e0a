"""`logitsurgery run` with no engine: it becomes its command, and builds each screen once."""

import json
import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

import logitsurgery
from logitsurgery.surgery.launch import library
from tests import tiny_gguf

LAUNCHER = [sys.executable, "-m", "logitsurgery", "run"]
SHOW_ENVIRONMENT = ["env", "-0"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    return tiny_gguf.write(tmp_path / "my model.gguf", head_type="Q8_0")


def run(*words, **options):
    return subprocess.run([*LAUNCHER, *map(str, words)], capture_output=True, text=True, **options)


def test_it_becomes_the_command():
    script = 'echo $$ "$@"; cat >&2; exit 7'
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([*LAUNCHER, "sh", "-c", script, "sh", "--json", "--", "--help"], text=True, **pipes)
    assert process.communicate("typed") == (f"{process.pid} --json -- --help\n", "typed") and process.returncode == 7
    assert run("--", "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM


def test_the_command_has_the_signals_that_it_would_have_had(model):
    command = ["sh", "-c", "grep -E 'Sig(Ign|Blk)' /proc/self/status", "-m", str(model)]
    assert run("--", *command).stdout == subprocess.check_output(command, text=True)


def test_it_adds_only_its_own_variables_and_keeps_a_preload(model, cache):
    given = {"PATH": os.environ["PATH"], "LD_PRELOAD": "libm.so.6 libdl.so.2"}
    given |= {"LOGITSURGERY_CACHE": str(cache)}
    shown = run("--model", model, "--", *LAUNCHER, "--", *SHOW_ENVIRONMENT, env=given).stdout
    added = {"LOGITSURGERY_RESCUE": "1", "LD_PRELOAD": f"libm.so.6:libdl.so.2:{library.library_path()}"}
    added["LOGITSURGERY_PYTHON"] = sys.executable
    assert dict(entry.split("=", 1) for entry in shown.split("\0")[:-1]) == given | added


def test_it_prints_the_variables_and_starts_nothing(tmp_path):
    command = ("--", "touch", tmp_path / "started")
    lines = dict(line.split("=", 1) for line in run("--print-env", *command).stdout.splitlines())
    assert lines == json.loads(run("--json", *command).stdout)["variables"] and len(lines) == 4
    assert not (tmp_path / "started").exists()


def test_the_library_takes_no_name_of_llama_cpps_and_needs_no_python():
    exported = subprocess.check_output(["nm", "-D", "--defined-only", "-j", library.library_path()], text=True).split()
    assert exported and all(name.startswith("logitsurgery_") for name in exported)
    result = run("--", "env", "LD_BIND_NOW=1", "cat", "/proc/self/maps")
    assert "_preload" in result.stdout and "torch" not in result.stdout and "libpython" not in result.stdout
    assert not result.stderr


def test_a_later_start_imports_nothing_heavy(model):
    logitsurgery.prepare_run(models=[model])
    result = run("--", "true", "-m", model, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and imported.isdisjoint({"torch", "numpy", "gguf", "transformers"})


def test_a_screen_is_named_after_its_head_alone(model, tmp_path):
    def screen(**options):
        return logitsurgery.prepare_run(models=[tiny_gguf.write(tmp_path / "other.gguf", **options)]).screens

    ours = logitsurgery.prepare_run(["llama-server", "--model", str(model)]).screens
    assert screen(head_type="Q8_0", edit=lambda tensors: tensors["blk.0.ffn_up.weight"].fill(0)) == ours
    assert screen(head_type="Q8_0", edit=lambda tensors: tensors["output.weight"][-1].fill(0)) != ours


def test_a_damaged_cache_is_rebuilt(model, cache):
    (screen,) = map(Path, logitsurgery.prepare_run(models=[model]).screens)
    (note,) = cache.glob("models/*.json")
    size, rebuilt = screen.stat().st_size, []
    for file, content in ((screen, bytes(size)), (screen, b""), (note, b"[1"), (note, b'{"files": 3}')):
        file.write_bytes(content)
        rebuilt += logitsurgery.prepare_run(models=[model]).screens
        assert library.screen_is_whole(screen, tiny_gguf.VOCAB, tiny_gguf.HIDDEN)
    assert rebuilt == [str(screen)] * 4


def test_two_starts_at_once_build_one_screen(model, cache):
    command = [*LAUNCHER, "--", "true", "-m", str(model)]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    assert sum("to find or build its screen" in process.communicate()[1] for process in processes) == 1
    assert [process.returncode for process in processes] == [0, 0] and len(list(cache.glob("*screen*"))) == 1


@pytest.mark.parametrize("fault", ["cut short", "a missing part", "no head", "a cache that is a file"])
def test_a_fault_does_not_stop_the_command(model, cache, tmp_path, fault):
    if fault == "cut short":
        os.truncate(model, model.stat().st_size // 2)
    elif fault == "a missing part":
        model = model.rename(tmp_path / "model-00001-of-00002.gguf")
    elif fault == "no head":
        model = tiny_gguf.write_adapter(model, "blk.0.ffn_up.weight")
    else:
        cache.touch()
    named = {"cut short": "is cut short", "a missing part": "00002-of-00002", "no head": "no output head"}
    cause = named.get(fault, "Name another folder")
    result, asked = run("--", "echo", "-m", model), run("--model", model)
    assert result.returncode == 0 and result.stdout.startswith("-m ") and cause in result.stderr
    assert asked.returncode == 2 and cause in asked.stderr and "Traceback" not in asked.stderr


def test_bad_commands():
    assert (result := run("--", "no-such-program")).returncode == 2 and "not on PATH" in result.stderr
    assert (result := run()).returncode == 2 and "Give a command" in result.stderr


def test_without_the_library_other_engines_still_get_the_switch(model, monkeypatch):
    monkeypatch.setattr(library, "library_path", lambda: None)
    vllm, llama = (logitsurgery.prepare_run(words) for words in (["vllm", "serve", "x"], ["./serve", "-m", str(model)]))
    assert vllm.variables == llama.variables == {"LOGITSURGERY_RESCUE": "1"}
    assert not vllm.warnings and "runs as stock" in llama.warnings[0]


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_inspect(tmp_path, architecture):
    model = tiny_gguf.write(tmp_path / "model.gguf", architecture, head_type="Q8_0")
    result, sizes = logitsurgery.inspect(model), {one.name: one.n_bytes for one in gguf.GGUFReader(model).tensors}
    assert (result.rows, result.hidden_size, result.dtype, result.tied) == (8192, 256, "Q8_0", False)
    assert result.head_bytes == 8192 * 256 // 32 * 34
    assert result.step_bytes == sum(size for name, size in sizes.items() if not name.startswith(("token_", "blk.2")))
    assert 1 < result.estimates[0].speedup < 1 / (1 - result.head_share)
    assert "Rescue, with the same answers" in subprocess.check_output([*LAUNCHER[:-1], "inspect", model], text=True)


def test_the_command_starts_though_the_build_is_killed_or_its_note_is_damaged(model, cache, tmp_path):
    (tmp_path / "gguf.py").write_text("import os; os.abort()")  # Only the build imports that package.
    command = ("--", "sh", "-c", "echo started", "sh", "-m", model)
    killed = run(*command, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert killed.stdout == "started\n" and "No screen was built" in killed.stderr
    logitsurgery.prepare_run(models=[model])
    (note,) = cache.glob("models/*.json")
    noted = json.loads(note.read_text())
    note.write_text(json.dumps({**noted, "screens": {name: [1.5, "wide"] for name in noted["screens"]}}))
    assert run(*command).stdout == "started\n" and json.loads(note.read_text()) == noted


def test_the_cache_drops_the_screens_that_were_used_longest_ago(cache, tmp_path, monkeypatch):
    def build(seed):
        return Path(*logitsurgery.prepare_run(models=[tiny_gguf.write(tmp_path / f"{seed}.gguf", seed=seed)]).screens)

    first, second = build(0), build(1)
    (cache / "mine.screen").write_bytes(bytes(10**7))
    os.utime(second, (0, 0))
    monkeypatch.setenv("LOGITSURGERY_CACHE_GB", str(2.5 * first.stat().st_size / 1e9))
    third = build(2)
    assert set(cache.glob("*.screen")) == {first, third, cache / "mine.screen"}


@pytest.mark.parametrize(("flags", "cause"), [(["-static"], "a static build"), ([], "compiled in")])
def test_a_program_that_the_library_cannot_enter_gets_one_line(tmp_path, flags, cause):
    (tmp_path / "main.c").write_text("int ggml_init(void) { return 0; } int main(void) { return ggml_init(); }")
    subprocess.run(["gcc", *flags, tmp_path / "main.c", "-o", tmp_path / "engine"], check=True)
    result = run("--", tmp_path / "engine")
    assert result.returncode == 0 and len(result.stderr.splitlines()) == 1 and cause in result.stderr


@pytest.mark.parametrize("name", ["blk.0.ffn_up.weight", "output.weight"])
def test_a_type_that_is_not_known_stops_only_a_job_that_needs_its_rows(model, name):
    known, content = logitsurgery.inspect(model), bytearray(model.read_bytes())
    entry = content.index(struct.pack("<Q", len(name)) + name.encode()) + 8 + len(name)
    struct.pack_into("<I", content, entry + 4 + 2 * 8, 999)  # The type follows the tensor's two dimensions.
    model.write_bytes(content)
    assert logitsurgery.inspect(model).step_bytes == known.step_bytes
    if name == "output.weight":
        with pytest.raises(logitsurgery.SurgeryError, match="type 999"):
            logitsurgery.prepare_run(models=[model])
    else:
        assert len(logitsurgery.prepare_run(models=[model]).screens) == 1
