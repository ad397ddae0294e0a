"""A file as people save it is read as the clean one is, or refused with the cause. So is one past a limit."""

import csv
import gzip
import io
import json
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import logitsurgery
from logitsurgery.surgery.corpus.files import read_records
from logitsurgery.surgery.keepset.pins import named_tokens
from tests import tiny, tiny_trim

CELLS = st.text('ab" \n\t', min_size=1, max_size=8).filter(str.strip)


def rows_of(path):
    return [record for _, record in read_records(path, None, {"prompt", "text"}.__contains__)]


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.integers(0, 40), st.booleans())
def test_a_tsv_is_read_as_it_was_written(tmp_path_factory, cells, plain_rows, is_quoted):
    rows = [("plain", "row")] * plain_rows + cells
    if is_quoted:
        written = io.StringIO()
        csv.writer(written, delimiter="\t", lineterminator="\n").writerows([("prompt", "text"), *rows])
        content = written.getvalue()
    else:  # The last row shows that nothing was quoted.
        rows = [tuple(" ".join(cell.split()) for cell in row) for row in rows] + [("hi", '"Come in," she said')]
        content = "".join(f"{prompt}\t{text}\n" for prompt, text in [("prompt", "text"), *rows])
    path = tmp_path_factory.mktemp("tsv") / "a.tsv"
    path.write_text(content)
    found = rows_of(path)
    may_be_rows = is_quoted and any("\n" in cell and "\t" in cell for row in cells for cell in row)
    if not (may_be_rows and "CSV" in str(found[0])):
        assert found == [{"prompt": prompt, "text": text} for prompt, text in rows]


@pytest.mark.parametrize(
    ("rows", "texts"),
    [
        ('a\t"def f():\n\treturn 1"\nb\t"say ""hi"""\n', ["def f():\n\treturn 1", 'say "hi"']),
        ('a\t"Hello," she said.\nb\tplain\t\nc\n', ['"Hello," she said.', "plain", ""]),
        ('a\t"Never give up\nb\tplain\nc\tIt is 27"\n', None),
    ],
)
def test_a_tsv_whose_lines_all_look_like_rows(tmp_path, rows, texts):
    (tmp_path / "a.tsv").write_text(f"prompt\ttext\n{rows}")
    found = rows_of(tmp_path / "a.tsv")
    assert [row["text"] for row in found] == texts if texts else "save the table as CSV" in str(found)


def test_one_column_under_two_titles(tmp_path):
    (tmp_path / "a.csv").write_text("Support answers\nExported in May\ntext\nfirst\nsecond\n")
    assert rows_of(tmp_path / "a.csv") == [{"text": "first"}, {"text": "second"}]


IDS = [700, 801]


@pytest.mark.parametrize(
    "content",
    [
        "7.000000000000000000e+02\n8.010000000000000000e+02\n",
        str(np.array(IDS)),
        repr(np.array(IDS, np.int32)),
        repr(list(np.array(IDS))),
        repr(torch.tensor(IDS)),
        "700  # a name\n801  # another\n",
        "# names\n- 700\n- 801\n",
        "{700, 801}",
    ],
)
def test_ids_in_a_keep_file_are_ids(vocabulary, tmp_path, content):
    (tmp_path / "keep.txt").write_text(content)
    assert named_tokens([tmp_path / "keep.txt"], vocabulary) == set(IDS)


@pytest.mark.parametrize(
    "content",
    [
        "the 700\nof 801\n",
        "700-801",
        "['a', 'b']",
        "700 the\n801 of\n",
        '"700"\n"801"\n',
        "0x2bc\n",
        str(np.arange(1001)),
        "[700, 80",
    ],
)
def test_what_may_be_ids_is_never_pinned_as_text(vocabulary, tmp_path, content):
    (tmp_path / "keep.txt").write_text(content)
    with pytest.raises(logitsurgery.SurgeryError, match="text:"):
        named_tokens([tmp_path / "keep.txt"], vocabulary)


@pytest.mark.parametrize(
    ("name", "content", "entries"),
    [("keep.txt", "#include\n//TODO\n404\n", ["#include", "//TODO", 404]), ("keep.csv", '"Beta Inc"\n', ["Beta Inc"])],
)
def test_strings_in_a_keep_file(vocabulary, tmp_path, name, content, entries):
    (tmp_path / name).write_text(content)
    assert named_tokens([tmp_path / name], vocabulary) == named_tokens(entries, vocabulary)


@pytest.mark.parametrize(
    "recipe",
    ["prune:\n  size: 1\n  size: 2\n", "prune:\n  size: 1\nprune:\n  trim: true\n", "prune:\n  o: a\n  output: b\n"],
)
def test_a_recipe_that_repeats_a_key_is_refused(cli, saved, tmp_path, recipe):
    (tmp_path / "recipe.yaml").write_text(recipe)
    assert "twice" in cli("prune", saved(), "--config", "recipe.yaml", code=2).stderr


def test_a_gguf_file_needs_no_suffix(cli, trained, texts, tmp_path):
    blob = tiny_trim.write_gguf(tmp_path / "sha256-5e", trained, "F32")
    (tmp_path / "link.gguf").symlink_to(blob)
    assert cli("inspect", blob, "--json")["rows"] == tiny.VOCAB
    cli("build-keepset", blob, "--keep-script", "Latin")
    for source in (blob, "link.gguf"):
        assert cli("verify", cli("prune", source, "--trim", "--json")["output"], "--corpus", texts.unseen, "--json")[
            "passed"
        ]


def gguf_header(tensors, fields, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, fields) + rest


def torch_bomb():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("ids/data/0", "w") as member:
        member.write(bytes(129 << 20))
    return content.getvalue()


OVER_THE_LIMIT = {
    "vocabulary.json": lambda: json.dumps({"keep_ids": [1], "full_vocab": 10**12}).encode(),
    "bomb.json.gz": lambda: gzip.compress(b"1" * (1 << 20)) * 3000,
    "deep.json": lambda: b'{"keep_ids": [1], "origin": ' + b"[" * 100 + b"]" * 100 + b"}",
    "lists.json": lambda: b'{"keep_ids": [' + b"[]," * 5_000_000 + b"1]}",
    "bomb.pt": torch_bomb,
    "tensors.gguf": lambda: gguf_header(2**60, 0),
    "fields.gguf": lambda: gguf_header(0, 2**60),
    "list.gguf": lambda: gguf_header(0, 1, struct.pack("<Q1sIIQ", 1, b"k", 9, 8, 2**40)),
}


@pytest.mark.parametrize("name", OVER_THE_LIMIT)
def test_a_file_past_a_limit_is_refused_by_that_limit(cli, tmp_path, name):
    (tmp_path / name).write_bytes(OVER_THE_LIMIT[name]())
    command = ("inspect", name) if name.endswith(".gguf") else ("export", name, "--format", "eagle3", "-o", "maps.pt")
    assert "limit" in cli(*command, code=2).stderr


@pytest.mark.parametrize(
    "words",
    [
        ["build-keepset", "model", "--corpus", "a.txt"],
        ["verify", "model", "--max-kl", "-1"],
        ["prune", "m", "--keep-all"],
    ],
)
def test_options_are_checked_before_torch_is_imported(tmp_path, words):
    program = "import sys; sys.modules['torch'] = None; from logitsurgery.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2 and "Error: " in done.stderr and "torch" not in done.stderr
