"""A log gives the model's replies, or a refusal that names the cause. Its framing is never counted."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitsurgery import SurgeryError
from logitsurgery.surgery.corpus.corpus import Corpus
from logitsurgery.surgery.corpus.framing import framing_in
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.corpus.streams import with_streams_joined
from tests import tiny

REPLIES = [text.strip() for text in tiny.sentences(6, 5)]


def counted(path, vocabulary, **options):
    corpus = Corpus(path, vocabulary, options=ReadOptions(**options))
    texts = [vocabulary.text(*one.counted_ids) for one in corpus.documents(corpus.sources[0])]
    return [text.removesuffix("<|im_end|>") for text in texts]


def parts(reply):
    return [reply[start : start + 7] for start in range(0, len(reply), 7)]


def openai_chunks(reply, name="chatcmpl-1"):
    choices = [{"index": 0, "delta": {"content": part}, "finish_reason": None} for part in parts(reply)]
    choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
    return [{"id": name, "object": "chat.completion.chunk", "choices": [choice]} for choice in choices]


def anthropic_chunks(reply):
    deltas = [{"type": "text_delta", "text": part} for part in parts(reply)]
    return [
        {"type": "message_start", "message": {"role": "assistant", "content": []}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "message_stop"},
    ]


def ollama_chunks(reply):
    pieces = [*((part, False) for part in parts(reply)), ("", True)]
    return [{"model": "m", "message": {"role": "assistant", "content": part}, "done": done} for part, done in pieces]


def as_events(chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


@pytest.mark.parametrize("chunks_of", [openai_chunks, anthropic_chunks, ollama_chunks])
@pytest.mark.parametrize("form", ["events", "a chunk a line", "events in a field", "a list in a field"])
def test_a_streamed_reply_is_joined(vocabulary, tmp_path, chunks_of, form):
    path, streams = tmp_path / "log.jsonl", [chunks_of(reply) for reply in REPLIES]
    if form == "events":
        path = tmp_path / "log.txt"
        path.write_text("".join(map(as_events, streams)))
    elif form == "a chunk a line":
        tiny.write_jsonl(path, [chunk for stream in streams for chunk in stream])
    else:
        bodies = map(as_events, streams) if form == "events in a field" else streams
        tiny.write_jsonl(path, [{"prompt": "Say it.", "response": body} for body in bodies])
    assert counted(path, vocabulary) == REPLIES


@given(st.lists(st.text(min_size=1, max_size=40), min_size=1, max_size=5), st.randoms())
def test_the_chunks_of_several_replies_may_lie_among_each_other(replies, random):
    streams = [openai_chunks(reply, f"chatcmpl-{index}") for index, reply in enumerate(replies)]
    turns = [stream for stream in streams for _ in stream]
    random.shuffle(turns)
    joined = with_streams_joined(enumerate(stream.pop(0) for stream in turns))
    assert sorted(record["choices"][0]["delta"]["content"] for _, record in joined) == sorted(replies)


FRAMED = {
    "serialized messages": lambda reply: f"[AIMessage(content={reply!r}, additional_kwargs={{}})]",
    "the events of a stream": lambda reply: "".join(
        f'event: token\ndata: {{"t": "{part}"}}\n' for part in parts(reply)
    ),
    "API responses": lambda reply: f"Result(words={reply!r}, finish_reason='stop')",
    "the ids of requests": lambda reply: f"chatcmpl-{len(reply):024x}",
    "token ids written out as text": lambda reply: " ".join(str(1000 + ord(letter)) for letter in reply * 3),
}


@pytest.mark.parametrize("kind", FRAMED)
def test_framing_of_an_unknown_shape_stops_the_count(vocabulary, tmp_path, kind):
    texts = [FRAMED[kind](reply) for reply in REPLIES]
    path = tiny.write_jsonl(tmp_path / "log.jsonl", [{"logged": text} for text in texts])
    for skips in (False, True):
        with pytest.raises(SurgeryError, match=kind):
            counted(path, vocabulary, fields=("logged",), skip_bad_records=skips)
    assert counted(path, vocabulary, fields=("logged",), allow_framing=True) == texts


def test_json_answers_and_a_quoted_message_still_count(vocabulary, tmp_path):
    answers = [
        '{"name": "get_weather", "arguments": {"city": "Oslo", "days": [1, 2, 3]}}',
        '{"name": "Ada", "role": "assistant professor"}',
        "delta = abs(a - b) / max(a, b)",
        '{"employee": "Ada", "role": "engineer", "from": "London"}',
        'Send this:\n```json\n{"role": "user", "content": "Hi"}\n```\nThe server then answers with its own message.',
    ]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Go on.", "completion": text} for text in answers])
    assert counted(path, vocabulary) == answers and not any(map(framing_in, answers))


@pytest.mark.parametrize(
    "response", [{"response": "Hi", "done_reason": "stop"}, {"content": "Hi", "tokens_predicted": 1, "stop": True}]
)
def test_a_response_of_an_unknown_server_is_not_taken_for_an_answer(vocabulary, tmp_path, response):
    with pytest.raises(SurgeryError, match="API responses"):
        counted(tiny.write_jsonl(tmp_path / "log.jsonl", [{"prompt": "Say it.", "response": response}]), vocabulary)


def test_a_gateways_rows(vocabulary, tmp_path):
    question, begun = {"role": "user", "content": "Say it."}, {"role": "assistant", "content": "Well"}
    first, second = (anthropic_chunks(reply) for reply in REPLIES[:2])
    rows = [
        {"messages": [question], "status": 502, "response": "<html>Bad Gateway</html>"},
        {"messages": [question], "response": list(map(json.dumps, openai_chunks(REPLIES[2])))},
        {"messages": [question, begun], "response": {"object": "chat.completion", "choices": [{"text": REPLIES[3]}]}},
        *({"request_id": "a", "event": event} for event in first[:2]),
        *({"request_id": "b", "event": event} for event in second),
        *({"request_id": "a", "event": event} for event in first[2:]),
    ]
    found = "\n".join(counted(tiny.write_jsonl(tmp_path / "log.jsonl", rows), vocabulary))
    assert all(found.count(reply) == 1 for reply in REPLIES[:4]) and "Gateway" not in found


def test_build_keepset_shows_what_it_counted_from_each_source(cli, saved, tmp_path):
    for name in ("first", "second"):
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"opening of the {name}"}])
    output = cli("build-keepset", saved(), "--corpus", "first.jsonl", "--corpus", "second.jsonl", "--size", 400).stdout
    assert "opening of the first" in output and "opening of the second" in output
