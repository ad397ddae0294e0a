"""What is handed on holds no local path and no hash of a document, and `verify` still finds both at home."""

import shutil
import stat

import pytest
from safetensors.numpy import load_file

import logitsurgery
from logitsurgery.surgery.corpus.shapes import Sample
from tests import tiny, tiny_trim
from tests.checks import copy_of, read

SECRET = "client-bigbank"


@pytest.fixture
def project(trained, texts, tmp_path, monkeypatch):
    """The model lies below the working directory, and the corpus beside it. Both are named by relative paths."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / SECRET).mkdir()
    shutil.copy(texts.seen, tmp_path / SECRET / "support.jsonl")
    copy_of(trained, tmp_path / "work" / SECRET / "model")
    monkeypatch.chdir(tmp_path / "work")
    tiny_trim.write_gguf(f"{SECRET}/model.gguf", trained, "F32")
    logitsurgery.build_keepset(f"{SECRET}/model", corpus=f"../{SECRET}/support.jsonl", size=600, trim=True)
    return tmp_path


def assert_private(project, *paths):
    hashes = read(project / "work/keepset.json")["origin"]["sources"][0]["document_hashes"]
    for path in paths:
        for file in [path] if path.is_file() else path.rglob("*"):
            content = file.read_bytes()
            assert not any(secret.encode() in content for secret in (SECRET, str(project), hashes[:24])), file


@pytest.mark.parametrize(
    ("model", "options", "output"),
    [("model", {}, "out"), ("model", {"trim": True}, "out"), ("model.gguf", {"trim": True}, "out.gguf")],
    ids=["pruned", "trimmed", "gguf"],
)
def test_a_model_and_its_report(project, monkeypatch, model, options, output):
    logitsurgery.prune(f"{SECRET}/{model}", output=output, dry_run=True, **options)
    assert not (project / "state").exists()
    logitsurgery.prune(f"{SECRET}/{model}", output=output, **options)
    (project / "outbox").mkdir()
    moved = shutil.move(output, project / "outbox" / output)
    result = logitsurgery.verify(moved, prompts=0, report="report.html")
    assert result.problems == [] and list(result.by_source) == [f"../{SECRET}/support.jsonl"]
    assert_private(project, moved, project / "work/report.html")
    assert stat.S_IMODE((project / "state/logitsurgery").stat().st_mode) == 0o700

    monkeypatch.setenv("XDG_STATE_HOME", str(project / "another machine"))
    with pytest.raises(logitsurgery.SurgeryError, match="--reference"):
        logitsurgery.verify(moved)
    assert logitsurgery.verify(moved, reference=f"{SECRET}/{model}", prompts=0).problems == []


def test_a_reference_and_a_comparison(project, cli, monkeypatch):
    monkeypatch.chdir(project / "work")
    flags = (f"{SECRET}/model", "--corpus", f"../{SECRET}/support.jsonl", "--max-tokens", 200)
    assert "holds the text" in cli("record", *flags).stdout
    cli("compare", *flags, "--size", 600, "--report", "report.html")
    assert_private(project, project / "work/reference.safetensors", project / "work/report.html")
    hashes = {Sample(text=text).key for text in tiny.sentences(600, 1)}
    assert hashes.isdisjoint(load_file("reference.safetensors")["windows"].ravel().tolist())

    cli("prune", f"{SECRET}/model", "-o", "out")
    warnings = logitsurgery.verify("out", reference="reference.safetensors").warnings
    assert any("used to build the keepset" in line for line in warnings)


def test_a_user_with_no_home_can_still_prune(project, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(project / "work/keepset.json/state"))
    logitsurgery.prune(f"{SECRET}/model", output="out")
    assert_private(project, project / "work/out")
