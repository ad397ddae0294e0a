"""One rule for what a command may write, and one for how it exits."""

import json
import os
import stat
import subprocess
import sys

import pytest

import logitsurgery
from tests.checks import copy_of, read


@pytest.fixture
def commands(saved, texts, keepset):
    """For each output of each command, a function that writes it to a path."""
    model, text = saved(), {"corpus": texts.unseen}
    quick = {**text, "max_tokens": 10, "prompts": 0}
    return {
        "build-keepset": lambda path: logitsurgery.build_keepset(model, size=400, output=path, **text),
        "save-counts": lambda path: logitsurgery.build_keepset(model, save_counts=path, **text),
        "export": lambda path: logitsurgery.export(keepset, format="pck04", output=path),
        "record": lambda path: logitsurgery.record(model, output=path, **quick),
        "report": lambda path: logitsurgery.verify(model, reference=model, report=path, **quick),
        "save-missed": lambda path: logitsurgery.verify(model, reference=model, save_missed=path, **quick),
    }


def test_no_output_changes_a_model_or_lands_in_the_hub_cache(commands, saved, tmp_path):
    commands["compare"] = lambda path: logitsurgery.compare(saved(), report=path)
    commands["evaluate"] = lambda path: logitsurgery.evaluate(saved(), rescue=True, tasks="task.yaml", cache=path)
    other = copy_of(saved(), tmp_path / "other")
    snapshot = copy_of(saved(), tmp_path / "models--a--b/snapshots/0123")
    (tmp_path / "link").symlink_to(other / "model.safetensors")
    for write in commands.values():
        for path in (other / "config.json", other / "tokenizer.model", tmp_path / "link", snapshot.parent / "file"):
            with pytest.raises(logitsurgery.SurgeryError, match="never written to"):
                write(path)
    with pytest.raises(logitsurgery.SurgeryError, match="never written to"):
        commands["record"](saved() / "new-file")


def test_no_output_overwrites_an_input(cli, saved, texts, tmp_path):
    (tmp_path / "texts").mkdir()
    corpus = tmp_path / "texts/a.jsonl"
    corpus.write_bytes(texts.seen.read_bytes())
    (tmp_path / "recipe.yaml").write_text("build-keepset: {size: 400}")
    cli("build-keepset", saved(), "--corpus", corpus, "--size", 400, "--save-counts", "counts")
    cli("prune", saved(), "-o", "pruned")
    cli("export", "keepset.json", "--format", "eagle3", "-o", "maps")
    for arguments in (
        ("record", saved(), "--corpus", "texts", "-o", corpus),
        ("record", saved(), "--corpus", "texts/*.jsonl", "-o", corpus),
        ("verify", "pruned", "--report", corpus),  # It holds the keepset's held-out documents.
        ("build-keepset", saved(), "--counts", "counts", "--size", 400, "-o", "counts"),
        ("build-keepset", saved(), "--corpus", corpus, "--config", "recipe.yaml", "-o", "recipe.yaml"),
        ("export", "maps/d2t.npy", "--format", "sglang", "-o", "maps/t2d.npy"),
    ):
        assert "also an input" in cli(*arguments, code=2).stderr


def test_a_link_or_a_pipe_is_written_through(commands, keepset, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    for write in commands.values():
        (tmp_path / "file").write_text("")
        write(tmp_path / "link")
        assert (tmp_path / "link").is_symlink() and (tmp_path / "file").stat().st_size
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        commands["export"](tmp_path / "pipe")
        assert json.loads(pipe.read()) == read(keepset) and (tmp_path / "pipe").is_fifo()


def test_a_device_is_written_into(keepset, tmp_path):
    """A terminal of the test's own stands for /dev/null, which a faulty run as root would replace."""
    keys, terminal = os.openpty()
    (tmp_path / "ids").write_text("1 2")
    logitsurgery.export(tmp_path / "ids", format="rtp-llm", output=os.ttyname(terminal))
    assert json.loads(os.read(keys, 100)) == [1, 2]
    os.close(keys)
    os.close(terminal)


@pytest.fixture
def null_device(tmp_path):
    """A faulty run as root would replace /dev/null itself, so root gets a null device of its own."""
    if os.geteuid() != 0:
        return os.devnull
    try:
        os.mknod(tmp_path / "null", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
        (tmp_path / "null").write_bytes(b"")
    except PermissionError:
        pytest.skip("this machine does not let a test make a device")
    return tmp_path / "null"


def test_any_output_file_can_be_thrown_away(commands, null_device, cli, saved, keepset):
    for write in commands.values():
        write(null_device)
        assert stat.S_ISCHR(os.stat(null_device).st_mode)
    assert "--dry-run" in cli("prune", saved(), "--keepset", keepset, "-o", null_device, code=2).stderr


def test_an_output_on_stdout_is_all_that_stdout_holds(cli, keepset, capfd):
    result = cli("export", keepset, "--format", "pck04", "-o", "/dev/fd/1")
    assert json.loads(capfd.readouterr().out) == read(keepset) and not result.stdout and "Wrote" in result.stderr
    assert "share stdout" in cli("export", keepset, "--format", "pck04", "-o", "/dev/fd/1", "--json", code=2)["error"]


@pytest.mark.parametrize(("error", "code"), [(KeyError("x"), 70), (SystemExit(1), 70), (KeyboardInterrupt(), 130)])
def test_only_a_failed_gate_exits_1(cli, monkeypatch, error, code):
    def fail(**_):
        raise error

    monkeypatch.setattr(logitsurgery, "verify", fail)
    assert cli("verify", "anything", "--json", code=code)["error"]


# The command line with a ready verdict in place of the work, so that the process starts quickly.
_WITH_VERDICT = """
import sys, types, logitsurgery, logitsurgery.cli as cli
logitsurgery.verify = lambda candidate, **_: types.SimpleNamespace(passed=candidate == "good", warnings=["a warning"])
cli.verify._show = lambda result: cli.output.say("a line")
cli.main()
"""


@pytest.mark.parametrize(
    ("arguments", "code"), [(["verify", "good"], 0), (["verify", "bad"], 1), (["--help"], 0), (["--nonsense"], 2)]
)
def test_a_closed_pipe_keeps_the_commands_own_code(arguments, code):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        [sys.executable, "-c", _WITH_VERDICT, *arguments], stdout=writer, stderr=writer, check=False
    )
    os.close(writer)
    assert result.returncode == code


def test_a_new_file_may_go_into_a_checkpoint(cli, saved, keepset, texts, tmp_path):
    cli("prune", saved(), "--keepset", keepset, "-o", "out")
    cli("export", keepset, "--format", "rtp-llm", "-o", "out/output_tokens.json")
    assert read(tmp_path / "out/output_tokens.json") == read(keepset)["keep_ids"]
    quick = ("--corpus", texts.unseen, "--max-tokens", 50, "--prompts", 0)
    cli("verify", "out", *quick, "--report", "out/report.html", code=1)
    assert "<html" in (tmp_path / "out/report.html").read_text()


def test_a_snapshot_is_pruned_into_the_working_folder(cli, saved, keepset, tmp_path):
    snapshot = copy_of(saved(), tmp_path / "cache/models--owner--name/snapshots/0123")
    before = set((tmp_path / "cache").rglob("*"))
    output = cli("prune", snapshot, "--keepset", keepset, "--json")["output"]
    assert (tmp_path / output).parent == tmp_path and set((tmp_path / "cache").rglob("*")) == before
    assert read(tmp_path / output / "config.json")["logitsurgery"]["kept"] == 512
