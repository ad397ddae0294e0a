"""Record shapes -> samples. To recognise another shape, write a function and add it to `_SHAPES`."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from logitsurgery.surgery.corpus.messages import (
    BadRecord,
    Message,
    is_conversation,
    lower_keys,
    read_messages,
    read_tools,
    unpack,
)

_CONVERSATION = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_PROMPT = ("instruction", "prompt", "question", "query", "problem", "input", "inputs")
_ANSWER = ("output", "outputs", "response", "responses", "completion", "answer", "solution", "chosen", "targets")
_TEXT = ("text", "content", "document", "body", "code")
_IDS = ("input_ids", "token_ids", "ids", "tokens", "output_ids")
_OTHER = ("target_token_ids", "output_token_ids", "choices", "qas")
KNOWN_FIELDS = frozenset((*_CONVERSATION, *_PROMPT, *_ANSWER, *_TEXT, *_IDS, *_OTHER))


@dataclass(frozen=True)
class Sample:
    """Plain text, a conversation, or token ids."""

    text: str | None = None
    messages: list[Message] | None = None
    tools: list[dict[str, Any]] | None = None
    ids: list[int] | None = None
    counted: list[bool] | None = None  # of `ids`

    @cached_property
    def key(self) -> int:
        """A 63-bit hash of the content, the same on every machine and in every file format."""
        content = self.text or json.dumps([self.messages, self.ids], sort_keys=True, default=str)
        return int.from_bytes(hashlib.blake2b(content.encode(errors="replace"), digest_size=8).digest()) >> 1


Record = dict[str, Any]
_Found = tuple[list[Sample], list[str]]


class Reading(NamedTuple):
    samples: list[Sample]
    fields: list[str]  # The samples came from these.


def read_record(record: Any) -> Reading:
    return Reading(*_read_record(record))


def _read_record(record: Any) -> _Found:
    if isinstance(record, str):
        return [Sample(text=record)], []
    if isinstance(record, list):
        return _samples_of(record), []
    if not isinstance(record, dict):
        raise BadRecord(f"a record must be an object, a list or a string, not {record!r}")
    fields = lower_keys(record)
    for shape in _SHAPES:
        if reading := shape(fields):
            return reading
    if empty := KNOWN_FIELDS & {str(key).lower() for key, value in record.items() if value in (None, "", [])}:
        return [], sorted(empty)
    names = ", ".join(list(map(str, record))[:12]) or "none"
    raise BadRecord(f"no known record shape has these fields: {names}. Name the ones to read with --field")


def read_fields(record: Any, fields: Sequence[str]) -> Reading | None:
    """`--field`: dotted paths, which pass through lists. None if the record has none of them."""
    found = {field: values for field in fields if (values := list(_follow(record, field.lower())))}
    samples = [sample for values in found.values() for value in values for sample in _samples_of(value)]
    return Reading(samples, [field.lower() for field in found]) if found else None


def _follow(value: Any, path: str) -> Iterator[Any]:
    if not path:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _follow(item, path)
    elif isinstance(value, dict):
        for key, inner in value.items():
            name = str(key).strip().lower()
            if path == name or path.startswith(f"{name}."):
                yield from _follow(inner, path[len(name) + 1 :])


def _samples_of(value: Any) -> list[Sample]:
    if is_conversation(unpack(value)):
        return [Sample(messages=read_messages(unpack(value)))]
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        return [Sample(ids=value)]
    if isinstance(value, list):
        return [sample for item in value for sample in _samples_of(item)]
    return [] if value is None else [Sample(text=_as_text(value))]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _first(record: Record, keys: Sequence[str]) -> str | None:
    """The first of these fields that holds something."""
    return next((key for key in keys if record.get(key) not in (None, "", [])), None)


def _token_ids(record: Record) -> _Found | None:
    for context, target in (("context_token_ids", "target_token_ids"), ("prompt_token_ids", "output_token_ids")):
        if target in record:
            before, after = _id_list(record.get(context, []), context), _id_list(record[target], target)
            return [Sample(ids=before + after, counted=[False] * len(before) + [True] * len(after))], [context, target]
    for key in _IDS:
        ids = unpack(record.get(key))
        if isinstance(ids, list) and ids and not isinstance(ids[0], str):
            ids, counted, read = _id_list(ids, key), [True] * len(ids), [key]
            for mask, off in (("labels", -100), ("loss_mask", 0), ("attention_mask", 0)):
                if isinstance(flags := unpack(record.get(mask)), list) and len(flags) == len(ids):
                    counted = [on and flag != off for on, flag in zip(counted, flags, strict=True)]
                    read.append(mask)
            return [Sample(ids=ids, counted=counted)], read
    return None


def _id_list(value: Any, key: str) -> list[int]:
    value = unpack(value)
    if not isinstance(value, list) or any(type(token) is not int for token in value):
        raise BadRecord(f"{key} must be a list of whole numbers")
    return value


def _api_response(record: Record) -> _Found | None:
    """OpenAI's chat, completions and Responses APIs and Anthropic's, bare, in a batch, or logged with the request."""
    if _first(record, ("answer", "answerkey")):  # a multiple-choice question has choices too
        return None
    body, request, read = record, record, []
    for key in ("response", "result", "body", "message"):
        if isinstance(body.get(key), dict):
            body = lower_keys(body[key])
            read.append(key)
    for key in ("request", "body"):
        request = request[key] if isinstance(request.get(key), dict) else request
    replies: list[Any]
    choices = body.get("choices")
    if isinstance(choices, list) and choices and all(isinstance(c, dict) and "label" not in c for c in choices):
        replies, field = [choice.get("message") or choice.get("text") for choice in choices], "choices"
        replies = [{"role": "assistant", **(r if isinstance(r, dict) else {"content": r})} for r in replies if r]
    elif body.get("object") == "response" and isinstance(body.get("output"), list):
        items = [item for item in body["output"] if isinstance(item, dict)]
        parts = [part for item in items for part in item.get("content") or [item]]
        replies, field = [{"role": "assistant", "content": parts}], "output"
    elif body.get("role") == "assistant":
        replies, field = [body], "content"
    else:
        return None
    if not replies:
        return None
    asked = read_messages(request["messages"]) if is_conversation(request.get("messages")) else []
    tools = read_tools(request.get("tools"))
    samples = [Sample(messages=asked + read_messages([reply]), tools=tools) for reply in replies]
    return samples, [".".join([*read, field]), *(key for key in ("request", "messages") if asked and key in record)]


def _conversation(record: Record) -> _Found | None:
    key = _first(record, _CONVERSATION)
    if key is None or (isinstance(unpack(record[key]), str) and key != "messages"):
        return None
    return _exchange(record, read_messages(unpack(record[key])), [key])


def _question(record: Record) -> _Found | None:
    """Alpaca, prompt and completion, question and answer; or a prompt or an answer alone."""
    key = _first(record, _PROMPT)
    if not (key and _first(record, (*_ANSWER, "ground_truth"))) and _first(record, _TEXT):
        return None
    if key is None:
        return _exchange(record, [], []) if _first(record, _ANSWER) else None
    prompt, read = unpack(record[key]), [key]
    if isinstance(prompt, list) and prompt and is_conversation(prompt[0]):  # BFCL: a list of turns for each round
        prompt = [turn for turns in prompt for turn in turns]
    if is_conversation(prompt):
        return _exchange(record, read_messages(prompt), read)
    if key not in ("input", "inputs") and (extra := _first(record, ("input", "context"))):
        read.append(extra)
    return _exchange(record, [{"role": "user", "content": "\n\n".join(_as_text(record[name]) for name in read)}], read)


def _exchange(record: Record, messages: list[Message], read: list[str]) -> _Found:
    """Add the record's system prompt, tools and answers to `messages`. Each answer makes a sample."""
    if (
        isinstance(record.get("system"), str)
        and record["system"]
        and not (messages and messages[0]["role"] == "system")
    ):
        messages, read = [{"role": "system", "content": record["system"]}, *messages], [*read, "system"]
    tools = None
    if tools_key := _first(record, ("tools", "functions", "function")):
        tools, read = read_tools(record[tools_key]), [*read, tools_key]
    key = _first(record, (*_ANSWER, "ground_truth"))
    if key is None or (messages and messages[-1]["role"] == "assistant"):
        return [Sample(messages=messages, tools=tools)], read
    answer = record[key]
    if is_conversation(unpack(answer)):
        replies = read_messages(unpack(answer))
        endings = [replies]
        messages = [] if replies[0]["role"] != "assistant" else messages  # the answer repeats the whole conversation
    elif key == "ground_truth" and tools and isinstance(answer, list) and all(isinstance(a, dict) for a in answer):
        calls = [
            {"name": name, "arguments": _accepted(arguments)} for call in answer for name, arguments in call.items()
        ]
        endings = [read_messages([{"role": "assistant", "tool_calls": calls}])]
    else:
        several = isinstance(answer, list) and all(isinstance(item, str) for item in answer)
        endings = [[{"role": "assistant", "content": _as_text(item)}] for item in (answer if several else [answer])]
    return [Sample(messages=messages + ending, tools=tools) for ending in endings], [*read, key]


