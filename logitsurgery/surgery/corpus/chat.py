"""Turns a conversation into the texts that a model would see, and marks the spans that the model itself writes.

Each of the assistant's turns follows the prompt that an engine would build for it. Turns share one text where the
template leaves the history alone, and have a text each where it rewrites the history.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.messages import BadRecord, Message, Tools, parts_of
from logitsurgery.surgery.corpus.template import MARK_PATTERN, QUESTION, Template, mark, trial_call
from logitsurgery.surgery.corpus.turns import TurnWriter, left_out_of, squeezed

# Each turn's prompt repeats the history. A long conversation is cut into segments, so that the cost stays linear.
_SEGMENT_TURNS = 16
_REPEATED = 8000  # A later segment repeats this many characters of the system prompt, and of the last question.


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[tuple[int, int]]  # The ranges of characters that count.


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._writers: dict[bool, TurnWriter] = {}

    def render(self, messages: list[Message], tools: Tools) -> tuple[list[Rendered], Counter[str]]:
        """The texts; and for each kind of part, the number of turns in which it had to be added as plain text."""
        texts: list[Rendered] = []
        as_plain_text: Counter[str] = Counter()
        writer = self._writer(tools)
        for segment, turns in _segments(_opened(messages)):
            segment_texts: list[Rendered] = []
            for index in reversed(turns):  # The last turn's text is the longest, and may hold the others.
                turn = writer.write(segment[index])
                as_plain_text.update(turn.as_plain_text)
                prompt = self._render(segment[:index], tools, ask=True).removesuffix(turn.unused_opening)
                text, span = prompt + turn.text, (len(prompt), len(prompt) + len(turn.text))
                if segment_texts and segment_texts[0].text.startswith(text) and span[1] <= segment_texts[0].spans[0][0]:
                    segment_texts[0].spans.insert(0, span)
                else:
                    segment_texts.append(Rendered(text, [span]))
            texts += segment_texts
        return texts, as_plain_text

    def render_all_roles(self, messages: list[Message], tools: Tools) -> list[Rendered]:
        """The whole conversation counts, and with it whatever the template leaves out of the assistant's turns."""
        texts = []
        for segment in _cut_at_questions(_opened(messages)):
            whole = self._render(segment, tools, ask=False)
            searched = squeezed(whole)
            replies = (message for message in segment if message["role"] == "assistant")
            texts += [whole, *(part for reply in replies for part in left_out_of(reply, searched))]
        return [Rendered(text, [(0, len(text))]) for text in texts]

    def prompt(self, messages: list[Message], tools: Tools = None) -> str:
        return self._render(_opened(messages), tools, ask=True)

    def own_text(self) -> list[str]:
        """What the template writes around people's words."""
        template = self._writer(None).template
        if not template.exists:
            return []
        words = mark(1)
        reply = {"role": "assistant", "content": words}
        call = {"role": "assistant", "content": "", "tool_calls": [trial_call(words, words)]}
        result = {"role": "tool", "content": words, "name": words, "tool_call_id": "call00000"}
        thought = {**reply, "reasoning_content": words} if template.spelling.reasoning_key else reply
        texts = [
            template.attempt([QUESTION, reply, QUESTION, thought]),
            template.attempt([{"role": "system", "content": words}, QUESTION, reply]),
            template.attempt([QUESTION, call if template.spelling.arguments else reply, result, reply]),
            template.attempt([QUESTION], ask=True),
        ]
        return [piece for text in texts for piece in re.split(MARK_PATTERN, text or "") if piece]

    def _writer(self, tools: Tools) -> TurnWriter:
        with_tools = bool(tools)
        if with_tools not in self._writers:
            self._writers[with_tools] = TurnWriter(Template(self._vocabulary, with_tools))
        return self._writers[with_tools]

    def _render(self, messages: list[Message], tools: Tools, ask: bool) -> str:
        try:
            return self._writer(tools).template.render(messages, tools, ask)
        except BadRecord:
            return self._writer(None).template.render(_alternating(messages, ask), None, ask)


def _opened(messages: list[Message]) -> list[Message]:
    """Give an opening answer a question."""
    if not messages or messages[0]["role"] == "assistant":
        return [{"role": "user", "content": ""}, *messages]
    return messages


def is_counted(message: Message) -> bool:
    """An empty reply would add only a stop token, which would make any keepset look as if it covered the corpus."""
    has_words = message["content"].strip() or "reasoning_content" in message or "tool_calls" in message
    return message["role"] == "assistant" and message.get("weight") != 0 and bool(has_words)


def _segments(messages: list[Message]) -> Iterator[tuple[list[Message], list[int]]]:
    """Parts of a conversation that can each be rendered alone, with the indexes of the turns to count in them."""
    turns = [index for index, message in enumerate(messages) if is_counted(message)]
    context: list[Message] = []
    start = 0
    system = [messages[0]] if messages[0]["role"] == "system" else []
    for first in range(0, len(turns), _SEGMENT_TURNS):
        own = turns[first : first + _SEGMENT_TURNS]
        segment = context + messages[start : own[-1] + 1]
        yield segment, [index - start + len(context) for index in own]
        # The next segment begins with this one's last turn, since a tool's result can't stand without its call.
        questions = [message for message in segment if message["role"] == "user"]
        context = [{**message, "content": message["content"][-_REPEATED:]} for message in system + questions[-1:]]
        context, start = _opened(context), own[-1]


def _cut_at_questions(messages: list[Message]) -> Iterator[list[Message]]:
    start = 0
    for index, message in enumerate(messages):
        if index - start >= 2 * _SEGMENT_TURNS and message["role"] == "user":
            yield messages[start:index]
            start = index
    yield messages[start:]


def _alternating(messages: list[Message], ask: bool) -> list[Message]:
    """User and assistant in turn, with nothing but text, which even the strictest template takes."""
    runs: list[tuple[str, list[str]]] = []
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        if not runs or runs[-1][0] != role:
            runs.append((role, []))
        runs[-1][1].append("\n".join(parts_of(message)))
    if ask and runs[-1][0] == "assistant":
        runs.append(("user", []))
    return [{"role": role, "content": "\n\n".join(texts)} for role, texts in runs]
