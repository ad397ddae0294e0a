"""A corpus: its sources read into documents, with an account of what was read and what was not."""

import codecs
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.chat import ChatTemplate, Rendered
from logitsurgery.surgery.corpus.documents import Document, Pending, tokenize
from logitsurgery.surgery.corpus.messages import BadRecord
from logitsurgery.surgery.corpus.records import Bad
from logitsurgery.surgery.corpus.shapes import KNOWN_FIELDS, Sample, read_fields, read_record
from logitsurgery.surgery.corpus.sources import CorpusSource, find_source
from logitsurgery.surgery.io.storage import PathLike

Specs = PathLike | Sequence[PathLike]
CONTEXT = 1024  # the most tokens that a model is run on at once
_BATCH = 1 << 20  # characters handed to the tokenizer at once
_SURVEYED = 500  # records of each source whose unread fields are measured


def as_list(specs: Specs) -> list[PathLike]:
    return [specs] if isinstance(specs, str | os.PathLike) else list(specs)


@dataclass
class Account:
    """What was read of one source."""

    records: int = 0
    skipped: int = 0
    first_problem: str | None = None
    started: bool = False
    finished: bool = False
    cut_off: bool = False  # its first document came after the limit
    fields: set[str] = field(default_factory=set)
    characters: Counter[str] = field(default_factory=Counter)  # by top-level field


