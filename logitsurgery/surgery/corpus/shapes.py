"""Turns a record into samples, by its shape. To recognise another shape, write a function and add it to `_SHAPES`."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from logitsurgery.surgery.corpus.embedded import as_written, unpack
from logitsurgery.surgery.corpus.envelopes import (
    Conversation,
    has_other_words,
    is_failure,
    is_from_a_server,
    open_answer,
    open_envelopes,
    read_conversation,
    replies_of_response,
)
from logitsurgery.surgery.corpus.messages import (
    REASONING_KEYS,
    BadRecord,
    Tools,
    first_filled,
    is_absent,
    is_message,
    lower_keys,
    read_message,
    read_reply,
    read_tools,
)
from logitsurgery.surgery.corpus.streams import joined

# Where a record has several fields of one kind, the first in these lists is read.
_CONVERSATION = ("messages", "conversations", "conversation", "contents", "chat", "dialog", "dialogue")
_PROMPT = ("instruction", "prompt", "question", "query", "problem", "input", "inputs")
_ANSWER = (
    *("output", "outputs", "response", "responses", "completion", "generated_text", "generation", "generations"),
    *("solution", "answer", "answers", "chosen", "preferred_output", "targets", "ground_truth"),
)
_OWN_TEXT = ("completion", "generated_text", "generation", "solution", "answer", "answers", "targets")
_TEXT = ("text", "content", "document", "body", "code")
_IDS = ("input_ids", "token_ids", "ids", "tokens", "output_ids")
_OTHER = ("target_token_ids", "output_token_ids", "choices", "candidates", "qas")
PROMPT_FIELDS = frozenset((*_PROMPT, "system", "context", "request", "tools", "functions"))
KNOWN_FIELDS = frozenset((*_CONVERSATION, *_PROMPT, *_ANSWER, *_TEXT, *_IDS, *_OTHER))

Record = dict[str, Any]


@dataclass(frozen=True)
class Sample:
    """Plain text, a conversation, or token ids."""

    text: str | None = None
    messages: Conversation | None = None
    tools: Tools = None
    ids: list[int] | None = None
    counted: list[bool] | None = None  # For each of `ids`, whether the model wrote it.
    spelling: str | None = None  # The text that the record says `ids` stand for.

    @cached_property
    def key(self) -> int:
        """A 63-bit hash of the content, the same on every machine and in every file format."""
        content = self.text or json.dumps([self.messages, self.ids], sort_keys=True, default=str)
        return int.from_bytes(hashlib.blake2b(content.encode(errors="replace"), digest_size=8).digest()) >> 1


@dataclass(frozen=True)
class Reading:
    samples: list[Sample]
    fields: list[str]  # The samples came from these.
    failed: bool = False  # The record is of a request that failed, so it has no reply.


def read_record(record: Any) -> Reading:
    if isinstance(record, str):
        return Reading([Sample(text=record)], [])
    if isinstance(record, list):
        return Reading(_samples_of(record), [])
    if not isinstance(record, dict):
        raise BadRecord(f"a record must be an object, a list or a string, not {record!r}")
    fields = lower_keys(record)
    for shape in _SHAPES:
        reading = shape(fields)
        if reading:
            return reading
    empty = KNOWN_FIELDS & {str(key).lower() for key, value in record.items() if is_absent(value) or value in ("", [])}
    if empty:
        return Reading([], sorted(empty), failed=bool(fields.get("error")))
    names = ", ".join(list(map(str, record))[:12]) or "none"
    raise BadRecord(f"no known record shape has these fields: {names}. Name the ones to read with --field")


def read_fields(record: Any, fields: Sequence[str]) -> Reading | None:
    """`--field`: dotted paths, which pass through lists and JSON strings. None if the record has none of them."""
    found = {field.lower(): list(_follow(record, field.lower())) for field in fields}
    present = [field for field, values in found.items() if values]
    samples = [sample for field in present for value in found[field] for sample in _samples_of(value)]
    return Reading(samples, present) if present else None


def _follow(value: Any, path: str) -> Iterator[Any]:
    if not path:
        yield value
        return
    value = unpack(value)
    if isinstance(value, list):
        for item in value:
            yield from _follow(item, path)
    elif isinstance(value, dict):
        for key, inner in value.items():
            name = str(key).strip().lower()
            if path == name or path.startswith(f"{name}."):
                yield from _follow(inner, path[len(name) + 1 :])


def _samples_of(value: Any) -> list[Sample]:
    """A value of which nothing is known but that it is to be read."""
    value = joined(value)
    if is_absent(value) or is_failure(value):
        return []
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        return [Sample(ids=value)]
    if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() >= {"role", "content"}:
        return [Sample(messages=read_conversation(value))]
    is_json_text = isinstance(value, str) and has_other_words(value) and not is_from_a_server(value)
    conversations = [] if is_json_text else open_envelopes(value)
    if isinstance(value, list) and not (conversations and isinstance(value[0], dict)):
        return [sample for item in value for sample in _samples_of(item)]
    if conversations:
        return [Sample(messages=conversation) for conversation in _joined([], conversations)]
    return [Sample(text=as_written(value))]


def _joined(prompt: Conversation, found: list[Conversation]) -> list[Conversation]:
    """Put each reply after the prompt that it answers, which may be among `found` too."""
    joined, last_reply = [], None
    for conversation in found:
        if all(message["role"] != "assistant" for message in conversation):
            prompt = conversation
        elif conversation[0]["role"] == "assistant":
            if conversation != [last_reply]:  # An agent's log may give the whole conversation, and its end again.
                joined.append(prompt + conversation)
        elif conversation[-1]["role"] == "assistant":
            joined.append(conversation)  # The conversation repeats the prompt.
            last_reply = conversation[-1]
        else:
            prompt = conversation
    return joined or [prompt]


def _token_ids(record: Record) -> Reading | None:
    for context, target in (("context_token_ids", "target_token_ids"), ("prompt_token_ids", "output_token_ids")):
        if target in record:
            before, after = _id_list(record.get(context, []), context), _id_list(record[target], target)
            counted = [False] * len(before) + [True] * len(after)
            return Reading([Sample(ids=before + after, counted=counted)], [context, target])
    for key in _IDS:
        ids = unpack(record.get(key))
        if isinstance(ids, list) and ids and not isinstance(ids[0], str):
            return _masked_ids(record, key)
    return None


def _masked_ids(record: Record, key: str) -> Reading | None:
    """Ids may be another tokenizer's, so the record's own words come first, unless a mask says which ids count."""
    ids = unpack(record[key])
    counted, read = [True] * len(ids), [key]
    for mask, off in (("labels", -100), ("loss_mask", 0), ("attention_mask", 0)):
        flags = unpack(record.get(mask))
        if isinstance(flags, list) and len(flags) == len(ids):
            counted = [on and flag != off for on, flag in zip(counted, flags, strict=True)]
            read.append(mask)
    text_key = first_filled(record, _TEXT)
    if first_filled(record, (*_CONVERSATION, *_ANSWER)) or (text_key and all(counted)):
        return None
    spelling = as_written(record[text_key]) if text_key else None
    return Reading([Sample(ids=_id_list(ids, key), counted=counted, spelling=spelling)], read)


def _id_list(value: Any, key: str) -> list[int]:
    value = unpack(value)
    if not isinstance(value, list) or any(type(token) is not int for token in value):
        raise BadRecord(f"{key} must be a list of whole numbers")
    return value


def _response(record: Record) -> Reading | None:
    """The record is itself an API response or a message."""
    is_quiz = first_filled(record, ("answer", "answerkey"))
    response = None if is_quiz else replies_of_response(record, lenient=True)
    if response:
        field, replies = response
    elif is_message(record) and not first_filled(record, (*_CONVERSATION, *_ANSWER)):
        field, replies = first_filled(record, ("text", "value")) or "content", read_conversation([record])
    else:
        return None
    key = first_filled(record, ("messages", "request"))
    prompt = _joined([], open_envelopes(record[key]))[0] if key else []
    samples = [Sample(messages=[*prompt, reply], tools=_tools(record)[0]) for reply in replies]
    return Reading(samples, [field, key] if key and prompt else [field])


def _conversation(record: Record) -> Reading | None:
    key = first_filled(record, _CONVERSATION)
    if key is None:
        return None
    # A list called `contents` may as well be a table of contents, so it has to hold real messages.
    if key == "messages" or (key != "contents" and isinstance(unpack(record[key]), list)):
        return _exchange(record, read_conversation(record[key]), [key])
    found = open_envelopes(record[key])
    return _exchange(record, _joined([], found)[0], [key]) if found else None


def _question(record: Record) -> Reading | None:
    """A prompt and its answer, under any of their usual names; or either one alone."""
    key, answer_key = first_filled(record, _PROMPT), first_filled(record, _ANSWER)
    has_reply = answer_key and (key or open_envelopes(record[answer_key]))
    if first_filled(record, _TEXT) and not has_reply:
        return None
    if key is None:
        return _exchange(record, *_logged_prompt(record)) if answer_key else None
    found = open_envelopes(record[key])
    if found:  # BFCL has a list of turns for each round.
        return _exchange(record, [message for conversation in found for message in conversation], [key])
    extra = None if key in ("input", "inputs") else first_filled(record, ("input", "context"))
    read = [key, extra] if extra else [key]
    question = "\n\n".join(as_written(record[name]) for name in read)
    return _exchange(record, [{"role": "user", "content": question}], read)


def _logged_prompt(record: Record) -> tuple[Conversation, list[str]]:
    """The conversation of a request that was logged beside its response, and its field."""
    key = first_filled(record, ("request", "body"))
    found = open_envelopes(record[key]) if key else []
    return (found[0], [key]) if key and found else ([], [])


def _tools(record: Record) -> tuple[Tools, list[str]]:
    for path in ("tools", "functions", "function", "request.tools", "request.body.tools", "body.tools"):
        for value in _follow(record, path):
            if value:
                return read_tools(value), [path]
    return None, []


def _exchange(record: Record, prompt: Conversation, read: list[str]) -> Reading:
    """Add the record's system prompt, tools and answers to `prompt`. Each answer makes a sample."""
    system = record.get("system")
    if system and isinstance(system, str) and not (prompt and prompt[0]["role"] == "system"):
        prompt, read = [{"role": "system", "content": system}, *prompt], [*read, "system"]
    tools, tool_fields = _tools(record)
    read = read + tool_fields
    is_answered = bool(prompt) and prompt[-1]["role"] == "assistant" and not _is_prefilled(record, prompt)
    key = None if is_answered else first_filled(record, _ANSWER) or _key_of_reply(record, read)
    if key is None:
        return Reading([Sample(messages=prompt, tools=tools)], read)
    statuses = (record.get("status"), record.get("status_code"))
    is_error = is_failure(record[key]) and not _is_own_text(key, record[key])
    if is_error or any(type(status) is int and 400 <= status < 600 for status in statuses):
        return Reading([Sample(messages=prompt, tools=tools)], [*read, key], failed=True)
    answers = _answers(key, record[key], prompt, tools)
    reasoning_key = first_filled(record, REASONING_KEYS)
    if reasoning_key and isinstance(record[reasoning_key], str) and len(answers) == 1:
        *earlier, reply = answers[0]
        answers, read = [[*earlier, {"reasoning_content": record[reasoning_key], **reply}]], [*read, reasoning_key]
    return Reading([Sample(messages=one, tools=tools) for one in _joined(prompt, answers)], [*read, key])


