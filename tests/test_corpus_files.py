"""The same records give the same documents, however they were saved."""

import csv
import gzip
import io
import json
import lzma
import sys
from unittest import mock

import datasets
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitsurgery import SurgeryError
from logitsurgery.surgery.corpus import files, json_files
from logitsurgery.surgery.corpus.corpus import Corpus
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.corpus.records import MAX_RECORD, PIECE
from tests import tiny

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

RECORDS = [
    {"prompt": "eta, oin?", "completion": 'she said "ñ";\nthen left'},
    {"prompt": "second", "completion": "Привет, 世界\u2028!"},
]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(delimiter=",", header=("prompt", "completion")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *(r.values() for r in RECORDS)])
    return out.getvalue()


def read(path, vocabulary, **options):
    corpus = Corpus(path, vocabulary, options=ReadOptions(**options))
    return [(one.key, list(one.counted_ids)) for one in corpus.documents(corpus.sources[0])]


@pytest.fixture(scope="module")
def clean(vocabulary, tmp_path_factory):
    documents = read(tiny.write_jsonl(tmp_path_factory.mktemp("clean") / "a.jsonl", RECORDS), vocabulary)
    assert [vocabulary.text(*ids) for _, ids in documents] == [r["completion"] + "<|im_end|>" for r in RECORDS]
    return documents


def with_long_window(content):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(content) + compressor.flush()


