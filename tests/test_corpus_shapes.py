"""Which tokens of a record count."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import logitsurgery
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.corpus import Corpus
from logitsurgery.surgery.corpus.documents import Document
from logitsurgery.surgery.corpus.options import ReadOptions
from tests import tiny

END = "<|im_end|>"
USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
CALL_TEXT = '{"name": "f", "arguments": {"x": 1}}'


@pytest.fixture
def counted(vocabulary, tmp_path):
    def text(record, template=tiny.CHATML, **options):
        words = (
            Vocabulary(tiny.tokenizer(chat_template=template), tiny.VOCAB) if template != tiny.CHATML else vocabulary
        )
        corpus = Corpus(tiny.write_jsonl(tmp_path / "a.jsonl", [record]), words, options=ReadOptions(**options))
        return "".join(words.text(*one.counted_ids) for one in corpus.documents(corpus.sources[0]))

    return text


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "T", "id": 3}, "T"),
        ("T", "T"),
        ({"messages": [{"role": "system", "content": "S"}, USER, REPLY, USER, REPLY]}, f"A{END}A{END}"),
        ([USER, REPLY], f"A{END}"),
        ({"messages": [USER, {**REPLY, "content": [{"type": "text", "text": "A"}, {"type": "image_url"}]}]}, f"A{END}"),
        ({"messages": [USER, CALL, {"role": "tool", "content": "R"}, REPLY]}, f"{CALL_TEXT}{END}A{END}"),
        ({"messages": [USER, {**REPLY, "reasoning_content": "hm"}]}, f"hm\nA{END}"),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, f"A{END}"),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "function_call", "value": CALL_TEXT}]},
            CALL_TEXT + END,
        ),
        ({"instruction": "Q", "input": "I", "output": "A", "text": "Q I A"}, f"A{END}"),
        ({"prompt": [USER], "completion": [REPLY]}, f"A{END}"),
        ({"prompt": "Q", "outputs": ["A", "B"]}, f"A{END}B{END}"),
        ({"question": "Q", "answer": 42}, f"42{END}"),
        ({"instruction": "Q", "instances": [{"input": "", "output": "A"}]}, f"A{END}"),
        ({"context": "C", "qas": [{"question": "Q", "answer": "A"}]}, "C\nQ\nA"),
        ({"question": [[USER]], "function": [{"name": "f"}], "ground_truth": [{"f": {"x": [1, 2]}}]}, CALL_TEXT + END),
        ({"choices": [{"message": REPLY}, {"text": "B"}]}, f"A{END}B{END}"),
        ({"question": "Q", "choices": [{"text": "B"}], "answer": "A"}, f"A{END}"),
        ({"messages": [USER, REPLY], "results": [{"content": "not this"}]}, f"A{END}"),
        ({"custom_id": "1", "response": {"body": {"choices": [{"message": CALL}]}}}, CALL_TEXT + END),
        ({"object": "response", "output": [{"content": [{"type": "output_text", "text": "A"}]}]}, f"A{END}"),
        ({"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {"x": 1}}]}, CALL_TEXT + END),
        ({"context_token_ids": [1], "target_token_ids": [2, 0]}, f"{END}<|endoftext|>"),
        ({"input_ids": [1, 2], "labels": [-100, 2]}, END),
        ({"text": None, "messages": [USER, REPLY]}, f"A{END}"),
        ({"prompt": "Q"}, ""),
    ],
)
def test_shapes(counted, record, expected):
    assert counted(record) == expected


def test_all_roles_and_fields(counted):
    assert counted([USER, REPLY], all_roles=True) == tiny.tokenizer().apply_chat_template([USER, REPLY], tokenize=False)
    record = {"text": "no", "Meta": {"notes": [{"body": "a"}, {"body": "b"}]}, "log": [USER, REPLY]}
    assert counted(record, fields=["meta.notes.body", "log"]) == f"abA{END}"


def test_template_that_rewrites_earlier_turns(counted):
    template = tiny.CHATML.replace(
        "{{ m.content }}", "{% if loop.last %}{{ m.reasoning_content }}{% endif %}{{ m.content }}"
    )
    turns = [USER, {**REPLY, "reasoning_content": "one"}, USER, {**REPLY, "reasoning_content": "two"}]
    assert counted(turns, template) == f"twoA{END}oneA{END}"


def test_strict_template_and_no_template(counted):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}" + tiny.CHATML
    assert counted([{"role": "system", "content": "S"}, USER, REPLY], strict) == f"A{END}"
    assert counted([USER, REPLY], None) == f"A{END}"


def test_an_unread_field_with_more_text_warns(saved, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "Add.", "code": "def add(a, b): return a + b"}])
    result = logitsurgery.build_keepset(saved(), corpus=path, size=400, output=tmp_path / "k.json")
    assert result.sources[0].fields == ["text"] and any("--field code" in line for line in result.warnings)


def test_every_public_corpus(saved, shared, tmp_path):
    paths = sorted((shared / "corpora").glob("*.jsonl"))
    result = logitsurgery.build_keepset(saved(), corpus=paths, size=600, output=tmp_path / "k.json", max_tokens=400_000)
    assert len(result.sources) == len(paths) and all(one.tokens > 5000 and one.fields for one in result.sources)
    assert all("mbpp" in line for line in result.warnings if "was not read" in line)


@given(st.lists(st.booleans(), min_size=1, max_size=90), st.booleans(), st.sampled_from([[], [0]]), st.integers(8, 40))
def test_windows_score_each_counted_token_once_and_after_its_own_context(flags, plain, start, length):
    ids = list(range(1, len(flags) + 1))
    document = Document(ids, None if plain else np.array(flags), "source", 0)
    windows = list(document.windows(length, start))
    assert [t for window in windows for t in window.targets if t != 1] == [t for t in document.counted_ids if t != 1]
    for window in windows:
        own = [token for token in window.ids if token]
        assert len(window.ids) <= length and own == list(range(own[0], own[-1] + 1))
