"""Opens envelopes. An envelope is a message, a list of messages or an API response: it holds a reply, but is none.

It is found at any depth, as an object or as JSON in a string. But a model can write JSON of that shape too, so where an
answer is expected, an envelope is opened only if something shows that a program made it.
"""

import re
from collections.abc import Iterator
from typing import Any

from logitsurgery.surgery.corpus.embedded import unpack
from logitsurgery.surgery.corpus.messages import (
    BODY_KEYS,
    CALL_PARTS,
    OTHER_KEYS,
    Message,
    first_filled,
    is_conversation,
    is_message,
    lower_keys,
    read_message,
    read_messages,
    read_reply,
)
from logitsurgery.surgery.corpus.streams import joined

Conversation = list[Message]

_TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):(?: |\Z)")
_NOT_OPENED = re.compile(r"rejected|non_preferred")  # Preference data holds the worse answer under such a key.
_REPLY_KEYS = ("message", "delta", "content", "text")
# One of these tells a generated text from any other object with a `text`.
_GENERATION_KEYS = frozenset(("finish_reason", "finishreason", "stop_reason", "token_ids", "generation_info"))
_SERVER_KEYS = frozenset(
    [
        "token_ids",
        "generation_info",
        "usagemetadata",
        "eval_count",
        "system_fingerprint",
        "response_metadata",
        "additional_kwargs",
    ]
)
_STOP_KEYS = frozenset(("finish_reason", "finishreason", "stop_reason", "stopreason", "done_reason"))
_WORDS = re.compile(r"[^\W\d]\S*\s+\S*[^\W\d]")  # Two words, so not a label or a date in figures.
_ENVELOPE_KEYS = frozenset((*BODY_KEYS, *OTHER_KEYS, "model", "created_at", "timestamp", "tools", "annotations"))
_PART_TYPES = ("text", "output_text", "thinking", "reasoning", *CALL_PARTS)


def open_envelopes(value: Any) -> list[Conversation]:
    """Every conversation in a value, in order. A lone message or reply is a conversation of one."""
    return [[_innermost(message) for message in conversation] for conversation in _conversations(value)]


def open_answer(value: Any, prompt: Conversation) -> list[Conversation]:
    """The same, for a value in the place of the answer to `prompt`. It is empty if the value is itself the answer."""
    parts = unpack(value)
    if isinstance(parts, list) and parts and all(map(_is_part, parts)):
        is_written = parts is not value and any(has_other_words(part) for part in parts if part["type"] == "text")
        return [] if is_written else [[read_reply(parts)]]
    found = open_envelopes(value)
    if not found or is_from_a_server(value):
        return found
    turns = [turn for conversation in found for turn in conversation]
    asked = [turn["content"].strip() for turn in prompt if turn["role"] == "user"]
    questions = [turn["content"].strip() for turn in turns if turn["role"] == "user"]
    is_other_dialogue = asked and questions and not any(_is_same_question(asked[-1], one) for one in questions)
    has_reply = any(turn["role"] == "assistant" for turn in turns)
    return found if has_reply and not is_other_dialogue and not has_other_words(value) else []


def _is_same_question(prompt: str, question: str) -> bool:
    """Either may have more around it, such as a template or the record's `input`."""
    return prompt.partition("\n")[0].strip() in question or question in prompt


def is_from_a_server(stored: Any) -> bool:
    """Whether a value holds, at any depth, a field that only an API or a chat library writes.

    A model's own JSON may name a reason to stop too, so that counts only with no other text beside it.
    """
    value = unpack(stored)
    if joined(value) is not value:  # It is a stream.
        return True
    if not isinstance(value, dict):
        return isinstance(value, list) and any(map(is_from_a_server, value))
    fields = {str(key).lower(): inner for key, inner in value.items()}
    return (
        str(fields.get("object")).startswith(("chat.completion", "text_completion", "response"))
        or not _SERVER_KEYS.isdisjoint(fields)
        or (isinstance(fields.get("usage"), dict) and any("token" in str(key).lower() for key in fields["usage"]))
        or (not _STOP_KEYS.isdisjoint(fields) and not has_other_words(value))
        or any(map(is_from_a_server, value.values()))
    )


def has_other_words(stored: Any, is_written: bool = False) -> bool:
    """Whether opening a value would lose text beside its messages. In an object, one word is taken for a label."""
    value = unpack(stored)
    is_written = is_written or value is not stored
    if isinstance(value, dict):
        others = (inner for key, inner in lower_keys(value).items() if key not in _ENVELOPE_KEYS)
        inside = [inner for key, inner in lower_keys(value).items() if key in _ENVELOPE_KEYS and not is_message(value)]
        nested = (inner for inner in inside if not isinstance(unpack(inner), str))
        return any(has_other_words(inner, is_written) for inner in (*others, *nested))
    if isinstance(value, list):
        return any(has_other_words(inner, is_written) for inner in value)
    if not isinstance(value, str) or _TRANSCRIPT_TURN.match(value):
        return False
    return bool(value.strip() if is_written else _WORDS.search(value[:1000]))