SAVED = {
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-no-mark.jsonl": JSONL.encode("utf-16-be"),
    "crlf-blank.jsonl": ("\n" + JSONL.replace("}\n", "}\n \n")).replace("\n", "\r\n").encode(),
    "upper.JSONL": JSONL.replace('"prompt"', '"Prompt"').encode(),
    "lines.json": JSONL.encode(),
    "no-suffix": JSONL.encode(),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "array.jsonl": json.dumps(RECORDS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1).encode(),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.zst": zstd.compress(JSONL[:30].encode()) + zstd.compress(JSONL[30:].encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "pzstd.jsonl.zst": b"P*M\x18\4\0\0\0\0\0\0\0" + zstd.compress(JSONL.encode()),  # It opens with a skippable frame.
    "long.jsonl.zst": with_long_window(JSONL.encode()),
    "nan.json": json.dumps([{**record, "score": float("nan"), "id": 2**70} for record in RECORDS]).encode(),
    "trailing-comma.json": json.dumps(RECORDS)[:-1].encode() + b",]",
    "raw-line-end.json": json.dumps(RECORDS).replace("\\n", "\n").encode(),
    "columns.json": json.dumps({key: dict(enumerate(r[key] for r in RECORDS)) for key in RECORDS[0]}).encode(),
    "split.json": json.dumps({"columns": list(RECORDS[0]), "data": [list(r.values()) for r in RECORDS]}).encode(),
    "a.csv": table().encode(),
    "a.tsv": table("\t").encode("utf-16"),
    "excel.csv": ("sep=;\n" + table(";") + ";\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": ("Support chats, March\n\n" + table(header=("PROMPT", "Completion "))).encode(),
    "a.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_as_people_save_it(vocabulary, clean, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name, vocabulary) == clean


def test_parquet_saved_data_sets_folders_and_globs(vocabulary, clean, tmp_path):
    data = datasets.Dataset.from_list(RECORDS)
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=data, test=data.select([0])).save_to_disk(tmp_path / "splits")
    for index, record in enumerate(RECORDS):
        (tmp_path / f"folder/{index}").mkdir(parents=True)
        tiny.write_jsonl(tmp_path / f"folder/{index}/part.jsonl", [record])
    (tmp_path / "folder/picture.png").write_bytes(b"\x89PNG\0\0\0\r")
    (tmp_path / "folder/.hidden").write_text("not this")
    for name in ("a.parquet", "one", "splits", "folder", "folder/**/*.jsonl"):
        assert read(tmp_path / name, vocabulary) == clean


def test_hub_data_sets_stream_through_datasets(vocabulary, clean, tmp_path, monkeypatch):
    """`load_dataset` takes a local folder of that name for the Hub's, so this runs all but the download."""
    (tmp_path / "owner/name").mkdir(parents=True)
    tiny.write_jsonl(tmp_path / "owner/name/train.jsonl", RECORDS)
    tiny.write_jsonl(tmp_path / "owner/name/test.jsonl", RECORDS[1:])
    monkeypatch.chdir(tmp_path)
    assert read("hf:owner/name", vocabulary) == clean
    assert read("hf:owner/name::test", vocabulary) == clean[1:]
    with pytest.raises(SurgeryError, match="dev"):
        read("hf:owner/name::dev", vocabulary)
    with pytest.raises(SurgeryError, match="is written hf:owner/name"):
        read("typo/name", vocabulary)


BAD = {
    "not valid JSON": b'{"text": "a",,}',
    "--field": b'{"headline": "a"}',
    "role 'wizard'": b'{"messages": [{"role": "wizard", "content": "a"}]}',
    "token id 5000": b'{"input_ids": [1, 5000]}',
    "--encoding": b'{"text": "caf\xe9"}',
    "surrogate": rb'{"text": "\ud83d"}',
    "nested deeper": b'{"text": ' + b"[" * 100 + b"]" * 100 + b"}",
    "limit of 64 levels": b"[" * 200_000,
    "larger than": b'{"text": "' + b"a" * (MAX_RECORD + 9) + b'"}',
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_record_is_named_or_skipped(vocabulary, tmp_path, message):
    path = tmp_path / "bad.jsonl"
    path.write_bytes(b'{"text": "one"}\n\n' + BAD[message] + b'\n{"text": "two"}\n')
    with pytest.raises(SurgeryError, match=f"bad.jsonl, line 3: .*{message}"):
        read(path, vocabulary)
    corpus = Corpus(path, vocabulary, options=ReadOptions(skip_bad_records=True))
    assert [vocabulary.text(*one.ids) for one in corpus.documents(corpus.sources[0])] == ["one", "two"]
    assert "Skipped 1 bad" in corpus.warnings()[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"text": "a"},\n{"text": "b"', "line 2"),
        ("a.json", b'[{"text": "a"}', "not valid JSON"),
        ("a.csv", b"text\nfine\none, two\n", "line 3.*2 cells"),
        ("a.csv", b'text\n"never closed\nmore\n', "line 2.*quoted"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2.*--encoding"),
        ("a.txt.gz", gzip.compress(b"words " * 999)[:-9], "Can't read"),
        ("a.txt.zst", zstd.compress(b"words " * 999)[:-3], "Can't read"),
        ("a.parquet", b"PAR1", "Parquet"),
        ("a.bin", b"\0\1\2\3\0\0", "binary"),
    ],
)
def test_damaged_files(vocabulary, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SurgeryError, match=message):
        read(tmp_path / name, vocabulary)


def test_a_named_encoding(vocabulary, tmp_path):
    (tmp_path / "a.txt").write_bytes("café".encode("cp1252"))
    assert read(tmp_path / "a.txt", vocabulary, encoding="cp1252")[0][1] == vocabulary.encode("café")


def test_a_long_text_is_cut_without_changing_a_token(vocabulary, tmp_path):
    for separator in ("\n", " "):
        text = separator.join(tiny.sentences(3000))
        (tmp_path / "a.txt").write_text(text)
        documents = read(tmp_path / "a.txt", vocabulary)
        assert len(documents) > 40 and [token for _, ids in documents for token in ids] == vocabulary.encode(text)


any_text = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\0\ufeff"), max_size=40)


@given(st.lists(st.tuples(any_text, st.integers(1, 3000)), max_size=6))
def test_pieces_of_plain_text_add_up(tmp_path, parts):
    text = "x" + "".join(part * times for part, times in parts)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    pieces = [piece for _, piece in files.read_records(tmp_path / "a.txt", None, bool)]
    assert "".join(pieces) == text and max(map(len, pieces)) <= PIECE + 2


@given(st.lists(st.tuples(any_text, st.integers(1, 4000)), max_size=8), st.sampled_from([None, 0, 2]))
def test_a_json_array_streams_to_the_same_records(tmp_path, parts, indent):
    records = [{"text": text * times, "n": [times, None]} for text, times in parts]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=indent))
    assert [record for _, record in files.read_records(tmp_path / "a.json", None, bool)] == records