def _is_prefilled(record: Record, prompt: Conversation) -> bool:
    """Whether the assistant's last turn only begins a reply, which the record's API response holds."""
    response = unpack(record.get("response"))
    found = replies_of_response(lower_keys(response)) if isinstance(response, dict) else None
    return found is not None and all(reply["content"] != prompt[-1]["content"] for reply in found[1])


def _key_of_reply(record: Record, read: list[str]) -> str | None:
    """The first field, of any name, whose envelope ends with the assistant's turn."""
    for key, value in record.items():
        if key not in read and any(found[-1]["role"] == "assistant" for found in open_envelopes({key: value}) if found):
            return key
    return None


def _answers(key: str, value: Any, prompt: Conversation, tools: Tools) -> list[Conversation]:
    value = joined(value)
    is_list = isinstance(value, list)
    if key == "ground_truth" and tools and is_list and all(isinstance(call, dict) for call in value):
        calls = [{"name": name, "arguments": _accepted(given)} for call in value for name, given in call.items()]
        return [[read_message({"role": "assistant", "tool_calls": calls})]]
    if key == "answers":  # SQuAD gives each answer with its place in the passage, once for each person who gave it.
        spans = [text for found in _follow(value, "text") for text in (found if isinstance(found, list) else [found])]
        if spans or list(_follow(value, "answer_start")):
            return [[read_reply(text)] for text in dict.fromkeys(map(as_written, spans))]
    if is_list and all(isinstance(item, str) for item in value):
        return [answer for item in value for answer in _answers(key, item, prompt, tools)]
    found = [] if _is_own_text(key, value) else open_answer(value, prompt)
    return found or [[{"role": "assistant", "content": as_written(value)}]]