def read_conversation(value: Any) -> Conversation:
    """A value that is known to be one conversation, so that anything else in it is an error."""
    turns = unpack(value)
    if isinstance(turns, list) and all(isinstance(turn, str) for turn in turns):
        roles = ("user", "assistant")
        turns = [
            unpack(turn) if is_message(unpack(turn)) else {"role": roles[at % 2], "content": turn}
            for at, turn in enumerate(turns)
        ]
    if isinstance(turns, list) and not is_conversation(turns):  # Each message may be wrapped in an object of its own.
        wrapped = [open_envelopes(turn) for turn in turns]
        if all(wrapped):
            return [message for found in wrapped for message in found[0]]
    return [_innermost(message) for message in read_messages(turns)]


def is_failure(value: Any) -> bool:
    """Whether a value is an API's response to a request that failed."""
    response = unpack(value)
    if not isinstance(response, dict):
        return False
    status, error = response.get("status_code"), response.get("error")
    if type(status) is int and status >= 400 and ("request_id" in response or "body" in response):
        return True
    is_api_error = (
        isinstance(error, dict) and "message" in error and ("type" in error or error.keys() >= {"code", "status"})
    )
    if is_api_error and response is not value:  # A model may write an error too, but not with an API's own fields.
        is_api_error = response.get("type") == "error" or not {"param", "status"}.isdisjoint(response["error"])
    return is_api_error or response.get("object") == "error" or response.get("type") == "errored"


def replies_of_response(response: dict[str, Any], lenient: bool = False) -> tuple[str, list[Message]] | None:
    """The field that holds an API response's replies, and those replies. None if this is no response.

    A quiz has `choices` with a `text` too, so a response must have some other sign, unless `lenient` is set.
    """
    if response.get("object") == "response" and isinstance(response.get("output"), list):
        items = [item for item in response["output"] if isinstance(item, dict)]
        parts = [part for item in items for part in (item.get("content") or [] if "role" in item else [item])]
        return "output", [read_reply(parts)]
    for field in ("choices", "candidates"):
        stored = unpack(response.get(field))
        if not (isinstance(stored, list) and stored and all(isinstance(choice, dict) for choice in stored)):
            continue
        choices = [lower_keys(choice) for choice in stored]
        has_sign = "object" in response or "usage" in response or any(map(_is_generation, stored))
        has_sign = has_sign and any(str(key).lower() in _REPLY_KEYS for choice in stored for key in choice)
        has_message = any(_is_reply(choice.get(key)) for choice in choices for key in _REPLY_KEYS)
        if has_sign or has_message or (lenient and all(one.get("text") and "label" not in one for one in choices)):
            return field, [_innermost(_reply_of(choice)) for choice in choices]
    return None


def _conversations(stored: Any) -> Iterator[Conversation]:
    value = joined(unpack(stored))
    if isinstance(value, str):
        yield from _transcript(value)
    elif is_conversation(value):
        yield read_messages(value)
    elif is_message(value):
        yield [read_message(value)]
    elif isinstance(value, list):
        for item in value:
            yield from _conversations(item)
    elif isinstance(value, dict):
        yield from _conversations_in_object(value)


def _conversations_in_object(stored: dict[Any, Any]) -> Iterator[Conversation]:
    fields = lower_keys(stored)
    response = replies_of_response(fields)
    if response:
        yield from ([reply] for reply in response[1])
    elif _is_generation(stored):
        yield [_reply_of(fields)]
    elif fields.get("type") in ("human", "ai", "system", "tool") and isinstance(fields.get("data"), dict):
        yield [read_message({**fields["data"], "role": fields["type"]})]
    else:
        for key, inner in fields.items():
            if not _NOT_OPENED.search(key):
                yield from _conversations(inner)


def _is_generation(stored: dict[Any, Any]) -> bool:
    keys = {str(key).lower() for key in stored}
    return not keys.isdisjoint(_GENERATION_KEYS) and not keys.isdisjoint(_REPLY_KEYS)


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict) or value.get("type") not in _PART_TYPES:
        return False
    return "name" in value if value["type"] in CALL_PARTS else not value.keys().isdisjoint(("text", "thinking"))


def _is_reply(value: Any) -> bool:
    """Inside a response, a message need not name its role."""
    return isinstance(value, dict) and is_message({**value, "role": "assistant"})


def _reply_of(choice: dict[str, Any]) -> Message:
    reply: Any = choice.get(first_filled(choice, _REPLY_KEYS) or "text")
    if _is_reply(reply):
        return read_message({**reply, "role": "assistant"})
    return read_reply(choice.get("text") if isinstance(reply, dict) else reply)


def _transcript(text: str) -> Iterator[Conversation]:
    """A conversation that is written out as "Human: ..." and "Assistant: ..."."""
    opening = _TRANSCRIPT_TURN.match(text)
    if opening and opening[1] == "Human" and "\n\nAssistant:" in text:
        _, *cut = _TRANSCRIPT_TURN.split(text)
        turns = zip(cut[::2], cut[1::2], strict=True)
        yield read_messages([{"role": speaker, "content": words} for speaker, words in turns if words.strip()])


def _innermost(message: Message) -> Message:
    """A logger may store a whole API response as a message's content. Any other JSON there is what the model wrote."""
    content = message["content"]
    if message["role"] != "assistant" or not content.startswith(("{", "[", "data:", "event:")):
        return message
    found = open_envelopes(content) if is_from_a_server(content) else []
    replies = [inner for conversation in found for inner in conversation if inner["role"] == "assistant"]
    return {**message, **replies[-1]} if replies else message