VALUES = st.recursive(
    st.none() | st.integers(0, 10**6) | st.text('a"\\[]{},\n é', max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text('k"}', max_size=2), inner, max_size=2),
    max_leaves=4,
)


@given(st.lists(VALUES, max_size=20), st.integers(0, 30))
def test_an_array_is_read_alike_wherever_its_reads_end(records, slack):
    items = [json.dumps(record) for record in records]
    stream = io.StringIO("[" + ",\n".join(items) + "]")
    with mock.patch.object(json_files, "MAX_RECORD", max(map(len, items), default=1) + slack):
        assert list(json_files.read_json_values("", stream)) == list(enumerate(records, 1))


@pytest.mark.parametrize(
    ("item", "reason", "is_alone"),
    [
        ('{"text": oops}', "not valid JSON", False),
        ('{"text": "unclosed}', "not valid JSON", False),
        (json.dumps({"text": "a" * 99_999}), "larger than", False),
        (json.dumps([1] * 99_999), "larger than", False),
        ("[" * 5000 + "]" * 5000, "nested deeper", False),
        ("[" * 65 + "]" * 65, "nested deeper", True),
        ('"caf\udce9"', "--encoding", True),
    ],
    ids=["word", "quote", "long text", "long list", "very deep", "deep", "bytes"],
)
def test_a_bad_item_takes_no_others_with_it_unreported(monkeypatch, item, reason, is_alone):
    monkeypatch.setattr(json_files, "MAX_RECORD", 20_000)
    first, (line, bad), (_, last) = json_files.read_json_values("", io.StringIO(f'["one",\n{item},\n"two"]'))
    assert first == (1, "one") and line == 2 and reason in bad.reason
    assert last == "two" if is_alone else "nothing after it was read" in last.message


@given(st.lists(st.tuples(any_text, any_text), max_size=5), st.sampled_from(",;\t"))
def test_tables_read_back_what_the_csv_module_wrote(tmp_path, rows, delimiter):
    rows = [(str(index), *row) for index, row in enumerate(rows)]
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "text", "note"), *rows])
    assert [tuple(r.values()) for _, r in files.read_records(tmp_path / "a.csv", None, "text".__eq__)] == rows


def texts_of(path, vocabulary, **options):
    return [vocabulary.text(*ids) for _, ids in read(path, vocabulary, **options)]


def test_a_named_encoding_spares_utf8(vocabulary, tmp_path):
    (tmp_path / "a.txt").write_bytes("café".encode())
    assert texts_of(tmp_path / "a.txt", vocabulary, encoding="cp1252") == ["café"]


def test_json_that_is_no_data_set(vocabulary, tmp_path):
    contents = {"a.txt": '{"level": 3}\nmore', "package.json": '{\n"name": "x"\n}'}
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    assert texts_of(tmp_path, vocabulary) == list(contents.values())


def test_a_json_file_of_one_conversation(vocabulary, tmp_path):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    (tmp_path / "a.json").write_text(json.dumps(turns, indent=1))
    assert texts_of(tmp_path / "a.json", vocabulary) == ["A<|im_end|>"]


def test_a_data_row_is_not_taken_for_the_header(vocabulary, tmp_path):
    (tmp_path / "a.csv").write_text("snippet,kind\nhello,prose\nx = 1,code\n")
    with pytest.raises(SurgeryError, match="snippet, kind"):
        read(tmp_path / "a.csv", vocabulary)


