"""Joins the chunks of a streamed reply: OpenAI's, Anthropic's, Gemini's and Ollama's."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from logitsurgery.surgery.corpus.embedded import unpack
from logitsurgery.surgery.corpus.records import Records, Unreadable

EVENT_STREAM = re.compile(r"\s*((event|id|retry|):.*\r?\n\s*)*data: ?\{")
_OPEN_REPLIES = 1024  # If more replies have not ended, the oldest is taken to have.
_ENDS = ("message_stop", "response.completed", "response.incomplete")
_OTHER_EVENTS = re.compile(r"ping|message_(start|delta|stop)|content_block_\w+|response\.[\w.]+")


@dataclass(frozen=True)
class _Delta:
    reply: tuple[Any, ...]  # The deltas of one reply share this.
    is_last: bool = False
    content: Any = None
    reasoning: Any = None
    calls: Iterable[tuple[Any, Any, Any]] = ()  # Each is a tool call's index, its name, and a piece of its arguments.


@dataclass
class _Reply:
    line: int
    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: dict[Any, dict[str, Any]] = field(default_factory=dict)

    def add(self, delta: _Delta) -> None:
        self.content += [delta.content] if isinstance(delta.content, str) else []
        self.reasoning += [delta.reasoning] if isinstance(delta.reasoning, str) else []
        for index, name, arguments in delta.calls:
            call = self.calls.setdefault(len(self.calls) if index is None else index, {"name": "", "arguments": ""})
            call["name"] = call["name"] or name
            call["arguments"] = arguments if isinstance(arguments, dict) else call["arguments"] + (arguments or "")

    def as_response(self) -> dict[str, Any]:
        message = {"content": "".join(self.content), "reasoning_content": "".join(self.reasoning)}
        return {"object": "chat.completion", "choices": [{"delta": {**message, "tool_calls": [*self.calls.values()]}}]}


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[dict[str, Any]]:
    return list(map(_object, value)) if isinstance(value, list) else []


def _of_message(reply: tuple[Any, ...], message: dict[str, Any], is_last: Any) -> _Delta:
    functions = [(call.get("index"), _object(call.get("function"))) for call in _objects(message.get("tool_calls"))]
    calls = [(index, function.get("name"), function.get("arguments")) for index, function in functions]
    reasoning = message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")
    return _Delta(reply, bool(is_last), message.get("content", message.get("response")), reasoning, calls)


def _of_typed_event(event: dict[str, Any], kind: str) -> _Delta:
    """Anthropic's Messages, and OpenAI's Responses."""
    delta, index = event.get("delta"), event.get("index", event.get("output_index"))
    begun = _object(event.get("content_block") or (event.get("item") if kind.endswith(".added") else None))
    if "name" in begun:
        return _Delta((), calls=[(index, begun["name"], "")])
    if "function_call_arguments.delta" in kind or "partial_json" in _object(delta):
        return _Delta((), calls=[(index, None, _object(delta).get("partial_json", delta))])
    if isinstance(delta, str):
        return (
            _Delta((), reasoning=delta)
            if "reasoning" in kind
            else _Delta((), content=delta if "text" in kind else None)
        )
    return _Delta((), kind in _ENDS, _object(delta).get("text"), _object(delta).get("thinking"))


def _deltas_of(
    event: Any, is_streamed: bool, is_open: Callable[[tuple[Any, ...]], bool] = lambda _: False
) -> list[_Delta] | None:
    """None for anything that is no chunk. A whole response looks like some chunks, unless `is_streamed` is known."""
    if not isinstance(event, dict):
        return None
    choices, kind, id = _objects(event.get("choices")), event.get("type"), str(event.get("id"))
    if event.get("object") == "chat.completion.chunk" or any(isinstance(one.get("delta"), dict) for one in choices):
        return [
            _of_message((id, str(one.get("index"))), _object(one.get("delta")), one.get("finish_reason"))
            for one in choices
        ]
    if isinstance(kind, str) and _OTHER_EVENTS.fullmatch(kind):
        return [_of_typed_event(event, kind)]
    if "model" in event and (
        event.get("done") is False or (event.get("done") and (is_open(("ollama",)) or is_streamed))
    ):
        return [_of_message(("ollama",), _object(event.get("message")) or event, event["done"])]
    is_unfinished = event.get("object") == "text_completion" and any(
        one.get("finish_reason", "") is None for one in choices
    )
    if choices and (is_streamed or is_unfinished or is_open((id, str(choices[0].get("index"))))):
        return [_Delta((id, str(one.get("index"))), bool(one.get("finish_reason")), one.get("text")) for one in choices]
    if is_streamed and (candidates := _objects(event.get("candidates"))):
        parts = _objects(_object(candidates[0].get("content")).get("parts"))
        texts = [
            _Delta((), reasoning=one.get("text")) if one.get("thought") else _Delta((), content=one.get("text"))
            for one in parts
        ]
        return [*texts, _Delta((), bool(candidates[0].get("finishReason")))]
    return None


def _deltas_of_record(record: Any, is_streamed: bool, replies: dict[tuple[Any, ...], _Reply]) -> list[_Delta] | None:
    """A log may wrap each chunk. The wrapper's request id then tells the replies apart."""
    wrapper = _object(record)
    request = str(wrapper.get("request_id"))
    for event in (record, *map(wrapper.get, ("chunk", "data", "event", "response"))):
        deltas = _deltas_of(event, is_streamed, lambda reply: (request, *reply) in replies)
        if deltas is not None:
            return [replace(delta, reply=(request, *delta.reply)) for delta in deltas]
    return None


def with_streams_joined(records: Records, is_streamed: bool = False) -> Records:
    """Each reply's chunks become one response, though other replies' chunks lie between them. Other records pass."""
    replies: dict[tuple[Any, ...], _Reply] = {}
    for line, record in records:
        deltas = _deltas_of_record(record, is_streamed, replies)
        if deltas is None:
            is_unknown = is_streamed and isinstance(record, dict) and record.keys().isdisjoint(("choices", "error"))
            yield line, Unreadable("this is an event of a stream in no known form") if is_unknown else record
        for delta in deltas or ():
            replies.setdefault(delta.reply, _Reply(line)).add(delta)
            if delta.is_last or len(replies) > _OPEN_REPLIES:
                reply = replies.pop(delta.reply if delta.is_last else next(iter(replies)))
                yield reply.line, reply.as_response()
    yield from ((reply.line, reply.as_response()) for reply in replies.values())


def event_data(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The JSON of each server-sent event, after its line number."""
    for number, line in enumerate(lines, 1):
        if line.startswith("data:") and line[5:].strip() not in ("[DONE]", ""):
            yield number, line[5:]


def joined(value: Any) -> Any:
    """The responses in the body of a stream, or in a list of chunks. Any other value is returned as it is."""
    if isinstance(value, str) and EVENT_STREAM.match(value):
        events = [unpack(data) for _, data in event_data(value.split("\n"))]
    elif isinstance(value, str) and "}\n{" in value and _deltas_of(unpack(value.partition("\n")[0]), False):
        events = [unpack(line) for line in value.split("\n") if line.strip()]
    elif isinstance(value, list) and any(_deltas_of(unpack(one), False) is not None for one in value[:2]):
        events = list(map(unpack, value))
    else:
        return value
    responses = [record for _, record in with_streams_joined(enumerate(events), True) if "choices" in _object(record)]
    return responses or value
