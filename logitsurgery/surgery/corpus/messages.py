"""Reads a chat message of any common dialect into OpenAI's: a role, text, and perhaps reasoning and tool calls."""

import math
from collections.abc import Sequence
from typing import Any

from logitsurgery.surgery.corpus.embedded import as_written, unpack

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALLERS = ("function_call", "tool_call")  # In these roles, the content is a tool call by the assistant.
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", *_CALLERS), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
_TYPES_THAT_ARE_ROLES = (
    "human",
    "ai",
    "user",
    "assistant",
    "system",
    "tool",
)  # LangChain and some logs have no `role`.
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "refusal")
BODY_KEYS = frozenset((*_CONTENT_KEYS, *REASONING_KEYS, "tool_calls", "function_call"))
OTHER_KEYS = ("role", "from", "type", "name", "id", "tool_call_id")
CALL_PARTS = ("tool_use", "server_tool_use", "function_call", "tool_call")


class BadRecord(ValueError):
    """A record that can't be read. The caller knows where it lies."""


def lower_keys(record: dict[Any, Any]) -> dict[str, Any]:
    """Without nulls and NaNs, because a table of mixed records fills every absent field with one."""
    return {str(key).strip().lower(): value for key, value in record.items() if not is_absent(value)}


def is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def first_filled(record: dict[str, Any], keys: Sequence[str]) -> str | None:
    """The first of these keys that holds something."""
    return next((key for key in keys if record.get(key) not in (None, "", [])), None)


def is_message(value: Any) -> bool:
    """A message has both a known role and a place for words. `{"name": "Ann", "role": "user"}` is none."""
    if not isinstance(value, dict) or _speaker(lower_keys(value)) not in _ROLES:
        return False
    return any(str(key).strip().lower() in BODY_KEYS for key in value)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value) and any(map(is_message, value))


def _speaker(turn: dict[str, Any]) -> str | None:
    key = first_filled(turn, ("role", "from"))
    if key:
        return str(turn[key]).strip().lower()
    return turn["type"] if turn.get("type") in _TYPES_THAT_ARE_ROLES and "content" in turn else None


def read_messages(turns: Any) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRecord("a conversation must be a list of objects, each with a role and content")
    return [read_message(turn) for turn in turns]


def read_reply(content: Any) -> Message:
    """The assistant's message that has this text, or these content parts."""
    return read_message({"role": "assistant", "content": content})


def read_message(stored: dict[Any, Any]) -> Message:
    turn = lower_keys(stored)
    speaker = _speaker(turn)
    if speaker is None and turn.get("type") in ("reasoning", *CALL_PARTS):  # The Responses API lists these as turns.
        return read_reply([stored])
    if speaker is None and turn.get("type") == "function_call_output":
        return {"role": "tool", "content": as_written(turn.get("output", ""))}
    if speaker not in _ROLES:
        raise BadRecord(f"the role {speaker!r} is unknown; use system, user, assistant or tool")
    if _ROLES[speaker] == "assistant" and not is_message(stored):
        _refuse_unread_words(turn)

    content = turn.get(first_filled(turn, _CONTENT_KEYS) or "content", "")
    calls = unpack(turn.get("tool_calls") or turn.get("function_call") or [])
    if speaker in _CALLERS and isinstance(unpack(content), dict | list):
        content, calls = "", unpack(content)
    text, reasoning, calls_in_content = _read_parts(content)
    calls = (calls if isinstance(calls, list) else [calls]) or calls_in_content  # Some logs hold each call in both.

    message: Message = {"role": _ROLES[speaker], "content": as_written(text)}
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    reasoning = reasoning or _reasoning_of(turn)
    if reasoning:
        message["reasoning_content"] = reasoning
    if message["role"] == "tool":
        message.update({key: turn[key] for key in ("name", "tool_call_id") if key in turn})
    if turn.get("weight") == 0:  # OpenAI's training files mark so a turn that is only context.
        message["weight"] = 0
    return message


def _refuse_unread_words(turn: dict[str, Any]) -> None:
    for key, value in turn.items():
        if key not in OTHER_KEYS and isinstance(value, str) and value:
            raise BadRecord(f"the assistant's turn has no content. To count its {key!r}, give --field the path to it")


def _reasoning_of(turn: dict[str, Any]) -> str:
    """Reasoning lies beside the content, or one level down among a message's extra fields."""
    levels = [turn, *(value for value in turn.values() if isinstance(value, dict))]
    for level in levels:
        for key in (*REASONING_KEYS, "reasoning_details", "thinking_blocks"):
            text = _text_in(level.get(key))
            if text:
                return text
    return ""


def _read_parts(content: Any) -> tuple[str, str, list[Any]]:
    """The text, the reasoning and the tool calls in a message's content. Pictures and sounds have none."""
    texts, thoughts, calls = [], [], []
    for stored in content if isinstance(content, list) else [content]:
        if not isinstance(stored, dict):
            texts.append("" if stored is None else as_written(stored))
            continue
        part = lower_keys(stored)
        kind = str(part.get("type", "")).replace("-", "_")
        call_key = first_filled(part, ("functioncall", "function_call", "tooluse"))
        if kind in CALL_PARTS or call_key:
            calls.append(part[call_key] if call_key else part)
        elif kind in ("thinking", "reasoning") or part.get("thought") is True or "reasoningcontent" in part:
            thoughts.append(_text_in(part))
        elif stored is content and not kind and not part.keys() <= {"text", "parts", "content_type"}:
            texts.append(as_written(stored))  # The whole content is a JSON answer.
        elif not (kind.endswith("_result") and kind != "tool_result"):  # A provider's own tool wrote such a part.
            texts.append(_text_in(part))
    return "".join(texts), "".join(thoughts), calls


def _text_in(part: Any) -> str:
    if isinstance(part, list):
        return "".join(map(_text_in, part))
    if not isinstance(part, dict):
        return part if isinstance(part, str) else ""
    part = lower_keys(part)
    keys = (
        "text",
        "thinking",
        "refusal",
        "content",
        "parts",
        "summary",
        "reasoning",
        "reasoningcontent",
        "reasoningtext",
    )
    key = first_filled(part, keys)
    return _text_in(part[key]) if key else ""


def _tool_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord("a tool call has no function name")
    key = first_filled(function, ("arguments", "args", "input", "parameters"))
    named = {"name": function["name"], "arguments": unpack(function[key]) if key else {}}
    return {"id": call.get("id") or "call00000", "type": "function", "function": named}


def read_tools(tools: Any) -> Tools:
    tools = unpack(tools)
    if not isinstance(tools, list):
        return None
    described = [tool for tool in tools if isinstance(tool, dict)]
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in described] or None


def parts_of(message: Message) -> list[str]:
    """What a message says, as plain text: its reasoning, its content and each tool call."""
    calls = [as_written(call["function"]) for call in message.get("tool_calls", ())]
    return [part for part in (message.get("reasoning_content"), message["content"], *calls) if part]


def whole_characters(text: str) -> str:
    """JSON can hold half of a surrogate pair, which the tokenizer refuses."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRecord(f"the text holds {text[error.start]!a}, half of a Unicode surrogate pair") from error
    return text
