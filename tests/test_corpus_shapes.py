"""Which tokens of a record count."""

import json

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


RUSSIAN = {"role": "assistant", "content": "Добрый день"}
FLIGHTS = '[{"from":"LHR","to":"JFK"}]'
FAILED = {"status_code": 400, "request_id": "r", "body": None}
GEMINI_PARTS = [{"text": "hm", "thought": True}, {"text": "A"}, {"functionCall": {"name": "f", "args": {"x": 1}}}]
ENVELOPES = {
    "message": ({"input": [USER], "output": REPLY}, f"A{END}"),
    "in strings": ({"input": json.dumps([USER]), "output": json.dumps(RUSSIAN)}, f"Добрый день{END}"),
    "encoded twice": ({"output": json.dumps(json.dumps({"choices": [{"message": RUSSIAN}]}))}, f"Добрый день{END}"),
    "a response as content": (
        {
            "messages": [
                USER,
                {**REPLY, "content": json.dumps({"choices": [{"message": RUSSIAN, "finish_reason": "stop"}]})},
            ]
        },
        f"Добрый день{END}",
    ),
    "a log that repeats the prompt": ({"prompt": "Q", "output": json.dumps([USER, REPLY])}, f"A{END}"),
    "at any depth": (
        {"span": {"in": json.dumps({"messages": [USER]}), "out": [{"value": json.dumps(REPLY)}]}},
        f"A{END}",
    ),
    "under any name": ({"prompt": "Q", "result": {"message": REPLY}}, f"A{END}"),
    "beside its request": ({"request": {"messages": [USER]}, "response": {"choices": [{"message": REPLY}]}}, f"A{END}"),
    "generations": ({"prompt": "Q", "outputs": [{"text": "A", "token_ids": [1], "finish_reason": "stop"}]}, f"A{END}"),
    "chosen": ({"conversations": [USER], "chosen": {"from": "gpt", "value": "A"}, "rejected": RUSSIAN}, f"A{END}"),
    "preferred": (
        {"input": {"messages": [USER]}, "preferred_output": [REPLY], "non_preferred_output": [RUSSIAN]},
        f"A{END}",
    ),
    "transcript": ({"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "no"}, f"A{END}"),
    "parts": ({"candidates": [{"content": {"role": "model", "parts": GEMINI_PARTS}}]}, f"hm\nA\n{CALL_TEXT}{END}"),
    "contents": (
        {"contents": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]},
        f"A{END}",
    ),
    "typed turns": ({"messages": [{"type": "ai", "data": {"content": "A"}}]}, f"A{END}"),
    "types for roles": ({"messages": [{"type": "human", "content": "Q"}, {"type": "ai", "content": "A"}]}, f"A{END}"),
    "bare turns": ({"conversations": ["Q", "A"]}, f"A{END}"),
    "message key": ({"messages": [USER, {"role": "assistant", "message": "A"}]}, f"A{END}"),
    "printed by Python": ({"messages": repr([USER, REPLY])}, f"A{END}"),
    "reasoning item": (
        {"object": "response", "output": [{"type": "reasoning", "summary": [{"text": "hm"}]}, REPLY]},
        f"hm\nA{END}",
    ),
    "reasoning column": ({"question": "Q", "reasoning": "hm", "answer": "A"}, f"hm\nA{END}"),
    "failed request": ({"response": FAILED, "error": {"message": "too long"}}, ""),
    "a user's message": (USER, ""),
    "solution": ({"problem": "Q", "solution": "A", "answer": "42"}, f"A{END}"),
    "spans": ({"context": "C", "question": "Q", "answers": {"text": ["A", "A"], "answer_start": [1, 1]}}, f"A{END}"),
    "generated text": ({"prompt": "Q", "generated_text": "A"}, f"A{END}"),
    "text before ids": ({"text": "T", "tokens": [700, 701]}, "T"),
    "table of contents": ({"text": "T", "contents": ["one", "two"]}, "T"),
    "answer with usage": ({"output": '{"usage":1,"choices":[{"a":2}]}'}, '{"usage":1,"choices":[{"a":2}]}' + END),
    "answer with from": ({"prompt": "Q", "completion": FLIGHTS}, FLIGHTS + END),
    "answer with role": (
        {"prompt": "Q", "completion": '[{"name":"Ann","role":"user"}]'},
        '[{"name":"Ann","role":"user"}]' + END,
    ),
    "answer with choices": (
        {"prompt": "Q", "completion": '{"choices":[{"text":"a"}]}'},
        '{"choices":[{"text":"a"}]}' + END,
    ),
    "escaped answer": ({"prompt": "Q", "completion": json.dumps({"a": "Д😀\\u0414"})}, '{"a": "Д😀\\\\u0414"}' + END),
    "escape in code": ({"prompt": "Q", "completion": 'print("\\u0414")'}, 'print("\\u0414")' + END),
}


@pytest.mark.parametrize("name", ENVELOPES)
def test_an_envelope_is_opened_and_other_json_is_an_answer(counted, name):
    record, expected = ENVELOPES[name]
    assert counted(record) == expected


OTHER_DIALOGUE = [{"role": "user", "content": "Is the shop open?"}, {"role": "assistant", "content": "Until six."}]
JSON_ANSWERS = {
    "a dialogue": OTHER_DIALOGUE,
    "a titled dialogue": {"title": "At the shop", "messages": OTHER_DIALOGUE},
    "a message with a mood": {**REPLY, "mood": "glad"},
    "a user's message": USER,
    "a scene": {"scene": "A door opens", "choices": [{"message": {"content": "Go in"}}]},
}


@pytest.mark.parametrize("name", JSON_ANSWERS)
@pytest.mark.parametrize("field", ["completion", "output", "response", "messages"])
def test_a_json_answer_is_counted_whole_or_refused(counted, name, field):
    answer = json.dumps(JSON_ANSWERS[name])
    record = (
        {"messages": [USER, {**REPLY, "content": answer}]} if field == "messages" else {"prompt": "Q", field: answer}
    )
    assert counted(record, allow_framing=True) == answer + END


@pytest.mark.parametrize(
    "answer",
    [
        {"summary": "The disk was full.", "stop_reason": "error", "message": "retry"},
        {"explanation": "It costs little.", "input_tokens": 120, "example": REPLY},
        [{"type": "text", "text": "Hello", "caption": "A red heading"}],
        {"error": {"type": "validation", "message": "No name"}},
    ],
)
def test_an_answer_with_an_apis_words_is_counted_whole(counted, answer):
    assert counted({"prompt": "Q", "output": json.dumps(answer)}, allow_framing=True) == json.dumps(answer) + END


@pytest.mark.parametrize(
    "fields",
    [
        {"response": {**REPLY, "created": "2024-01-01 10:00:00"}},
        {"response": json.dumps({"output": {"message": REPLY}, "stopReason": "end", "usage": {"inputTokens": 1}})},
        {"response": json.dumps({"system_fingerprint": "fp_1", "choices": [{"message": REPLY}]})},
        {"input": "the text", "chosen": [{"role": "user", "content": "Q the text"}, REPLY]},
    ],
)
def test_a_log_with_labels_beside_its_reply_is_opened(counted, fields):
    assert counted({"prompt": "Q", **fields}) == f"A{END}"


def test_a_text_whose_type_is_a_role_makes_no_log(vocabulary, tmp_path):
    records = [{"type": "tool", "content": "A"}, {"type": "toy", "content": "T"}]
    corpus = Corpus(tiny.write_jsonl(tmp_path / "a.jsonl", records), vocabulary)
    assert [vocabulary.text(*one.counted_ids) for one in corpus.documents(corpus.sources[0])][-1] == "T"


def test_a_logs_bookkeeping_is_not_counted_and_mixed_shapes_are_named(saved, tmp_path):
    def build(records):
        corpus = tiny.write_jsonl(tmp_path / "a.jsonl", records)
        return logitsurgery.build_keepset(saved(), corpus=corpus, size=400, holdout=0, output=tmp_path / "k.json")

    queued, title = {"type": "queue-operation", "content": "words of the user"}, {"type": "summary", "summary": "T"}
    log = build([title, queued, {"type": "user", "message": USER}, {"type": "assistant", "message": REPLY}, queued])
    assert log.sources[0].tokens == build([{"messages": [USER, REPLY]}]).sources[0].tokens
    assert "2 records of the type 'queue-operation' are no messages" in " ".join(log.warnings)
    mixed = build([{"type": "article", "text": "T"}, {"messages": [USER, REPLY]}, {"text": "U"}])
    assert "2 as text in 'text', 1 as conversations in 'messages'" in " ".join(mixed.warnings)


def test_field_reaches_into_json_strings(counted):
    assert counted({"log": json.dumps({"a": [json.dumps({"b": "Д"})]})}, fields=["log.a.b"]) == "Д"


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [USER, {"role": "assistant", "utterance": "A"}]},
        {"text": "eta oin", "input_ids": [990, 991, 992], "labels": [-100, 991, 992]},
    ],
)
def test_what_would_be_misread_is_refused(counted, record):
    with pytest.raises(logitsurgery.SurgeryError, match=r"line 1.*--field"):
        counted(record)


def test_empty_replies_are_an_error(saved, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"choices": [{"message": {"content": None}}]}] * 48)
    with pytest.raises(logitsurgery.SurgeryError, match="48 replies are empty"):
        logitsurgery.build_keepset(saved(), corpus=path, size=400, output=tmp_path / "k.json")


def test_the_summary_shows_the_first_text(cli, saved, tmp_path):
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"output": json.dumps(RUSSIAN)}, {"output": "later"}])
    assert "a.jsonl: 'Добрый день" in cli("build-keepset", saved(), "--corpus", "a.jsonl", "--size", 400).stdout


def test_a_token_past_vocab_size_is_passed_over(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<picture>"])
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "a<picture>b"}, [{**USER, "content": "<picture>"}, REPLY]])
    corpus = Corpus(path, Vocabulary(tokenizer, tiny.TOKENS))
    documents = list(corpus.documents(corpus.sources[0]))
    assert [tokenizer.decode(one.counted_ids) for one in documents] == ["ab", f"A{END}"]
    assert max(documents[1].ids) < tiny.TOKENS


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
