"""What was read of one source and what was not, and the warnings that follow from it."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from logitsurgery.surgery.corpus.embedded import unpack
from logitsurgery.surgery.corpus.framing import FramingTally, framing_in
from logitsurgery.surgery.corpus.messages import REASONING_KEYS
from logitsurgery.surgery.corpus.records import size_of
from logitsurgery.surgery.corpus.shapes import PROMPT_FIELDS, Reading
from logitsurgery.surgery.corpus.sources import CorpusSource
from logitsurgery.surgery.corpus.text import UNMARKED_UTF16

_NO_REPLY = re.compile(r"rejected|non_preferred|prompt|request|user|header|meta|(^|_)ids?$")
_NAMED = 20  # A warning names this many of the files that were left out.
_SURVEYED = 500  # The unread fields of this many records are measured.


@dataclass
class ReadSummary:
    """A tally that grows as a source is read."""

    records: int = 0
    skipped: int = 0
    first_problem: str | None = None
    started: bool = False
    finished: bool = False
    cut_off: bool = False  # A limit on tokens ended the reading at one of this source's documents.
    fields: set[str] = field(default_factory=set)  # The fields that were read.
    shapes: Counter[str] = field(default_factory=Counter)  # The records that gave samples, by their shape.
    characters: Counter[str] = field(default_factory=Counter)  # By top-level field, read or not.
    notices: Counter[str] = field(default_factory=Counter)  # Each is a sentence that lacks its opening number.
    framing: FramingTally = field(default_factory=FramingTally)
    not_replies: set[str] = field(default_factory=set)  # Top-level fields that hold something other than plain text.
    first_text: str | None = None  # The start of the first text that counted.

    def add_record(self, record: Any, reading: Reading) -> None:
        self.records += 1
        self.fields.update(reading.fields)
        if reading.samples:
            self.shapes[_shape_of(reading)] += 1
        if self.records <= _SURVEYED and isinstance(record, dict):
            self.characters.update({str(key).strip().lower(): size_of(value) for key, value in record.items()})
            self.not_replies.update(
                str(key).strip().lower() for key, value in record.items() if not _may_be_reply(value)
            )

    def why_no_tokens(self) -> str:
        if self.first_problem:
            return self.first_problem
        if self.notices:
            return ". ".join(f"{number:,} {notice}" for notice, number in self.notices.items())
        if self.fields - {"text"}:
            return "Only what the assistant writes counts: for prompts alone, use --all-roles or --generate"
        return "It holds no text"

    def warnings(self, source: CorpusSource) -> list[str]:
        warnings = [f"{source.name}: {number:,} {notice}." for notice, number in self.notices.items()]
        if source.left_out:
            names = ", ".join(path.name for path in source.left_out[:_NAMED])
            warnings.append(
                f"{source.name}: left out {len(source.left_out)} binary files or broken links "
                f"({names}{', ...' if len(source.left_out) > _NAMED else ''}). {UNMARKED_UTF16}"
            )
        if len(self.shapes) > 1:
            counted = ", ".join(f"{number:,} as {shape}" for shape, number in self.shapes.most_common(_NAMED))
            warnings.append(f"{source.name} has records of several shapes, and all were counted: {counted}.")
        if self.skipped:
            warnings.append(f"Skipped {self.skipped} bad records. The first: {self.first_problem}.")
        if self.framing.framed:
            warnings.append(f"{source.name}: {self.framing.describe()}. It was counted as it stands.")
        read = {name.partition(".")[0] for name in self.fields} | self.fields
        characters_read = sum(self.characters[name] for name in read)
        for name, characters in self.characters.most_common():
            if name not in read and characters > characters_read:
                warnings.append(
                    f"{source.name}: the field {name!r} was not read, and holds more text than "
                    f"{', '.join(sorted(self.fields))}. {self._advice_on(name)}"
                )
        return warnings

    def _advice_on(self, name: str) -> str:
        if name in self.not_replies or name in PROMPT_FIELDS or _NO_REPLY.search(name):
            return "It does not look like the model's replies."
        return f"If the model wrote it, pass --field {name}."


def _shape_of(reading: Reading) -> str:
    sample = reading.samples[0]
    kind = "text" if sample.text is not None else "token ids" if sample.ids is not None else "conversations"
    fields = [name for name in reading.fields if name not in (*PROMPT_FIELDS, *REASONING_KEYS) and "." not in name]
    return f"{kind} in {fields[-1]!r}" if fields else kind


def _may_be_reply(value: Any) -> bool:
    texts = value if isinstance(value, list) else [value]
    return all(text is None or (isinstance(unpack(text), str) and not framing_in(text)) for text in texts)
