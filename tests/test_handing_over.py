"""A folder that tells the truth: its model card, its paths, and results that can be passed on in Python."""

import os
import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import logitsurgery
from tests import tiny
from tests.checks import SHORT_AND_NO_COPIES, assert_no_absolute_path, copy_of, edit_json, read

CARD = "---\nlicense: apache-2.0\ntags:\n- chat\n---\n# The publisher's card\n\nIt scores 99 on everything.\n"


@pytest.mark.parametrize(
    ("options", "facts"),
    [
        ({}, ["512 of 1,024 rows", "never write the other 512 tokens", "vllm serve", "load_model"]),
        ({"quantize": "w8a8"}, ["quantized to w8a8", "changes the logits", "Blackwell"]),
        ({"quantize": "w8a16"}, ["quantized to w8a16", "only on a GPU"]),
        ({"rescue": True}, ["No weight differs", "MB of memory", "vllm serve"]),
    ],
    ids=["pruned", "w8a8", "w8a16", "rescued"],
)
def test_the_card_says_what_was_done_above_the_original(saved, keepset, tmp_path, options, facts):
    source = copy_of(saved(), tmp_path / "source")
    (source / "README.md").write_text(CARD)
    (source / "LICENSE").write_text("The licence.")
    logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out", **options)
    card = ModelCard.load(tmp_path / "out/README.md")
    ours, _, theirs = card.text.partition("# The publisher's card")
    assert all(fact in ours for fact in [*facts, "`source`"]) and theirs == "\n\nIt scores 99 on everything.\n"
    assert (card.data.license, card.data.tags) == ("apache-2.0", ["chat", "logitsurgery"])
    assert (tmp_path / "out/LICENSE").read_text() == "The licence." and (source / "README.md").read_text() == CARD


@pytest.mark.parametrize(
    "original",
    [
        None,
        b"No metadata, caf\xe9",
        b"---\n: [\n---\nBad metadata",
        b"---\r\ntags: one\r\nmodel-index: 3\r\n---\r\nOdd",
    ],
)
def test_any_card_survives_and_a_second_run_replaces_the_section(saved, keepset, tmp_path, original):
    source = copy_of(saved(), tmp_path / "source")
    if original:
        (source / "README.md").write_bytes(original)
    once = logitsurgery.prune(source, keepset=keepset, output=tmp_path / "once")
    logitsurgery.prune(once, keepset=tiny.write_keepset(tmp_path / "k.json", range(259)), output=tmp_path / "twice")
    card = (tmp_path / "twice/README.md").read_bytes()
    assert card.count(b"output head was changed") == 1 and b"259 of 1,024" in card and b"`source`" in card
    assert all(line in card for line in (original or b"").splitlines() if line != b"tags: one")


def test_a_name_stays_text_in_the_card(saved, tmp_path):
    source = copy_of(saved(), tmp_path / "m`<img src=x>`\n\n# <!-- logitsurgery -->")
    logitsurgery.prune(source, rescue=True, output=tmp_path / "out")
    page = MarkdownIt().render(ModelCard.load(tmp_path / "out/README.md").text)
    assert "img src=x" in page and "<img" not in page and page.count("<h1>") == 1


