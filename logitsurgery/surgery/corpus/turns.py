"""Works out the text that a model writes for one of its turns, and checks it.

The turn is rendered after a made-up question, never after its real history, so no words of another role can get into
the result. A turn has parts: its reasoning, its text and each tool call. A part that the template does not write
exactly once is added as plain text instead.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from logitsurgery.surgery.corpus.messages import Message, parts_of
from logitsurgery.surgery.corpus.template import MARK_PATTERN, QUESTION, Template, mark, trial_call

# A part is known by its number. Tool calls have the numbers from FIRST_CALL on.
REASONING, TEXT, FIRST_CALL = 1, 2, 3
_NAME_MARKS = 500_000  # A call's name has the mark of this plus the call's number.
_CHECKED_VALUES = 100  # The most arguments of a call that are checked. Each costs a search through the turn.
Parts = frozenset[int]


@dataclass(frozen=True)
class Turn:
    text: str  # What the model writes, up to and including the token that it stops on.
    unused_opening: str  # The prompt ends with this, but the turn does not go on from it: an open <think>, say.
    as_plain_text: set[str]  # The kinds of part that were added as plain text.


@dataclass(frozen=True)
class _Frame:
    """How the template writes every turn that has the same parts."""

    written: Parts  # The parts that the template writes exactly once.
    ending: str  # The template's end of a turn. It begins with the stop token, if there is one.
    stop: str


class TurnWriter:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._frames: dict[Parts, _Frame] = {}
        self._opening = _after_question(template.attempt([QUESTION], ask=True) or "")

    def write(self, message: Message) -> Turn:
        parts = _parts(message)
        written, rendered = self._render_checked(message, parts)
        frame = self._frame(written)
        start = self._start(rendered, _with_parts(message, written))
        body = rendered[start:]
        if body.endswith(frame.ending):
            body = body.removesuffix(frame.ending)
        elif frame.stop and frame.stop in body:
            body = body.rpartition(frame.stop)[0]

        # Reasoning comes first, and the text comes before any tool call.
        left_out = parts - written
        early = {REASONING, TEXT} if max(written, default=0) >= FIRST_CALL else {REASONING}
        before = parts_of(_with_parts(message, left_out & early))
        after = parts_of(_with_parts(message, left_out - early))
        text = "\n".join([*before, body, *after]) if written else body + "\n".join([*before, *after])
        return Turn(text + frame.stop, self._opening[start:], set(map(_kind, left_out | self._ignored(parts))))

    def _ignored(self, parts: Parts) -> Parts:
        """The template has no place for these, so they reach it inside the content."""
        if not self.template.exists:
            return frozenset()
        spelling = self.template.spelling
        reasoning = parts & {REASONING} if spelling.reasoning_key is None else frozenset()
        calls = parts - {REASONING, TEXT} if spelling.arguments is None else frozenset()
        return reasoning | calls

    def _render_checked(self, message: Message, parts: Parts) -> tuple[Parts, str]:
        """The most parts that the template writes faithfully, and its rendering of only those."""
        while True:
            parts = self._frame(parts).written
            rendered = self.template.attempt([QUESTION, _with_parts(message, parts)])
            if not parts:
                return parts, _after_question(rendered) if rendered else self._opening
            if rendered is None:
                parts = parts & {TEXT} if len(parts) > 1 else frozenset()
                continue
            rendered = _after_question(rendered)
            missing = missing_parts(message, parts, squeezed(rendered))
            if not missing:
                return parts, rendered
            parts -= missing

    def _start(self, rendered: str, message: Message) -> int:
        """Where the model's own text begins: after as much of the prompt's opening as the turn repeats."""
        if rendered.startswith(self._opening):
            return len(self._opening)
        pairs = enumerate(zip(self._opening, rendered, strict=False))
        shared = next((at for at, (asked, given) in pairs if asked != given), len(rendered))
        # The turn may begin like the rest of the opening by chance, so never start inside its words or a token.
        words = next(iter(parts_of(message)), "").strip()
        words_at = rendered.rfind(words, 0, shared + len(words)) if words else -1
        if 0 <= words_at < shared < words_at + len(words):
            return words_at
        tokens = self.template.vocabulary.backend.encode(rendered[: shared + 100], add_special_tokens=False)
        return next((start for start, end in tokens.offsets if start < shared < end), shared)

    def _frame(self, parts: Parts) -> _Frame:
        if parts not in self._frames:
            self._frames[parts] = self._find_frame(parts)
        return self._frames[parts]

    def _find_frame(self, parts: Parts) -> _Frame:
        turn = _trial_turn(parts)
        rendered = self.template.attempt([QUESTION, turn])
        if rendered is None and parts:
            return self._frame(self._accepted_parts(parts))
        rendered = _after_question(rendered) if rendered else self._opening
        marks = Counter(re.findall(MARK_PATTERN, rendered))
        written = frozenset(part for part in parts if marks[mark(part)] == 1)
        if written != parts:
            return self._frame(written)
        closing = re.split(MARK_PATTERN, rendered)[-1] if parts else rendered[self._start(rendered, turn) :]
        return _Frame(parts, *self._ending_and_stop(turn, closing))

    def _accepted_parts(self, parts: Parts) -> Parts:
        """Some templates reject a second tool call, or both reasoning and text beside a call."""
        calls = sorted(part for part in parts if part >= FIRST_CALL)
        one_call = parts - set(calls[1:])
        for fewer in (
            one_call,
            parts - {REASONING},
            one_call - {REASONING},
            one_call - {REASONING, TEXT},
            parts & {TEXT},
        ):
            if fewer != parts and self.template.attempt([QUESTION, _trial_turn(fewer)]) is not None:
                return fewer
        return frozenset()

    def _ending_and_stop(self, turn: Message, closing: str) -> tuple[str, str]:
        """`closing` is what the template writes after the last words of `turn`."""
        vocabulary = self.template.vocabulary
        stop = _first_of(vocabulary.stop_strings, closing)
        if stop:
            return closing[closing.index(stop) :], stop
        whitespace = closing[len(closing.rstrip()) :]
        # Some templates end no turn. The model then stops on the token that opens the next one.
        following = {"role": "tool" if "tool_calls" in turn else "user", "content": QUESTION["content"]}
        pieces = (self.template.attempt([QUESTION, turn, following]) or "").split(QUESTION["content"])
        between = re.split(MARK_PATTERN, pieces[-2])[-1] if len(pieces) > 2 and _parts(turn) else ""
        stop = _first_of(vocabulary.stop_strings, between)
        if stop:
            return whitespace, stop
        for token in vocabulary.tokenizer.added_tokens_decoder.values():
            if token.special and closing.rstrip().endswith(token.content):  # The configs fail to name this stop token.
                return token.content + whitespace, token.content
        return whitespace, vocabulary.tokenizer.eos_token or ""


def squeezed(text: str) -> str:
    """Without whitespace, which a template is free to change."""
    return "".join(text.split())


def left_out_of(message: Message, squeezed_text: str) -> list[str]:
    """The parts of a message that a rendering lacks, as plain text."""
    return parts_of(_with_parts(message, missing_parts(message, _parts(message), squeezed_text)))


def missing_parts(message: Message, parts: Parts, squeezed_text: str) -> Parts:
    def holds(words: str) -> bool:
        return squeezed(words) in squeezed_text

    def holds_part(part: int) -> bool:
        if part < FIRST_CALL:
            return holds(message["content" if part == TEXT else "reasoning_content"])
        # In a call, a value may be quoted as JSON or as Python quotes it.
        values = islice(_strings(message["tool_calls"][part - FIRST_CALL]["function"]), _CHECKED_VALUES)
        return all(
            holds(value) or holds(json.dumps(value, ensure_ascii=False)[1:-1]) or holds(repr(value)[1:-1])
            for value in values
        )

    return frozenset(part for part in parts if not holds_part(part))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)
    elif isinstance(value, str) or type(value) is int:
        yield str(value)


def _parts(message: Message) -> Parts:
    words = [part for part, key in ((REASONING, "reasoning_content"), (TEXT, "content")) if message.get(key)]
    return frozenset([*words, *range(FIRST_CALL, FIRST_CALL + len(message.get("tool_calls", ())))])


def _with_parts(message: Message, parts: Parts) -> Message:
    turn = {"role": "assistant", "content": message["content"] if TEXT in parts else ""}
    if REASONING in parts:
        turn["reasoning_content"] = message["reasoning_content"]
    calls = [message["tool_calls"][part - FIRST_CALL] for part in sorted(parts) if part >= FIRST_CALL]
    return {**turn, "tool_calls": calls} if calls else turn


def _trial_turn(parts: Parts) -> Message:
    numbers = range(FIRST_CALL, max(parts, default=0) + 1)
    calls = [trial_call(mark(_NAME_MARKS + number), mark(number)) for number in numbers]
    return _with_parts({"content": mark(TEXT), "reasoning_content": mark(REASONING), "tool_calls": calls}, parts)


def _kind(part: int) -> str:
    return {REASONING: "reasoning", TEXT: "text"}.get(part, "tool calls")


def _after_question(rendered: str) -> str:
    return rendered.rpartition(QUESTION["content"])[2]


def _first_of(strings: list[str], text: str) -> str | None:
    return min((string for string in strings if string in text), key=text.index, default=None)