def _is_own_text(key: str, value: Any) -> bool:
    """Whether a value is JSON in a field that data sets keep for the model's own text, and no server's response."""
    return key in _OWN_TEXT and isinstance(value, str) and unpack(value) is not value and not is_from_a_server(value)


def _accepted(arguments: Any) -> Any:
    """BFCL lists each argument's accepted values. Take the first."""
    if not isinstance(arguments, dict):
        return arguments
    return {name: values[0] if isinstance(values, list) and values else values for name, values in arguments.items()}


def _instances(record: Record) -> Reading | None:
    """Self-Instruct: one instruction with several inputs and outputs."""
    instances = record.get("instances")
    if not (record.get("instruction") and isinstance(instances, list)):
        return None
    merged = ({"instruction": record["instruction"], **lower_keys(one)} for one in instances if isinstance(one, dict))
    return Reading([sample for one in merged for sample in read_record(one).samples], ["instruction", "instances"])


def _passage(record: Record) -> Reading | None:
    """SQuAD: a passage with its questions and answers, as one text."""
    if not (isinstance(record.get("context"), str) and isinstance(record.get("qas"), list)):
        return None
    lines = [line for path in ("qas.question", "qas.answer", "qas.answers.text") for line in _follow(record, path)]
    return Reading([Sample(text="\n".join(map(as_written, [record["context"], *lines])))], ["context", "qas"])


def _text(record: Record) -> Reading | None:
    key = first_filled(record, _TEXT)
    if key is None:
        return None
    if isinstance(record[key], bool | int | float):
        raise BadRecord(f"{key} holds {record[key]!r}, which is no text")
    return Reading(_samples_of(record[key]), [key])


def _any_envelope(record: Record) -> Reading | None:
    """No field has a known name, but some hold envelopes."""
    found = {key: open_envelopes({key: value}) for key, value in record.items()}
    read = [key for key, conversations in found.items() if conversations]
    if not read:
        return Reading([], [], failed=True) if any(map(is_failure, [record, *record.values()])) else None
    tools = _tools(record)[0]
    conversations = _joined([], [conversation for key in read for conversation in found[key]])
    return Reading([Sample(messages=one, tools=tools) for one in conversations], read)


_SHAPES: tuple[Callable[[Record], Reading | None], ...] = (
    _token_ids,
    _response,
    _conversation,
    _instances,
    _passage,
    _question,
    _text,
    _any_envelope,
)
