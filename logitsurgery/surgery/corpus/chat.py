"""Renders a conversation with the model's chat template, and finds the text that the assistant writes.

Few templates mark that text. So a turn's text is what rendering the turn adds to the prompt that asks for it.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from logitsurgery.surgery.checkpoint.source import first_line
from logitsurgery.surgery.corpus.messages import BadRecord, Message

Tools = list[dict[str, Any]] | None
_WORD = "\N{SNOWMAN}"  # stands for a person's words in the probes
_USER = {"role": "user", "content": _WORD}
_REPLY = {"role": "assistant", "content": _WORD}
_FUNCTION = {"name": _WORD * 2, "arguments": {_WORD: _WORD}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00000", "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "content": _WORD, "name": _WORD, "tool_call_id": "call00000"}
_THOUGHT = {**_REPLY, "reasoning_content": _WORD * 2}


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[tuple[int, int]]  # the assistant's characters


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def render(self, messages: list[Message], tools: Tools) -> list[Rendered]:
        """One text; and one more for each turn that the template rewrites once later turns follow it."""
        messages = self._spelled_out(messages)
        try:
            return self._render(messages, tools)
        except BadRecord:
            return self._render(_alternating(messages), None)

    def prompt(self, messages: list[Message], tools: Tools = None) -> str:
        messages = self._spelled_out(messages)
        try:
            return self._apply(messages, tools, True)
        except BadRecord:
            return self._apply(_alternating(messages), None, True)

    def own_text(self) -> list[str]:
        """What the template writes around people's words."""
        if not self._tokenizer.chat_template:
            return []
        probes: list[list[Any]] = [
            [_USER, _REPLY, _USER, _THOUGHT],
            [{"role": "system", "content": _WORD}, _USER, _REPLY],
            [_USER, _CALL, _RESULT, _REPLY],
        ]
        texts = [*map(self._probe, probes), self._probe([_USER], ask=True)]
        return [piece for text in texts for piece in text.split(_WORD) if piece]

    def _render(self, messages: list[Message], tools: Tools) -> list[Rendered]:
        whole = Rendered(self._apply(messages, tools, False), [])
        apart = []
        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            through = whole.text if turn == len(messages) - 1 else self._apply(messages[: turn + 1], tools, False)
            asked = self._apply(messages[:turn], tools, True)
            start = len(asked) if through.startswith(asked) else _shared_length(asked, through)
            span = (start, len(through.rstrip()))  # the model stops before the newline that follows its stop token
            if whole.text.startswith(through[: span[1]]):
                whole.spans.append(span)
            else:
                apart.append(Rendered(through, [span]))
        return [whole, *apart]

    def _apply(self, messages: list[Any], tools: Tools, ask: bool) -> str:
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:  # a base model reads one turn after another
            end = tokenizer.eos_token or ""
            turns = (m["content"] + (end if m["role"] == "assistant" else "\n\n") for m in messages)
            return (tokenizer.bos_token or "") + "".join(turns)
        try:
            return str(tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=ask, tokenize=False))
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRecord(f"the model's chat template rejects this conversation ({first_line(error)})") from error

    def _probe(self, messages: list[Any], ask: bool = False) -> str:
        try:
            return self._apply(messages, None, ask)
        except BadRecord:
            return ""

    @cached_property
    def _ignored_keys(self) -> list[str]:
        probes = {"tool_calls": _CALL, "reasoning_content": _THOUGHT}
        return [key for key, turn in probes.items() if _WORD * 2 not in self._probe([_USER, turn])]

    def _spelled_out(self, messages: list[Message]) -> list[Message]:
        """Move into the content what this template would leave out, and give an opening answer a question."""
        if not messages or messages[0]["role"] == "assistant":
            messages = [{"role": "user", "content": ""}, *messages]
        return [_as_content(message, self._ignored_keys) for message in messages]


def _shared_length(first: str, second: str) -> int:
    return next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))


def _as_content(message: Message, keys: list[str]) -> Message:
    if not any(key in message for key in keys):
        return message
    thought = message.get("reasoning_content") if "reasoning_content" in keys else None
    calls = message.get("tool_calls", ()) if "tool_calls" in keys else ()
    parts = [thought, message["content"], *(json.dumps(c["function"], ensure_ascii=False, default=str) for c in calls)]
    return {**{k: v for k, v in message.items() if k not in keys}, "content": "\n".join(filter(None, parts))}


def _alternating(messages: list[Message]) -> list[Message]:
    """User and assistant in turn, which even the strictest template takes."""
    merged: list[Message] = []
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        content = _as_content(message, ["tool_calls", "reasoning_content"])["content"]
        if merged and merged[-1]["role"] == role:
            merged[-1]["content"] += f"\n\n{content}"
        else:
            merged.append({"role": role, "content": content})
    return merged
