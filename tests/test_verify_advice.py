"""What `verify` says beyond its figures: copied values, advice, intervals, overlap and the report."""

import json
import re
from datetime import date
from pathlib import Path

import pytest

import logitsurgery
from logitsurgery.surgery.verify.texts import BUILT_IN_FOLDER
from tests import tiny
from tests.checks import SHORT_AND_NO_COPIES, copy_of, run_printed

QUICK = ("--prompts", 0, "--max-tokens", 300, "--min-positions", 1)
RECORDS = [json.loads(line) for line in (BUILT_IN_FOLDER / "names.jsonl").read_bytes().splitlines()]
VALUES = [value for record in RECORDS for value in record.get("copied", ())]


def commands_in(advice):
    return re.findall(r"`([^`]+)`", " ".join(advice))


def test_a_dropped_copied_value_is_seen_though_the_corpus_passes(cli, trained, texts, tmp_path):
    """In the tiny tokenizer a capital letter is a token of its own, and the corpus has none."""
    (letter,) = tiny.tokenizer().encode("Q")
    tiny.write_keepset(tmp_path / "keepset.json", set(range(tiny.VOCAB)) - {letter})
    cli("prune", trained, "-o", "out")
    command, missed = ("verify", "out", "--corpus", texts.unseen, *QUICK), [one for one in VALUES if "Q" in one]
    result = cli(*command, "--json", code=1)
    assert (result["copied_values"], result["copy_miss_rate"]) == (len(VALUES), len(missed) / len(VALUES))
    assert [miss["value"] for miss in result["copy_misses"]] == missed and len(missed) == 2
    assert not any("Q" in miss["wrote"] for miss in result["copy_misses"])
    assert result["positions"] == 300 and result["built_in"] and "--rescue" in result["advice"][0]

    assert [gate["figure"] for gate in result["gates"] if not gate["passed"]] == ["copy_miss_rate"]
    assert "FAIL  copied values missed" in cli(*command, code=1).stdout
    lines = cli(*command, "--max-copy-misses", 1).stdout.splitlines()
    assert lines[-1].startswith(f"PASSED, but it can't write 2 of {len(VALUES)}")
    assert any("'Ximena Quiroga'" in line for line in lines)
    cli("record", trained, "--corpus", texts.unseen, "--prompts", 0, "--max-tokens", 300)
    recorded = cli("verify", "out", "--reference", "reference.safetensors", "--json", code=1)
    assert recorded["copy_miss_rate"] == result["copy_miss_rate"]


def test_an_older_reference_cannot_pass_the_copy_gate(cli):
    stored = Path(__file__).parent / "stored" / "v1"
    command = ("verify", stored / "model", "--reference", stored / "reference.safetensors", "--json")
    result = cli(*command, "--min-positions", 1, code=1)
    assert "recorded anew" in result["unavailable"]["copy_miss_rate"] and "recorded anew" in result["advice"][0]
    cli(*command, *SHORT_AND_NO_COPIES)


def test_advice_on_a_pruned_head_runs_as_written_and_passes(cli, trained, texts, tmp_path):
    copy_of(trained, tmp_path / "my model")
    cli("build-keepset", "my model", "--corpus", texts.seen, "--size", 300)
    next_command = cli("prune", "my model").stdout.partition("Next: ")[2]
    gates = ("--max-lost-mass", 0.05, "--max-copy-misses", 0.5, "--prompts", 0)
    (tmp_path / "my model-rescued").mkdir()
    failed = run_printed(cli, f"{next_command} {' '.join(map(str, gates))}", code=1)
    rescue, larger = commands_in(failed["advice"])
    assert failed["advice"][0].startswith("Rescue") and "--rescue" in rescue and str(failed["passing_size"]) in larger
    assert all(re.search(r"estimated \d\.\d\dx", line) for line in failed["advice"] if "`" in line)
    for line in (rescue, larger):
        assert cli("verify", run_printed(cli, line)["output"], *gates, "--json")["passed"]


def test_advice_from_inside_the_models_folder(cli, saved, keepset, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(saved(), tmp_path / "model"))
    output = cli("prune", ".", "--keepset", keepset, "--json")["output"]
    rescue = commands_in(cli("verify", output, *QUICK, "--json", code=1)["advice"])[0]
    assert run_printed(cli, rescue)["kind"] == "rescue"


