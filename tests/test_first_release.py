"""What the first release did, each later one does."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from logitsurgery.surgery.corpus.json_files import read_json_values
from tests import tiny
from tests.checks import copy_of, read
from tests.test_corpus_framing import counted

TEXTS = ["The cost is NaN, or -Infinity.", 'a tab\there, a "quote" and a \\u0414', "Привет, ]}"]


def test_a_new_file_may_go_into_a_checkpoint(cli, saved, keepset, texts, tmp_path):
    cli("prune", saved(), "--keepset", keepset, "-o", "out")
    cli("export", keepset, "--format", "rtp-llm", "-o", "out/output_tokens.json")
    assert read(tmp_path / "out/output_tokens.json") == read(keepset)["keep_ids"]
    quick = ("--corpus", texts.unseen, "--max-tokens", 50, "--prompts", 0)
    cli("verify", "out", *quick, "--report", "out/report.html", code=1)
    assert "<html" in (tmp_path / "out/report.html").read_text()


def test_counts_are_added_to_in_place(cli, saved, texts, tmp_path):
    cli("build-keepset", saved(), "--corpus", texts.seen, "--save-counts", "counts")
    more = ("build-keepset", saved(), "--counts", "counts", "--corpus")
    cli(*more, texts.russian, "--save-counts", "apart")
    before = (tmp_path / "counts").read_bytes()
    cli(*more, "absent.jsonl", "--save-counts", "counts", code=2)
    assert (tmp_path / "counts").read_bytes() == before
    cli(*more, texts.russian, "--save-counts", "counts")
    merged, apart = (load_file(tmp_path / name) for name in ("counts", "apart"))
    assert "1.tokens" in merged and all((merged[name] == apart[name]).all() for name in apart)


def test_a_snapshot_is_pruned_into_the_working_folder(cli, saved, keepset, tmp_path):
    snapshot = copy_of(saved(), tmp_path / "cache/models--owner--name/snapshots/0123")
    before = set((tmp_path / "cache").rglob("*"))
    output = cli("prune", snapshot, "--keepset", keepset, "--json")["output"]
    assert (tmp_path / output).parent == tmp_path and set((tmp_path / "cache").rglob("*")) == before
    assert read(tmp_path / output / "config.json")["logitsurgery"]["kept"] == 512


ARRAYS = {
    "as Python writes it": lambda records: json.dumps([{**one, "score": math.nan, "id": 2**70} for one in records]),
    "indented": lambda records: json.dumps(records, indent=2, ensure_ascii=False),
    "a trailing comma": lambda records: json.dumps(records)[:-1] + ",]",
    "a raw tab": lambda records: json.dumps(records).replace("\\t", "\t"),
}


@pytest.mark.parametrize("form", ARRAYS)
def test_an_array_gives_its_texts_unchanged(vocabulary, tmp_path, form):
    (tmp_path / "a.json").write_text(ARRAYS[form]([{"text": text} for text in TEXTS]), encoding="utf-8")
    assert counted(tmp_path / "a.json", vocabulary) == TEXTS


VALUES = st.recursive(
    st.none() | st.integers() | st.text('a"\\[]{},\n é'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('k"}'), inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(st.dictionaries(st.text('k"]'), VALUES, max_size=3)), st.integers(1, 9))
def test_an_array_is_read_alike_wherever_its_chunks_end(records, size):
    text = json.dumps(records)
    chunks = (text[start : start + size] for start in range(0, len(text), size))
    assert [record for _, record in read_json_values(chunks)] == records


def test_a_skipped_item_takes_no_others_with_it_unreported(cli, saved, tmp_path):
    items = [json.dumps({"text": text}) for text in tiny.sentences(10)]
    command = ("build-keepset", saved(), "--corpus", "a.json", "--size", 400, "--skip-bad-records", "--json")
    (tmp_path / "a.json").write_text("[" + ",\n".join([*items[:2], '{"text": oops}', *items[2:]]) + "]")
    assert cli(*command)["sources"][0]["documents"] == 10
    (tmp_path / "a.json").write_text("[" + ",\n".join([*items[:2], '{"text": "unclosed}', *items[2:]]) + "]")
    result = cli(*command)
    assert result["sources"][0]["documents"] == 2 and "nothing after it was read" in " ".join(result["warnings"])


def test_text_may_start_as_bzip2_does(vocabulary, tmp_path):
    (tmp_path / "a.txt").write_text("BZh is how such a file starts.")
    assert counted(tmp_path / "a.txt", vocabulary) == ["BZh is how such a file starts."]
