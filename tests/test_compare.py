"""`compare` against `verify` of the checkpoints that its own commands make."""

import json
from dataclasses import replace

import pytest

import logitsurgery
from logitsurgery.surgery.inference.runner import Runner
from logitsurgery.surgery.verify.compare.result import ComparedHead, recommend
from tests import tiny
from tests.checks import assert_no_absolute_path, copy_of, edit_json, run_printed

SCHEMES = ["w8a8", "w8a16", "w4a16", "fp8", "nvfp4"]


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """A head this small would lose rescue's timing at load on some machines, and not on others."""
    monkeypatch.setenv("LOGITSURGERY_MAX_STATES", "1")
    monkeypatch.setattr("logitsurgery.surgery.verify.compare.speed._SECONDS", 0)


def test_each_row_is_what_verify_finds_after_its_commands(cli, trained, tmp_path):
    model = copy_of(trained, tmp_path / "my model")
    tiny.write_jsonl(tmp_path / "my text.jsonl", [{"said": text} for text in tiny.sentences(300, 1)])
    (tmp_path / "my model-rescued").mkdir()
    before = set(tmp_path.rglob("*"))
    flags = ("--corpus", "my text.jsonl", "--field", "said", "--max-lost-mass", 0.05, "--min-agreement", 0.98)
    flags += ("--max-copy-misses", 0.5, "--min-positions", 100)
    result = cli("compare", model, *flags, "--json")
    assert set(tmp_path.rglob("*")) == before

    full, *others = result["heads"]
    assert (full["name"], full["passed"], full["head_speedup"], full["command"]) == ("full", True, 1, None)
    assert [head["name"] for head in others if head["kind"] != "pruned"] == ["rescue", "trimmed-512", *SCHEMES]
    assert {head["passed"] for head in others if head["kind"] == "pruned"} == {True, False}
    assert next(head for head in result["heads"] if head["name"] == result["recommended"])["passed"]
    for head in others:
        made = run_printed(cli, head["command"])
        found = run_printed(cli, f"{head['verify_command']} --prompts 0", code=0 if head["passed"] else 1)
        is_rounded = head["kind"] == "quantized"
        assert found["tested"]["rows"] == head["rows"]
        added = made["added_bytes"] + made["rescue_bytes"]
        if head["kind"] == "rescue":  # `prune` counts two bits a weight, and some processors' kernel takes four.
            assert 0.7 * added <= head["added_bytes"] <= 2.3 * added
        else:
            assert head["added_bytes"] == pytest.approx(added, rel=0.3)
        assert head["top1_agreement"] == pytest.approx(found["top1_agreement"], abs=0.02 if is_rounded else 1e-9)
        if head["kind"] == "trimmed":
            assert head["stored_bytes"] == made["model_bytes"] and head["token_growth"] == found["token_growth"] > 0
            assert head["bits_growth"] == pytest.approx(found["bits_growth"], abs=1e-4)
            continue
        assert head["lost_mass"] == pytest.approx(found["lost_mass"], abs=1e-5)
        assert head["kl_kept"] == pytest.approx(found["kl_kept"], rel=0.25, abs=2e-4)
        assert head["copy_miss_rate"] == pytest.approx(found["copy_miss_rate"], abs=0.07 if is_rounded else 0)


def test_with_no_corpus_the_body_runs_once_and_no_pruning_is_offered(saved, tmp_path, monkeypatch):
    asked, hidden = [], Runner.hidden
    monkeypatch.setattr(Runner, "hidden", lambda runner, ids: asked.append(tuple(ids)) or hidden(runner, ids))
    monkeypatch.chdir(tmp_path)
    result = logitsurgery.compare(saved("phi"), report=tmp_path / "page.html")
    assert [head.name for head in result.heads] == ["full", "rescue", *SCHEMES] and len(asked) == len(set(asked))
    assert any("without a --corpus" in line for line in result.warnings)

    fp8 = next(head for head in result.heads if head.name == "fp8")
    assert not fp8.measured and fp8.head_speedup == pytest.approx(4, rel=0.03)  # It has one byte for float32's four.
    share = logitsurgery.inspect(saved("phi")).head_share
    assert fp8.decode_speedup == pytest.approx(1 / (1 - share + share / fp8.head_speedup))
    found = logitsurgery.verify(
        logitsurgery.prune(saved("phi"), keep_all=True, quantize="fp8", output="out"), prompts=0
    )
    assert fp8.top1_agreement == pytest.approx(found.top1_agreement, abs=0.003)

    page = (tmp_path / "page.html").read_text()
    assert page.count("<circle") == len(result.heads) and "est. " in page and "`" not in page
    assert_no_absolute_path(tmp_path, tmp_path / "page.html")