def _accepted(arguments: Any) -> Any:
    """BFCL lists each argument's accepted values. Take the first."""
    if not isinstance(arguments, dict):
        return arguments
    return {name: values[0] if isinstance(values, list) and values else values for name, values in arguments.items()}


def _instances(record: Record) -> _Found | None:
    """Self-Instruct: one instruction with several inputs and outputs."""
    instances = record.get("instances")
    if not (_first(record, ("instruction",)) and isinstance(instances, list)):
        return None
    merged = ({"instruction": record["instruction"], **lower_keys(one)} for one in instances if isinstance(one, dict))
    return [sample for one in merged for sample in read_record(one)[0]], ["instruction", "instances"]


def _passage(record: Record) -> _Found | None:
    """SQuAD: a passage with its questions and answers, as one text."""
    if not (isinstance(record.get("context"), str) and isinstance(record.get("qas"), list)):
        return None
    lines = [line for path in ("qas.question", "qas.answer", "qas.answers.text") for line in _follow(record, path)]
    return [Sample(text="\n".join(map(_as_text, [record["context"], *lines])))], ["context", "qas"]


def _text(record: Record) -> _Found | None:
    key = _first(record, _TEXT)
    if key and isinstance(record[key], bool | int | float):
        raise BadRecord(f"{key} holds {record[key]!r}, which is no text")
    return (_samples_of(record[key]), [key]) if key else None


_SHAPES: tuple[Callable[[Record], _Found | None], ...] = (
    _token_ids,
    _api_response,
    _conversation,
    _instances,
    _passage,
    _question,
    _text,
)
