"""The verdict: the worst source decides, too little text decides nothing, and copied values are a gate."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import logitsurgery
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.verify.copies import find_copied_values
from logitsurgery.surgery.verify.figures import of_exact_rows
from logitsurgery.surgery.verify.gates import Quality, judge
from logitsurgery.surgery.verify.texts import choose_text
from tests import tiny
from tests.checks import run_printed


def jsonl(path, sentences):
    return tiny.write_jsonl(path, [{"text": text} for text in sentences])


def test_a_large_source_does_not_hide_a_small_one_and_the_advice_passes(cli, trained, texts, tmp_path):
    cli("build-keepset", trained, "--corpus", texts.seen, "--size", 640)
    cli("prune", trained, "-o", "out")
    corpora = ("--corpus", jsonl(tmp_path / "large.jsonl", tiny.sentences(400, 2)), "--corpus", texts.russian)
    flags = (*corpora, "--min-agreement", 0.8, "--max-lost-mass", 0.2, "--max-copy-misses", 1, "--prompts", 0, "--json")
    result = cli("verify", "out", *flags, code=1)
    assert result["top1_agreement"] > 0.8 and result["lost_mass"] < 0.2 and not result["inconclusive"]
    gate = next(gate for gate in result["gates"] if gate["figure"] == "lost_mass")
    assert (gate["source"], gate["value"]) == (str(texts.russian), result["by_source"][str(texts.russian)]["lost_mass"])
    larger = re.findall(r"`([^`]+)`", " ".join(result["advice"]))[-1]
    assert "--size" in larger and cli("verify", run_printed(cli, larger)["output"], *flags)["passed"]


@pytest.mark.parametrize("how", [["--keep-all", "--quantize", "w8a16"], ["--trim"]], ids=["quantized", "trimmed"])
def test_too_little_text_is_inconclusive_and_the_amount_that_it_names_is_enough(cli, trained, tmp_path, how):
    cli("build-keepset", trained, "--keep-script", "Latin", "--trim")
    cli("prune", trained, *how, "-o", "out")
    command = ("verify", "out", "--corpus", jsonl(tmp_path / "a.jsonl", tiny.sentences(300, 2)), "--prompts", 0)
    short = cli(*command, "--max-tokens", 100, "--json", code=1)
    assert short["inconclusive"] and not short["passed"] and "2,900 more" in " ".join(short["advice"])
    assert cli(*command, "--max-tokens", 100, code=1).stdout.splitlines()[-1].startswith("INCONCLUSIVE")
    assert cli(*command, "--max-tokens", short["gates"][0]["positions_needed"], "--json")["passed"]


@pytest.mark.parametrize("how", [[], ["--trim"]], ids=["pruned", "trimmed"])
def test_a_source_with_no_held_out_text_is_inconclusive(cli, trained, texts, tmp_path, how):
    (tmp_path / "Big Bank").mkdir()
    small = jsonl(tmp_path / "Big Bank/small.jsonl", tiny.sentences(3, 8, "russian"))
    cli("build-keepset", trained, "--corpus", texts.seen, "--corpus", small, "--size", 896, "--trim")
    cli("prune", trained, *how, "-o", "out")
    flags = ("--min-positions", 1, "--max-copy-misses", 1, "--prompts", 0, "--report", "report.html", "--json")
    result = cli("verify", "out", *flags, code=1)
    assert result["inconclusive"] and "small.jsonl gave no held-out text" in " ".join(result["advice"])
    assert "Bank" not in (tmp_path / "report.html").read_text()
    seen = logitsurgery.verify("out", corpus=small.rename("copy.jsonl"), prompts=0)
    assert "were used to build the keepset (small.jsonl)" in " ".join(seen.warnings)


@given(st.integers(1, 2999))
def test_a_short_source_seldom_passes_a_head_at_its_limit(positions):
    def passes(misses):
        by_source = {"a": of_exact_rows(positions, 1 - misses / positions, 0)}
        return judge(Quality(gates=("top1_agreement",), by_source=by_source), VerifyOptions("model"))[0].passed

    most = max(filter(passes, range(min(positions, 60))), default=-1)
    assert binom.cdf(most, positions, 0.01) < 0.03


def test_the_users_own_values_are_told_by_their_form(vocabulary, tmp_path):
    prompt = "Please refund order AB-1234 of Jennifer Rodriguez, at jen@example.org. She is in Köln with a blue kettle."
    answer = 'Please note: Jennifer Rodriguez in Köln, AB-1234, jen@example.org. She met Bob. {"item": "blue kettle"}'
    corpus = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": answer}])
    text = choose_text(VerifyOptions("model", corpus=corpus), vocabulary.checkpoint, vocabulary, 1024, None)
    values = [value for value in find_copied_values(text, vocabulary) if value.source == str(corpus)]
    assert [one.text for one in values] == ["Jennifer Rodriguez", "Köln", "AB-1234", "jen@example.org", "blue kettle"]
    for value in values:
        assert value.text in vocabulary.text(*value.tokens) and value.tokens == [
            text.targets[at] for at in value.positions
        ]


def test_a_value_of_the_users_fails_a_head_that_the_built_in_values_pass(cli, trained, tmp_path):
    (letter,) = tiny.tokenizer().encode("Z")  # No built-in value has one.
    tiny.write_keepset(tmp_path / "keepset.json", set(range(tiny.VOCAB)) - {letter})
    cli("prune", trained, "-o", "out")
    records = [{"prompt": "Greet my friend Zora.", "completion": f"Zora {text}"} for text in tiny.sentences(9)]
    flags = ("--corpus", tiny.write_jsonl(tmp_path / "a.jsonl", records), "--min-positions", 1, "--json")
    result = cli("verify", "out", *flags, code=1)
    (failed,) = (gate for gate in result["gates"] if not gate["passed"])
    assert (failed["figure"], failed["source"], failed["value"]) == ("copy_miss_rate", str(tmp_path / "a.jsonl"), 1)
    assert [miss["value"] for miss in result["copy_misses"]] == ["Zora"]


def test_the_size_that_build_keepset_names_passes_the_copy_gate(trained, texts, tmp_path):
    built = logitsurgery.build_keepset(trained, corpus=texts.seen, size=300, output=tmp_path / "k.json")
    least = int(re.search(r"any K below ([\d,]+)", built.warnings[0])[1].replace(",", ""))
    pruned = logitsurgery.prune(trained, keepset=built, size=least, output=tmp_path / "out")
    gates = logitsurgery.verify(pruned, prompts=0).gates
    assert next(gate for gate in gates if gate.figure == "copy_miss_rate").passed