@pytest.mark.parametrize(("scheme", "calibrated"), [("w4a16", False), ("w4a16", True), ("w8a8", False)])
def test_advice_on_a_quantized_head_fits_its_scheme_and_passes(cli, saved, keepset, texts, scheme, calibrated):
    calibration = ("--calibration", texts.unseen) if calibrated else ()
    cli("prune", saved(), "--keepset", keepset, "--quantize", scheme, *calibration, "-o", "out")
    flags = ("--corpus", texts.unseen, *QUICK, "--min-agreement", 0, "--max-lost-mass", 1, "--max-kl", 1e-9, "--json")
    flags += SHORT_AND_NO_COPIES
    advice = cli("verify", "out", *flags, code=1)["advice"]
    assert ("--calibration" in " ".join(advice)) != calibrated
    assert ("8-bit" in " ".join(advice)) == (scheme == "w4a16")
    rescued, unquantized = (run_printed(cli, line) for line in commands_in(advice))
    assert rescued["kind"] == "rescue" and unquantized["quantization"] is None
    assert all(cli("verify", result["output"], *flags)["passed"] for result in (rescued, unquantized))


def test_a_loss_is_split_between_dropped_tokens_and_quantization(cli, trained, texts):
    cli("build-keepset", trained, "--corpus", texts.seen, "--size", 500)
    cli("prune", trained, "-o", "pruned")
    cli("prune", trained, "--quantize", "w4a16", "-o", "both")
    flags = ("--corpus", texts.unseen, "--prompts", 0, "--max-lost-mass", 0.05, *SHORT_AND_NO_COPIES, "--json")
    pruned, both = (cli("verify", name, *flags, code=1) for name in ("pruned", "both"))
    causes = both["disagreement"]
    assert causes["dropped_tokens"] == pytest.approx(1 - pruned["top1_agreement"]) and min(causes.values()) > 0
    assert sum(causes.values()) == pytest.approx(1 - both["top1_agreement"])
    assert f"K = {both['passing_size']:,} unquantized rows would pass" in " ".join(both["advice"])
    for line in commands_in(both["advice"]):
        assert cli("verify", run_printed(cli, line)["output"], *flags)["passed"]


def test_a_perfect_score_has_an_interval_with_a_width(cli, trained, texts):
    command = ("verify", trained, "--rescue", "--corpus", texts.unseen, *QUICK)
    # Wilson's lower end for n successes in n trials is n / (n + z^2).
    assert cli(*command, "--json")["intervals"]["top1_agreement"] == pytest.approx([300 / (300 + 1.96**2), 1])
    assert not re.search(r"(?<![\d.])([\d.]+%?) to \1(?![\d.])", cli(*command).stdout)


def test_the_overlap_warning_counts_documents(saved, tmp_path):
    records = [{"text": text} for text in tiny.sentences(60, 4)]
    seen = tiny.write_jsonl(tmp_path / "seen.jsonl", records[:50])
    keepset = logitsurgery.build_keepset(saved(), corpus=seen, size=400, holdout=0, output=tmp_path / "k.json")
    pruned = logitsurgery.prune(saved(), keepset=keepset, output=tmp_path / "out")
    result = logitsurgery.verify(pruned, corpus=tiny.write_jsonl(tmp_path / "a.jsonl", records[43:]), prompts=0)
    assert any(line.startswith("7 of these 17 documents were used to build") for line in result.warnings)


def test_the_report_says_what_was_tested(cli, saved, keepset, texts, tmp_path):
    cli("prune", saved(), "--keepset", keepset, "--quantize", "w4a16", "-o", "out")
    days = {date.today()}
    result = cli("verify", "out", "--corpus", texts.unseen, *QUICK, "--report", "report.html", "--json", code=1)
    page, days = (tmp_path / "report.html").read_text(), days | {date.today()}
    for fact in (
        "a pruned head, quantized to w4a16",
        "512 of 1,024",
        "float32",
        "Source revision",
        "<code>logitsurgery",
    ):
        assert fact in page
    assert any(f"logitsurgery {logitsurgery.__version__} on {day}" in page for day in days)
    before, after = (logitsurgery.inspect(model).step_bytes for model in (saved(), tmp_path / "out"))
    assert result["tested"]["estimated_speedup"] == pytest.approx(before / after)
    assert f"{before / after:.2f}x" in page and "`" not in re.sub(r"<td><code>.*?</code>", "", page)