def test_a_hub_model_is_named_with_its_revision(saved, keepset, tmp_path, monkeypatch):
    revision, repository = "0123" * 10, tmp_path / "cache/models--someone--tiny"
    copy_of(saved(), repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    pruned = logitsurgery.prune("someone/tiny", keepset=keepset, output=tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.base_model == "someone/tiny" and f"`someone/tiny` at revision `{revision}`" in card.text
    logitsurgery.verify(pruned, prompts=0, report=tmp_path / "report.html")
    assert revision in (tmp_path / "report.html").read_text()


@pytest.fixture
def project(saved, texts, tmp_path):
    """A model, its corpus, a keepset and a checkpoint, all named by absolute paths from another folder."""
    folder = tmp_path / "project"
    model, corpus = copy_of(saved(), folder / "model"), shutil.copy(texts.seen, folder / "text.jsonl")
    keepset = logitsurgery.build_keepset(model, corpus=corpus, size=400, output=folder / "keepsets/k.json")
    logitsurgery.prune(model, keepset=keepset, output=folder / "made/here/pruned")
    return folder


def held_out_positions(checkpoint, **options):
    result = logitsurgery.verify(checkpoint, prompts=0, **options)
    return sum(figures.positions for figures in result.by_source.values())


def test_a_moved_project_still_finds_its_source_and_text(project, tmp_path):
    expected = held_out_positions(project / "made/here/pruned", report=project / "report.html")
    assert_no_absolute_path(tmp_path, project / "keepsets", project / "made/here/pruned", project / "report.html")
    (tmp_path / "deeper").mkdir()
    moved = project.rename(tmp_path / "deeper/renamed")
    assert held_out_positions(moved / "made/here/pruned") == expected > 500

    again = logitsurgery.prune(moved / "made/here/pruned", keepset=moved / "keepsets/k.json", output=moved / "again")
    assert held_out_positions(again) == expected
    (moved / "text.jsonl").unlink()
    assert held_out_positions(again, report=moved / "report.html") == 0
    assert "be read again" in (moved / "report.html").read_text()
    assert_no_absolute_path(tmp_path, moved / "report.html")


def test_bench_finds_the_source_of_a_pruned_checkpoint(project, saved, tmp_path):
    moved = project.rename(tmp_path / "renamed")
    result = logitsurgery.bench(moved / "made/here/pruned", batches=[1], new_tokens=1, seconds=0)
    assert (result.kept, result.full_vocab) == (400, tiny.VOCAB)
    shutil.rmtree(moved / "model")
    with pytest.raises(logitsurgery.SurgeryError, match=r"made from.*--keepset"):
        logitsurgery.bench(moved / "made/here/pruned")
    advised = logitsurgery.bench(saved(), keepset=moved / "made/here/pruned", batches=[1], new_tokens=1, seconds=0)
    assert advised.kept == 400


def test_a_warning_about_a_file_stays_out_of_the_card(saved, tmp_path):
    (tmp_path / "vLLM").mkdir()
    keepset = tiny.write_keepset(tmp_path / "vLLM/k.json", range(512))
    result = logitsurgery.prune(saved(), keepset=keepset, output=tmp_path / "out")
    assert any(str(keepset) in warning for warning in result.warnings)
    assert_no_absolute_path(tmp_path, tmp_path / "out")


def test_older_files_with_absolute_paths_still_work(project, tmp_path):
    def as_it_was(keepset):
        (source,) = keepset["origin"]["sources"] = read(project / "keepsets/k.json")["origin"]["sources"]
        del source["path"], keepset["origin"]["note"]
        source["name"] = source["location"] = str(project / "text.jsonl")
        keepset["origin"]["model"] = str(project / "model")

    expected = held_out_positions(project / "made/here/pruned")
    older = (project / "made/here/pruned").rename(tmp_path / "older")
    edit_json(older / "keepset.json", as_it_was)
    source = {"model": str(project / "model"), "revision": None}
    edit_json(older / "config.json", lambda config: config["logitsurgery"].update(source=source))
    assert held_out_positions(older) == expected
    newer = logitsurgery.prune(older, keepset=older / "keepset.json", output=tmp_path / "newer")
    assert held_out_positions(newer) == expected
    assert_no_absolute_path(tmp_path, tmp_path / "newer")


def test_results_can_be_passed_on_and_print_readably(saved, texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counts = logitsurgery.build_keepset(saved(), corpus=texts.seen, save_counts="counts")
    keepset = logitsurgery.build_keepset(saved(), counts=counts, size=400, output="k.json")
    pruned = logitsurgery.prune(saved(), keepset=keepset, output="out")
    reference = logitsurgery.record(saved(), corpus=texts.unseen, prompts=0)
    verdict = logitsurgery.verify(pruned, reference=reference)
    exported = logitsurgery.export(keepset, format="pck04", output="theirs.json")
    assert read(tmp_path / "theirs.json")["keep_ids"] == read(tmp_path / "out/keepset.json")["keep_ids"]
    assert verdict.kept == logitsurgery.inspect(pruned).rows == 400 and os.fspath(pruned) == "out"
    assert logitsurgery.load_model(pruned).lm_head is not None and len(logitsurgery.head_rows(pruned, [0])) == 1

    for result in (keepset, pruned, reference, verdict, exported, logitsurgery.inspect(pruned)):
        lines = str(result).splitlines()
        assert 3 < len(lines) < 100
        assert [line for line in lines if len(line) >= 140 and not line.endswith(".") and "`" not in line] == []
    assert "  kept: 400" in str(pruned).splitlines() and str(verdict).startswith("FAILED")


def test_the_card_keeps_the_publishers_metadata_as_it_was_typed(saved, keepset, tmp_path):
    metadata = "language:\n- no  # Norwegian\nversion: 1.10\n"
    source = copy_of(saved(), tmp_path / "source")
    (source / "README.md").write_text(f"---\n{metadata}---\nText")
    logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out")
    assert (tmp_path / "out/README.md").read_text().startswith(f"---\n{metadata}")


def test_the_card_holds_a_verdict_only_when_asked(cli, saved, keepset, texts, tmp_path):
    cli("prune", saved(), "--keepset", keepset, "-o", "out")
    card, quick = tmp_path / "out/README.md", ("--corpus", texts.unseen, "--max-tokens", 50, "--prompts", 0)
    cli("verify", "out", *quick, code=1)
    assert "No result is recorded" in card.read_text() and "pip install" in card.read_text()
    cli("verify", "out", *quick, "--update-card", code=1)
    assert "FAILED" in card.read_text() and "No result is recorded" not in card.read_text()
    cli("verify", "out", *quick, "--min-agreement", 0, "--max-lost-mass", 1, *SHORT_AND_NO_COPIES, "--update-card")
    assert "PASSED, but it can't write" in card.read_text() and "FAILED" not in card.read_text()
    assert_no_absolute_path(tmp_path / "out")
    assert "prune wrote" in cli("verify", saved(), "--reference", saved(), *quick, "--update-card", code=2).stderr
