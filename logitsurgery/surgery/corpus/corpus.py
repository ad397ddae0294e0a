"""A corpus: its sources, read into documents.

A file holds records. A record gives samples: a text, a conversation or token ids. A tokenized sample is a document.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary
from logitsurgery.surgery.corpus.chat import ChatTemplate, Rendered, is_counted
from logitsurgery.surgery.corpus.documents import Document, Untokenized, tokenize
from logitsurgery.surgery.corpus.messages import BadRecord, Message, Tools, parts_of, whole_characters
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.corpus.records import TOO_DEEP, Notice, Unreadable
from logitsurgery.surgery.corpus.shapes import KNOWN_FIELDS, Reading, Sample, read_fields, read_record
from logitsurgery.surgery.corpus.sources import CorpusSource, find_source
from logitsurgery.surgery.corpus.summary import ReadSummary
from logitsurgery.surgery.options.fields import PathLike, Specs

T = TypeVar("T")
CONTEXT = 1024  # A model is run on at most this many tokens at once.
_SHOWN = 40  # The summary shows this many tokens of a source's first text.
_BATCH = 1 << 20  # The tokenizer is given this many characters at once.


def as_list(specs: Specs) -> list[PathLike]:
    return [specs] if isinstance(specs, str | os.PathLike) else list(specs)


class Corpus:
    """Its sources and options are fixed once it is made. Reading a source fills in that source's summary."""

    def __init__(
        self,
        specs: Specs,
        vocabulary: Vocabulary,
        *,
        options: ReadOptions | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        """`names` are what to call the sources, in place of what `specs` calls them."""
        self.options = options or ReadOptions()
        sources = [find_source(spec, self.options.encoding) for spec in as_list(specs)]
        if len({source.location for source in sources}) < len(sources):
            raise SurgeryError("A --corpus is named twice. To make a source count for more, use --weight.")
        if names is not None:
            sources = [replace(source, name=name) for source, name in zip(sources, names, strict=True)]
        self.sources = tuple(sources)
        self.vocabulary = vocabulary
        self.template = ChatTemplate(vocabulary)
        self.summaries = {source.name: ReadSummary() for source in sources}

    @property
    def paths(self) -> list[PathLike]:
        return [path for source in self.sources for path in source.paths]

    @property
    def truncated(self) -> bool:
        """Whether a limit on tokens stopped the reading."""
        return any(summary.cut_off for summary in self.summaries.values())

    def how_to_reread(self, source: CorpusSource) -> dict[str, Any]:
        options = self.options
        used = [name for name in options.field_names if name.lower() in self.summaries[source.name].fields]
        return {
            "location": source.location,
            "fields": used,
            "all_roles": options.all_roles,
            "encoding": options.encoding,
        }

    def each(self, source: CorpusSource, convert: Callable[[Sample], T]) -> Iterator[tuple[str, T]]:
        """`convert` of each sample, after the file and line that it came from."""
        summary = self.summaries[source.name] = ReadSummary()
        fields, wanted = self.options.field_names, self.options.wanted
        shard, shards = self.options.shard
        by_field = None  # The first record decides, so that --field can serve some sources and not others.
        for index, (place, record) in enumerate(self._records(source)):
            summary.started = True
            in_shard = index % shards == shard
            try:
                if isinstance(record, Unreadable):
                    raise BadRecord(record.reason)
                if by_field is None and isinstance(record, dict):
                    named = read_fields(record, fields)
                    by_field = named is not None
                    summary.fields.update(named.fields if named else ())
                if not in_shard:
                    continue
                reading = self._read(record, bool(by_field))
                converted = [convert(sample) for sample in reading.samples if wanted is None or wanted(sample.key)]
            except (BadRecord, RecursionError) as error:  # JSON inside strings can nest to any depth.
                if in_shard or not self.options.skip_bad_records:
                    self.reject(source, f"{place}: {error if isinstance(error, BadRecord) else TOO_DEEP}")
                continue
            if reading.failed:
                summary.notices["records are of requests that failed, and hold no reply"] += 1
            summary.add_record(record, reading)
            self._check_framing(source.name, is_over=False)
            yield from ((place, item) for item in converted)
        summary.started = summary.finished = True
        self._check_framing(source.name, is_over=True)

    def _records(self, source: CorpusSource) -> Iterator[tuple[str, Any]]:
        fields = self.options.field_names
        columns = KNOWN_FIELDS | {part.lower() for name in fields for part in (name, name.partition(".")[0])}
        for file, line, record in source.records(self.options.encoding, lambda name: name.strip().lower() in columns):
            if isinstance(record, Notice):
                self.summaries[source.name].notices[record.message] += 1
            else:
                yield f"{file}, line {line}", record

    def reject(self, source: CorpusSource, problem: str) -> None:
        """Stop at a bad record, or count it as skipped."""
        if not self.options.skip_bad_records:
            raise SurgeryError(f"{problem}. To skip such records, pass --skip-bad-records.") from None
        summary = self.summaries[source.name]
        summary.skipped += 1
        summary.first_problem = summary.first_problem or problem

    def _check_framing(self, source: str, is_over: bool) -> None:
        """This is no bad record, so --skip-bad-records does not get past it."""
        tally = self.summaries[source].framing
        if tally.is_mostly_framing(is_over):
            raise SurgeryError(
                f"{source}: {tally.describe()}. That is a log's framing, and no text that a model wrote. Save the "
                "replies alone, as JSONL with a `text` or as `messages`, or see the manual's page on corpora."
            )

    def _read(self, record: Any, by_field: bool) -> Reading:
        if self.options.by_line and isinstance(record, str):
            record = [line for line in record.split("\n") if line.strip()]
        if not by_field:
            return read_record(record)
        reading = read_fields(record, self.options.field_names)
        if reading is None:
            raise BadRecord(f"this record has no {' or '.join(self.options.field_names)}")
        return reading

    def _untokenized(self, sample: Sample, source: str) -> list[Untokenized]:
        if sample.ids is not None:
            return [Untokenized(self._document_of_ids(sample, source), sample.key)]
        if not self.options.allow_framing:
            replies = [message["content"] for message in sample.messages or () if is_counted(message)]
            for text in filter(None, [sample.text, *replies]):
                self.summaries[source].framing.add(text)
        if sample.messages is None:
            return [Untokenized(whole_characters(sample.text), sample.key)] if sample.text else []
        rendered = self._rendered(sample.messages, sample.tools, self.summaries[source])
        return [Untokenized(Rendered(whole_characters(one.text), one.spans), sample.key) for one in rendered]

    def _rendered(self, messages: list[Message], tools: Tools, summary: ReadSummary) -> list[Rendered]:
        replies = [message for message in messages if message["role"] == "assistant" and "weight" not in message]
        empty = sum(not is_counted(reply) for reply in replies)
        if empty:
            summary.notices["replies are empty"] += empty
        if self.options.all_roles:
            has_words = any(parts_of(message) for message in messages)
            return self.template.render_all_roles(messages, tools) if has_words else []
        rendered, as_plain_text = self.template.render(messages, tools)
        for kind, turns in as_plain_text.items():
            summary.notices[f"turns have {kind} that the chat template leaves out, counted here as plain text"] += turns
        return rendered

    def _document_of_ids(self, sample: Sample, source: str) -> Document:
        ids, size = sample.ids or [], self.vocabulary.size
        for token in ids:
            if not 0 <= token < size:
                raise BadRecord(f"the token id {token} is outside this model's 0 to {size - 1}")
        if sample.spelling and not self._spells(ids, sample.spelling):
            raise BadRecord("its token ids are another tokenizer's, as they do not spell its text. Use --field text")
        if sample.counted and not self.options.all_roles:
            return Document(ids, np.array(sample.counted, bool), source, sample.key)
        return Document(ids, np.ones(len(ids), bool), source, sample.key)

    def _spells(self, ids: list[int], text: str) -> bool:
        """The ids may be cut short, or have special tokens around the text, so the likeness need only be rough."""
        own = self.vocabulary.encode(text[:400])[: len(ids)]
        return 2 * len(set(own) & set(ids)) >= len(set(own))

    def _groups(self, source: CorpusSource, size: int) -> Iterator[list[Untokenized]]:
        group, characters = [], 0
        for _, items in self.each(source, lambda sample: self._untokenized(sample, source.name)):
            for item in (piece for whole in items for piece in whole.pieces()):
                group.append(item)
                characters += len(item)
                if characters >= size:
                    yield group
                    group, characters = [], 0
        yield group

    def batches(self, source: CorpusSource, size: int = _BATCH) -> Iterator[list[Document]]:
        """The tokenizer works on one batch, outside the interpreter's lock, while the caller uses the last."""
        with ThreadPoolExecutor(1) as pool:
            running = None
            for group in self._groups(source, size):
                finished, running = running, pool.submit(tokenize, group, source.name, self.vocabulary)
                if finished:
                    yield self._noted(finished.result())
            if running:
                yield self._noted(running.result())

    def _noted(self, documents: list[Document]) -> list[Document]:
        """Keep the start of a source's first text, so that the user can see whether the right part was read."""
        for document in documents:
            summary = self.summaries[document.source]
            if summary.first_text is not None:
                break
            summary.first_text = self.vocabulary.text(*document.counted_ids[:_SHOWN]) or None
        return documents

    def documents(self, source: CorpusSource) -> Iterator[Document]:
        return chain.from_iterable(self.batches(source, 1 << 15))

    def first_tokens(self, limit: int) -> Iterator[Document]:
        """At most `limit` counted tokens, shared evenly among the sources."""
        streams = [self.documents(source) for source in self.sources]
        for document, left in _in_turn(streams, limit, lambda one: len(one.counted_ids)):
            if left > 0:
                yield replace(document, ids=list(document.counted_ids[:left]), counted=None)
            else:
                self.summaries[document.source].cut_off = True

    def windows(self, limit: int, length: int) -> list[Document]:
        """Pieces of at most `length` ids that a model can run, with at most `limit` positions to score in all."""
        start = self.vocabulary.start
        streams: list[Iterator[Document]] = [
            (window for document in self.documents(source) for window in document.windows(length, start))
            for source in self.sources
        ]
        windows, left_over = share_windows(streams, limit)
        if left_over:
            self.summaries[left_over.source].cut_off = True
        self.check_read({window.source for window in windows})
        return windows

    def check_fields(self) -> None:
        """Refuse a --field that matched nothing."""
        summaries = self.summaries.values()
        if not all(summary.started for summary in summaries):
            return
        for name in self.options.field_names:
            if not any(name.lower() in summary.fields for summary in summaries):
                raise SurgeryError(f"--field {name} is in no source's first record.")

    def check_read(self, gave_tokens: set[str]) -> None:
        """Refuse a --field that matched nothing, and a source that ended without giving a token."""
        self.check_fields()
        for name, summary in self.summaries.items():
            self._check_framing(name, is_over=True)
            if name not in gave_tokens and summary.finished and not summary.cut_off:
                raise SurgeryError(f"{name} gave no tokens. {summary.why_no_tokens()}.")

    def warnings(self) -> list[str]:
        return [warning for source in self.sources for warning in self.summaries[source.name].warnings(source)]


def share_windows(streams: list[Iterator[Document]], limit: int) -> tuple[list[Document], Document | None]:
    """Windows with at most `limit` positions, shared evenly among the streams; and the first one left over."""
    share = -(-limit // max(1, len(streams)))
    cut = [(window.first_positions(share) for window in stream) for stream in streams]
    taken = list(_in_turn(cut, limit, lambda window: len(window.positions)))
    left_over = next((window for window, left in taken if left <= 0), None)
    return [window.first_positions(left) for window, left in taken if left > 0], left_over


def _in_turn(
    streams: Sequence[Iterator[Document]], limit: int, size: Callable[[Document], int]
) -> Iterator[tuple[Document, int]]:
    """Documents from whichever stream has given least, each with what is left of `limit`. Ends one past the limit."""
    given = dict.fromkeys(streams, 0)
    while given:
        stream = min(given, key=given.__getitem__)
        document = next(stream, None)
        if document is None:
            del given[stream]
            continue
        yield document, limit
        if limit <= 0:
            return
        given[stream] += size(document)
        limit -= size(document)