def test_arrow_as_a_stream_and_as_a_file(vocabulary, clean, tmp_path):
    data = pyarrow.Table.from_pylist(RECORDS)
    pyarrow.feather.write_feather(data, tmp_path / "file.arrow")
    with pyarrow.ipc.new_stream(tmp_path / "stream.arrow", data.schema) as writer:
        writer.write_table(data)
    assert read(tmp_path / "file.arrow", vocabulary) == read(tmp_path / "stream.arrow", vocabulary) == clean


def test_a_projects_settings_are_text_whatever_their_size_or_comments(tmp_path):
    lock = json.dumps({"name": "x", "packages": {f"p{n}": {"version": "1"} for n in range(5000)}}, indent=2)
    for text in ('// strict\n{\n"a": 1\n}', '{\n"compilerOptions": {\n/* on */ "strict": true,\n}\n}', lock):
        (tmp_path / "a.json").write_text(text)
        records = files.read_records(tmp_path / "a.json", None, "text".__eq__, in_folder=True)
        notice, *pieces = (record for _, record in records)
        assert "plain text" in notice.message and "".join(pieces) == text


def test_a_damaged_data_file_in_a_folder_is_not_taken_for_settings(vocabulary, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"data": RECORDS}, indent=1)[:-9])
    with pytest.raises(SurgeryError, match="not valid JSON"):
        read(tmp_path, vocabulary)


def test_nothing_in_a_folder_is_passed_over_in_silence(vocabulary, tmp_path):
    folder, elsewhere = tmp_path / "corpus", tmp_path / "elsewhere"
    folder.mkdir()
    elsewhere.mkdir()
    (elsewhere / "a.txt").write_text("linked")
    (folder / "link").symlink_to(elsewhere)
    (folder / "loop").symlink_to(folder)
    (folder / "broken").symlink_to(tmp_path / "gone")
    (folder / "wide.txt").write_bytes("Да и нет, и да".encode("utf-16-le"))
    assert texts_of(folder, vocabulary) == ["linked"]
    assert "broken, wide.txt" in Corpus(folder, vocabulary).warnings()[0]
    assert texts_of(folder / "w*", vocabulary, encoding="utf-16-le") == ["Да и нет, и да"]
    with pytest.raises(SurgeryError, match="utf-16-le"):
        read(folder / "wide.txt", vocabulary, encoding="utf-16")


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.json", "a.csv", "saved"])
def test_the_record_limit_holds_in_every_format(vocabulary, tmp_path, name):
    half = "a" * (MAX_RECORD // 2 + 9)
    records, path = [{"text": half, "note": half}, {"text": "two", "note": ""}], tmp_path / name
    data = pyarrow.Table.from_pylist(records)
    write = {
        "a.parquet": lambda: pyarrow.parquet.write_table(data, path),
        "a.arrow": lambda: pyarrow.feather.write_feather(data, path),
        "a.json": lambda: path.write_text(json.dumps(records)),
        "a.csv": lambda: path.write_text(f"text,note\n{half},{half}\ntwo,\n"),
        "saved": lambda: datasets.Dataset(data, fingerprint="fixed").save_to_disk(path),
    }
    write[name]()
    with pytest.raises(SurgeryError, match="larger than the limit"):
        read(path, vocabulary)
    assert texts_of(path, vocabulary, skip_bad_records=True) == ["two"]


@pytest.mark.parametrize("field", ["text", "completion"])
def test_a_long_record_is_tokenized_in_pieces_without_changing_a_token(vocabulary, tmp_path, field):
    text = " ".join(tiny.sentences(2000))
    documents = read(tiny.write_jsonl(tmp_path / "a.jsonl", [{field: text}]), vocabulary)
    expected = vocabulary.encode(text) + [tiny.STOP] * (field == "completion")
    assert len(documents) > 1 and [token for _, ids in documents for token in ids] == expected
