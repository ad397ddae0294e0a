"""Tells a log's framing from what a model wrote: serialized messages, stream events, API responses and ids.

New shapes of log keep turning up, and the readers take what they don't know for text. This one check stands behind them
all. It judges a whole source, because a real answer may well quote a message or list some numbers.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

_QUOTE = r"""\\*["']"""
_CONTENT = rf"\b(content|value|text|parts){_QUOTE}?\s*[:=]"
# A list of people may well have the role "user", so that role needs a message's content after it.
_SPEAKER = rf"{_QUOTE}((assistant|gpt|ai|model){_QUOTE}|(user|system|human){_QUOTE}.{{1,80}}{_CONTENT})"
_EVENT = r"(^|\\n)(data: ?(\{|\[DONE\])|event: ?[\w.]+(\\n|$))"
_RESPONSE_KEYS = (
    *("finish_reason", "stop_reason", "finishReason", "done_reason"),
    *("completion_tokens", "prompt_tokens", "tokens_predicted", "eval_count"),
)
_MARKS = {
    "the events of a stream": rf"{_EVENT}|\bdelta{_QUOTE}?\s*[:=]\s*\w*[{{(].{{0,80}}{_CONTENT}",
    "serialized messages": rf"\b(role|from){_QUOTE}?\s*[:=]\s*{_SPEAKER}|\b[A-Z]\w*Message(Chunk)?\((content|id)=",
    "API responses": rf"\b({'|'.join(_RESPONSE_KEYS)}){_QUOTE}?\s*[:=]",
}
_PATTERNS = {kind: re.compile(pattern, re.MULTILINE) for kind, pattern in _MARKS.items()}
# Every mark holds a hint. A hint starts with plain letters, so a search for it is many times as fast.
_KEY_HINTS = [rf"{key}{_QUOTE}?\s*[:=]" for key in ("delta", "role", "from", *_RESPONSE_KEYS)]
_HINTS = [re.compile(hint) for hint in ("data:", "event:", "Message", *_KEY_HINTS)]
_STRUCTURE = re.compile(r"""\s*(\[\s*)*(\{\s*\\*["']|[A-Z]\w+\(\w+=)""")
_TOKEN_IDS = re.compile(r"(\w+\()?[\s\[(]*(-?\d{1,6}[\s,]++){15,}+[-\d\s\]),]*")
_RECORD_ID = re.compile(r"(chatcmpl|cmpl|msg|resp|req)[-_][\w-]+|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_JUDGED_AFTER = 200  # A source is judged after this many texts, and again at its end.
_MOST_FRAMING = 0.2  # Of a source's characters, a larger share stops the reading.


def framing_in(text: str) -> str | None:
    """The kind of framing that most of a text consists of, if any."""
    if _RECORD_ID.fullmatch(text.strip()):
        return "the ids of requests"
    if _TOKEN_IDS.fullmatch(text) and len(re.findall(r"\d{3}", text)) >= 8:
        return "token ids written out as text"
    if text.lstrip().startswith("```") or not any(hint.search(text) for hint in _HINTS):
        return None
    for kind, pattern in _PATTERNS.items():
        if pattern.search(text):
            marked = sum(len(line) + 1 for line in text.split("\n") if pattern.search(line))
            if _STRUCTURE.match(text) or 2 * marked > len(text):
                return kind
    return None


@dataclass
class FramingTally:
    texts: int = 0
    characters: int = 0
    framed: Counter[str] = field(default_factory=Counter)  # The number of characters of each kind of framing.
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, text: str) -> None:
        self.texts, self.characters = self.texts + 1, self.characters + len(text)
        if kind := framing_in(text):
            self.framed[kind] += len(text)
            self.examples.setdefault(kind, text.strip()[:100])

    def describe(self) -> str:
        ((kind, _),) = self.framed.most_common(1)
        share = self.framed.total() / self.characters
        return f"{share:.0%} of the text to count looks like {kind}, such as {self.examples[kind]!r}"

    def is_mostly_framing(self, is_over: bool) -> bool:
        return (is_over or self.texts >= _JUDGED_AFTER) and self.framed.total() > _MOST_FRAMING * self.characters
