"""Chat turns in any common dialect -> OpenAI's: a role, text content, and perhaps reasoning and tool calls."""

import json
from typing import Any

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}


class BadRecord(ValueError):
    """A record that can't be read. The caller knows where it lies."""


def lower_keys(record: dict[Any, Any]) -> dict[str, Any]:
    """Without nulls: tables of mixed records fill every absent field with one."""
    return {str(key).strip().lower(): value for key, value in record.items() if value is not None}


def unpack(value: Any) -> Any:
    """Tables and some data sets hold lists and objects as JSON text."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def is_conversation(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return bool(lower_keys(value[0]).keys() & {"role", "from"})


def read_messages(turns: Any) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRecord("a conversation must be a list of objects, each with a role and content")
    return [_message(lower_keys(turn)) for turn in turns]


def _message(turn: dict[str, Any]) -> Message:
    speaker = str(turn.get("role", turn.get("from"))).strip().lower()
    if speaker not in _ROLES:
        raise BadRecord(f"the role {speaker!r} is unknown; use system, user, assistant or tool")
    content = next((turn[key] for key in ("content", "value", "text", "parts", "refusal") if key in turn), "")
    calls = unpack(turn.get("tool_calls")) or ([turn["function_call"]] if turn.get("function_call") else [])
    if speaker in ("function_call", "tool_call") and isinstance(stated := unpack(content), dict | list):
        content, calls = "", stated
    calls = list(calls) if isinstance(calls, list) else [calls]
    texts, thoughts = [], [turn[key] for key in ("reasoning_content", "reasoning", "thinking") if key in turn][:1]
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            texts.append(str(part))
        elif part.get("type") in ("tool_use", "function_call"):
            calls.append(part)
        elif part.get("type") == "thinking":
            thoughts.append(part.get("thinking") or "")
        elif isinstance(text := part.get("text") or part.get("refusal") or part.get("content"), str):
            texts.append(text)  # pictures and sounds have none
        elif part is content and "type" not in part:
            texts.append(json.dumps(part, ensure_ascii=False, default=str))
    message: Message = {"role": _ROLES[speaker], "content": "".join(texts)}
    if calls:
        message["tool_calls"] = list(map(_tool_call, calls))
    if reasoning := "".join(map(str, thoughts)):
        message["reasoning_content"] = reasoning
    if message["role"] == "tool":
        message.update({key: turn[key] for key in ("name", "tool_call_id") if key in turn})
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord("a tool call has no function name")
    arguments: Any = next((function[key] for key in ("arguments", "input", "parameters") if function.get(key)), {})
    named = {"name": function["name"], "arguments": unpack(arguments)}
    return {"id": call.get("id") or "call00000", "type": "function", "function": named}


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    tools = unpack(tools)
    if not isinstance(tools, list):
        return None
    return [t if "function" in t else {"type": "function", "function": t} for t in tools if isinstance(t, dict)] or None
