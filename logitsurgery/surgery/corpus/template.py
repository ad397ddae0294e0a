"""Runs a model's chat template, and learns by trial how it wants its messages to be spelled."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from logitsurgery.errors import first_line
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.embedded import as_written
from logitsurgery.surgery.corpus.messages import REASONING_KEYS, BadRecord, Message, Tools, parts_of


def mark(number: int) -> str:
    """Stands for words in a trial. Escaping it, or changing its case, leaves it as it is."""
    return f"7306{number:06}6037"


MARK_PATTERN = r"7306\d{6}6037"
_NAME = mark(999_999)  # Names the trial tool and its argument.
QUESTION = {"role": "user", "content": mark(0)}


def trial_call(name: str, argument: str) -> dict[str, Any]:
    return {"id": "call00000", "type": "function", "function": {"name": name, "arguments": {_NAME: argument}}}


_TRIAL_TOOL = {
    "name": _NAME,
    "description": _NAME,
    "parameters": {"type": "object", "properties": {}, "required": []},
}


@dataclass(frozen=True)
class _Spelling:
    """How a template wants a message. What it would ignore is moved into the content."""

    content_as_parts: bool = False
    reasoning_key: str | None = None  # None if it ignores reasoning.
    arguments: str | None = None  # "object" or "string", or None if it ignores tool calls.

    def spell(self, message: Message) -> Message:
        spelled = {key: value for key, value in message.items() if key not in ("reasoning_content", "tool_calls")}
        moved = {"content": message["content"]}
        if "reasoning_content" in message and self.reasoning_key:
            spelled[self.reasoning_key] = message["reasoning_content"]
        elif "reasoning_content" in message:
            moved["reasoning_content"] = message["reasoning_content"]
        if "tool_calls" in message and self.arguments:
            spelled["tool_calls"] = [self._spell_call(call) for call in message["tool_calls"]]
        elif "tool_calls" in message:
            moved["tool_calls"] = message["tool_calls"]
        text = "\n".join(parts_of(moved))
        spelled["content"] = [{"type": "text", "text": text}] if self.content_as_parts else text
        return spelled

    def _spell_call(self, call: dict[str, Any]) -> dict[str, Any]:
        if self.arguments == "object":
            return call
        return {**call, "function": {**call["function"], "arguments": as_written(call["function"]["arguments"])}}


class Template:
    """The template that an engine uses for requests with tools, or for those without. A model may have one of each."""

    def __init__(self, vocabulary: Vocabulary, with_tools: bool) -> None:
        self.vocabulary = vocabulary
        # As in vLLM, a processor's template comes before the tokenizer's, unless the request has tools.
        prefers_tokenizers = with_tools and vocabulary.tokenizer.chat_template
        self._override = None if prefers_tokenizers else vocabulary.processor_template
        self.exists = bool(self._override or vocabulary.tokenizer.chat_template)
        self._trial_tools = [{"type": "function", "function": _TRIAL_TOOL}] if with_tools else None

    def render(self, messages: list[Message], tools: Tools, ask: bool) -> str:
        """With `ask`, the text ends with the opening of the assistant's next turn."""
        return self._render(messages, tools, ask, self.spelling)

    def attempt(self, messages: list[Message], ask: bool = False, spelling: _Spelling | None = None) -> str | None:
        """Render a made-up conversation. Returns None if the template rejects it."""
        try:
            return self._render(messages, self._trial_tools, ask, spelling or self.spelling)
        except BadRecord:
            return None

    @cached_property
    def spelling(self) -> _Spelling:
        reply = {"role": "assistant", "content": mark(1)}
        spelling = _Spelling()
        if not self._shows(reply, spelling) and self._shows(reply, _Spelling(content_as_parts=True)):
            spelling = _Spelling(content_as_parts=True)
        thought = {"role": "assistant", "content": mark(2), "reasoning_content": mark(1)}
        for key in REASONING_KEYS:
            if self._shows(thought, replace(spelling, reasoning_key=key)):
                spelling = replace(spelling, reasoning_key=key)
                break
        call = {"role": "assistant", "content": "", "tool_calls": [trial_call(mark(2), mark(1))]}
        for arguments in ("object", "string"):
            if self._shows(call, replace(spelling, arguments=arguments)):
                return replace(spelling, arguments=arguments)
        return spelling

    def _shows(self, turn: Message, spelling: _Spelling) -> bool:
        text = self.attempt([QUESTION, turn], spelling=spelling) or ""
        # A template that prints a list of parts as Python does has not understood it.
        return mark(0) in text and mark(1) in text and f"'text': '{mark(1)}" not in text

    def _render(self, messages: list[Message], tools: Tools, ask: bool, spelling: _Spelling) -> str:
        tokenizer = self.vocabulary.tokenizer
        if not self.exists:  # A base model reads one turn after another.
            end = tokenizer.eos_token or ""
            turns = (
                one["content"] + (end if one["role"] == "assistant" else "\n\n")
                for one in map(_Spelling().spell, messages)
            )
            return (tokenizer.bos_token or "") + "".join(turns)
        try:
            return str(
                tokenizer.apply_chat_template(
                    [spelling.spell(message) for message in messages],
                    tools=tools,
                    chat_template=self._override,
                    add_generation_prompt=ask,
                    tokenize=False,
                )
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRecord(f"the model's chat template rejects this conversation ({first_line(error)})") from error