def test_the_table_leaves_out_what_prune_would_refuse(cli, saved, texts, tmp_path):
    model = copy_of(saved("gemma2"), tmp_path / "model")
    (model / "quantize_config.json").write_text(json.dumps({"bits": 4}))
    few = tiny.write_jsonl(tmp_path / "few.jsonl", [{"text": text} for text in tiny.sentences(5)])
    output = cli("compare", model, "--corpus", few)
    assert "rescue " in output.stdout and "w8a8" not in output.stdout and "pruned-" not in output.stdout
    assert "Quantization is not offered" in output.stderr and "no document held out" in output.stderr
    edit_json(model / "config.json", lambda config: config.update(norm_head=True))
    assert "pruned-" not in cli("compare", model, "--corpus", texts.seen, "--max-tokens", 50).stdout


def test_bad_input(cli, saved, keepset, texts, tmp_path):
    cli("prune", saved(), "--keepset", keepset, "-o", "pruned")
    for arguments, message in (
        (["pruned"], "already changed"),
        ([tiny.save_drafter(tmp_path / "drafter", "dflash")], "is a drafter"),
        ([saved(), "--corpus", "-"], "standard input"),
        ([saved(), "--size", 512], "needs a --corpus"),
        ([saved(), "--corpus", texts.seen, "--size", 8], "pinned tokens"),
        ([saved(), "--corpus", texts.seen, "--report", texts.seen], "also an input"),
        ([saved(), "--max-copy-misses", 5], "must be a fraction"),
    ):
        assert message in cli("compare", *arguments, code=2).stderr


FULL = ComparedHead(
    name="full", kind="full", passed=True, top1_agreement=1, copy_miss_rate=0, decode_speedup=1, head_speedup=1,
    measured=True, lost_mass=0, kl_kept=0, rows=1, added_bytes=0, gates=[], command=None, verify_command=None,
)  # fmt: skip


@pytest.mark.parametrize(
    ("rescue", "pruned", "expected"),
    [
        ({}, {"decode_speedup": 1.3}, "rescue"),
        ({}, {}, "pruned"),
        ({}, {"passed": False}, "rescue"),
        ({}, {"measured": False}, "rescue"),
        ({"decode_speedup": 1.01}, {"decode_speedup": 1.1}, "full"),
        ({"measured": False}, {"passed": False}, "full"),
        ({"passed": False}, {"decode_speedup": 1.2}, "pruned"),
    ],
)
def test_the_same_answers_win_unless_the_gain_is_large(rescue, pruned, expected):
    heads = [
        FULL,
        replace(FULL, **{"name": "rescue", "kind": "rescue", "decode_speedup": 1.2, **rescue}),
        replace(FULL, **{"name": "pruned", "kind": "pruned", "decode_speedup": 1.5, **pruned}),
    ]
    assert recommend(heads)[0] == expected


def test_a_head_that_miswrites_copied_values_gets_no_plain_pass(cli, trained, texts, tmp_path):
    gates = ("--min-agreement", 0, "--max-lost-mass", 1, "--max-tokens", 100)
    command = ("compare", trained, "--corpus", texts.seen, "--size", 400, *gates, "--max-kl", "inf")
    (pruned,) = (head for head in cli(*command, "--json")["heads"] if head["kind"] == "pruned")
    assert [gate["figure"] for gate in pruned["gates"] if not gate["passed"]] == ["copy_miss_rate"]
    table = cli(*command, "--max-copy-misses", 1, "--report", "report.html").stdout
    assert "miswrites" in table and "miswrites" in (tmp_path / "report.html").read_text()
    assert (FULL.verdict, replace(FULL, copy_miss_rate=0.72).verdict.count("pass")) == ("pass", 0)


def test_a_report_that_cannot_be_written_is_refused_before_the_work(cli, trained, texts, monkeypatch):
    monkeypatch.delattr(Runner, "__init__")
    assert "no folder" in cli("compare", trained, "--report", texts.seen / "report.html", code=2).stderr