class Corpus:
    def __init__(
        self,
        specs: Specs,
        vocabulary: Vocabulary,
        fields: Sequence[str] = (),
        all_roles: bool = False,
        skip_bad: bool = False,
        encoding: str | None = None,
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        try:
            encoding and codecs.lookup(encoding) and b"".decode(encoding)
        except LookupError as error:
            raise SurgeryError(f"--encoding {encoding} is unknown. Try utf-8, utf-16 or cp1252.") from error
        self.sources = [find_source(spec) for spec in as_list(specs)]
        if len({source.location for source in self.sources}) < len(self.sources):
            raise SurgeryError("A --corpus is named twice. To make a source count for more, use --weight.")
        self.fields = [fields] if isinstance(fields, str) else list(fields)
        self.vocabulary, self.template = vocabulary, ChatTemplate(vocabulary.tokenizer)
        self.all_roles, self.skip_bad, self.encoding, self.shard = all_roles, skip_bad, encoding, shard
        self.accounts = {source.name: Account() for source in self.sources}
        self.wanted: Callable[[int], bool] = lambda _key: True  # by a document's hash
        self.by_line = False  # whether each line of plain text is a sample
        self.truncated = False  # whether a limit stopped the reading

    @property
    def paths(self) -> list[PathLike]:
        return [path for source in self.sources for path in source.paths]

    def rename(self, names: Sequence[str]) -> None:
        self.sources = [replace(source, name=name) for source, name in zip(self.sources, names, strict=True)]
        self.accounts = {name: Account() for name in names}

    def reading(self, source: CorpusSource) -> dict[str, Any]:
        """What it takes to read a source again in the same way."""
        used = [name for name in self.fields if name.lower() in self.accounts[source.name].fields]
        options = {"fields": used, "all_roles": self.all_roles, "encoding": self.encoding}
        return {"location": source.location, **options}

    def each(self, source: CorpusSource, convert: Callable[[Sample], Any]) -> Iterator[Any]:
        """`convert` of each sample of this shard. A bad record is an error with its place, or is skipped."""
        account = self.accounts[source.name] = Account()
        columns = {part.lower() for name in self.fields for part in (name, name.partition(".")[0])} | KNOWN_FIELDS
        by_field = None  # decided by the first record, so that --field can serve some sources and not others
        records = source.records(self.encoding, lambda name: name.strip().lower() in columns)
        for index, (file, line, record) in enumerate(records):
            mine, account.started = index % self.shard[1] == self.shard[0], True
            try:
                if isinstance(record, Bad):
                    raise BadRecord(record.reason)
                if by_field is None and isinstance(record, dict):
                    named = read_fields(record, self.fields)
                    by_field = bool(named)
                    account.fields.update(named[1] if named else ())
                if not mine:
                    continue
                if self.by_line and isinstance(record, str):
                    record = [text for text in record.split("\n") if text.strip()]
                reading = read_fields(record, self.fields) if by_field else read_record(record)
                if reading is None:
                    raise BadRecord(f"this record has no {' or '.join(self.fields)}")
                converted = [convert(sample) for sample in reading[0] if self.wanted(sample.key)]
            except BadRecord as error:
                problem = f"{file}, line {line}: {error}"
                if not self.skip_bad:
                    raise SurgeryError(f"{problem}. To skip such records, pass --skip-bad-records.") from None
                account.skipped += mine
                account.first_problem = account.first_problem or problem
                continue
            account.records += 1
            account.fields.update(reading[1])
            if account.records <= _SURVEYED and isinstance(record, dict):
                account.characters.update({str(key).strip().lower(): _size(value) for key, value in record.items()})
            yield from converted
        account.started = account.finished = True

    def _pending(self, sample: Sample, source: str) -> list[Pending]:
        if sample.ids is not None:
            if outside := [token for token in sample.ids if not 0 <= token < self.vocabulary.size]:
                raise BadRecord(f"the token id {outside[0]} is outside this model's 0 to {self.vocabulary.size - 1}")
            counted = np.array(sample.counted if sample.counted and not self.all_roles else [True] * len(sample.ids))
            return [Pending(Document(sample.ids, counted.astype(bool), source, sample.key), sample.key)]
        if sample.messages is None:
            return [Pending(_unicode(sample.text), sample.key)] if sample.text else []
        rendered = self.template.render(sample.messages, sample.tools)
        if self.all_roles:
            rendered = [Rendered(rendered[0].text, [(0, len(rendered[0].text))])]
        return [Pending(Rendered(_unicode(one.text), one.spans), sample.key) for one in rendered if one.spans]

    def batches(self, source: CorpusSource, size: int = _BATCH) -> Iterator[list[Document]]:
        """The tokenizer works on one batch, outside the interpreter's lock, while the caller uses the last."""

        def groups() -> Iterator[list[Pending]]:
            group, characters = [], 0
            for item in chain.from_iterable(self.each(source, lambda sample: self._pending(sample, source.name))):
                group.append(item)
                characters += len(item)
                if characters >= size:
                    yield group
                    group, characters = [], 0
            yield group

        with ThreadPoolExecutor(1) as pool:
            running = None
            for group in groups():
                finished, running = running, pool.submit(tokenize, group, source.name, self.vocabulary)
                if finished:
                    yield finished.result()
            if running:
                yield running.result()

    def documents(self, source: CorpusSource) -> Iterator[Document]:
        return chain.from_iterable(self.batches(source, 1 << 15))

    def first_tokens(self, limit: int) -> Iterator[Document]:
        """At most `limit` counted tokens, shared evenly among the sources."""
        for document, left in _in_turn(
            list(map(self.documents, self.sources)), limit, lambda one: len(one.counted_ids)
        ):
            self.truncated = self.accounts[document.source].cut_off = left <= 0
            if left > 0:
                yield replace(document, ids=list(document.counted_ids[:left]), counted=None)

    def windows(self, limit: int, length: int) -> list[Document]:
        """Pieces of at most `length` ids that a model can run, with at most `limit` positions to score in all."""
        start = self.vocabulary.start
        streams: list[Iterator[Document]] = [
            (window for document in self.documents(source) for window in document.windows(length, start))
            for source in self.sources
        ]
        windows, extra = share_windows(streams, limit)
        if extra:
            self.truncated = self.accounts[extra.source].cut_off = True
        self.check_read({window.source for window in windows})
        return windows

    def check_fields(self) -> None:
        accounts = self.accounts.values()
        missing = [name for name in self.fields if not any(name.lower() in one.fields for one in accounts)]
        if missing and all(one.started for one in accounts):
            raise SurgeryError(f"--field {missing[0]} is in no source's first record.")

    def check_read(self, productive: set[str]) -> None:
        """Refuse a --field that matched nothing, and a source that ended without giving a token."""
        self.check_fields()
        for name, account in self.accounts.items():
            if name not in productive and account.finished and not account.cut_off:
                why = account.first_problem or (
                    "Only what the assistant writes counts: for prompts alone, use --all-roles or --generate"
                    if account.fields - {"text"}
                    else "It holds no text"
                )
                raise SurgeryError(f"{name} gave no tokens. {why}.")

    def warnings(self) -> list[str]:
        warnings = []
        for source in self.sources:
            account = self.accounts[source.name]
            if source.left_out:
                warnings.append(
                    f"{source.name}: left out {len(source.left_out)} binary files ({source.left_out[0].name})."
                )
            if account.skipped:
                warnings.append(f"Skipped {account.skipped} bad records. The first: {account.first_problem}.")
            read = {name.partition(".")[0] for name in account.fields} | account.fields
            amount = sum(account.characters[name] for name in read)
            for name, size in account.characters.most_common():
                if name not in read and size > amount:
                    warnings.append(
                        f"{source.name}: the field {name!r} was not read, and holds more text than "
                        f"{', '.join(sorted(account.fields))}. To read it, pass --field {name}."
                    )
        return warnings


def share_windows(streams: list[Iterator[Document]], limit: int) -> tuple[list[Document], Document | None]:
    """Windows with at most `limit` positions, shared evenly among the streams; and the first one left over."""
    share = -(-limit // max(1, len(streams)))
    cut = [(window.first_positions(share) for window in stream) for stream in streams]
    taken = list(_in_turn(cut, limit, lambda window: len(window.positions)))
    extra = next((window for window, left in taken if left <= 0), None)
    return [window.first_positions(left) for window, left in taken if left > 0], extra


def _in_turn(
    streams: Sequence[Iterator[Document]], limit: int, size: Callable[[Document], int]
) -> Iterator[tuple[Document, int]]:
    """Documents from whichever stream has given least, each with what is left of `limit`. Ends one past the limit."""
    given = dict.fromkeys(streams, 0)
    while given:
        stream = min(given, key=given.__getitem__)
        if (document := next(stream, None)) is None:
            del given[stream]
            continue
        yield document, limit
        if limit <= 0:
            return
        given[stream] += size(document)
        limit -= size(document)


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else int(type(value) is int)


def _unicode(text: str) -> str:
    """JSON can hold half of a surrogate pair, which the tokenizer refuses."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRecord(f"the text holds {text[error.start]!a}, half of a Unicode surrogate pair") from error
    return text
