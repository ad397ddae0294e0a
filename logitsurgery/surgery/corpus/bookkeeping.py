"""A chat tool's log gives each line a `type`. Some lines are messages, and the others are its own bookkeeping.

Those may have a `content` too, such as a prompt that waits in a queue, but no model wrote it.
"""

from itertools import chain
from typing import Any

from logitsurgery.surgery.corpus.messages import BadRecord, is_message
from logitsurgery.surgery.corpus.records import MAX_RECORD, Notice, Records, size_of
from logitsurgery.surgery.corpus.shapes import read_record

_LOOKED_AHEAD = 1000  # A log's first message is looked for in this many records.


def without_bookkeeping(records: Records) -> Records:
    ahead: list[tuple[int, Any]] = []
    size, is_log = 0, False
    for line, record in records:
        if not ahead and not _type_of(record):
            yield line, record
            continue
        ahead.append((line, record))
        size += size_of(record)
        is_log = _shows_a_log(record)
        if is_log or len(ahead) == _LOOKED_AHEAD or size > MAX_RECORD:
            break
    for line, record in chain(ahead, records):
        is_log = is_log or _shows_a_log(record)
        if is_log and _is_bookkeeping(record):
            yield line, Notice(f"records of the type {_type_of(record)!r} are no messages, and were not counted")
        else:
            yield line, record


def _type_of(record: Any) -> str | None:
    kind = record.get("type") if isinstance(record, dict) else None
    return kind[:40] if isinstance(kind, str) else None


def _shows_a_log(record: Any) -> bool:
    """A text's `type` may be "tool" or "system" by chance. A log wraps its messages, or has the assistant's."""
    if not _is_logged_message(record):
        return False
    return _type_of(record) in ("assistant", "ai") or any(map(is_message, record.values()))


def _is_logged_message(record: Any) -> bool:
    return bool(_type_of(record)) and any(map(is_message, [record, *record.values()]))


def _is_bookkeeping(record: Any) -> bool:
    if not _type_of(record) or _is_logged_message(record):
        return False
    try:
        return all(sample.text is not None for sample in read_record(record).samples)
    except (BadRecord, RecursionError):
        return True
