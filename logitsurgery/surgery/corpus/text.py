"""Opens a file as text the way people save it: compressed or not, in any Unicode encoding, with any line ends."""

import codecs
import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from xopen import xopen

from logitsurgery.errors import SurgeryError, first_line
from logitsurgery.runtime_patch.format.limits import MAX_SMALL_FILE, read_stream

STDIN = Path("-")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
# `surrogateescape` turns each undecodable byte into a lone surrogate, so that a bad record can be named or skipped.
UNDECODABLE = re.compile("[\udc80-\udcff]")
UNMARKED_UTF16 = "For UTF-16 with no byte-order mark, pass --encoding utf-16-le or utf-16-be."
_NOT_TEXT = re.compile("[\0-\x08\ufffd]")
_SAMPLE = 1 << 18  # How many bytes at the start of a file decide the encoding.


class BinaryFile(SurgeryError):
    """A file that holds no text."""


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a file, or `STDIN`, as text. `encoding` applies only to a file that is not recognized as Unicode."""
    try:
        file: Any = xopen(sys.stdin.buffer if path == STDIN else path, "rb", threads=0)
        with io.BufferedReader(file, _SAMPLE) as buffer:
            start = buffer.peek()
            encoding = _encoding(start, encoding)
            if _is_binary(start[:4096], encoding):
                raise BinaryFile(
                    f"{path} is a binary file. A corpus is text, JSON, JSONL, CSV, TSV, Parquet or Arrow. "
                    f"{UNMARKED_UTF16}"
                )
            yield io.TextIOWrapper(buffer, encoding, errors="surrogateescape")
    except SurgeryError:
        raise
    except UnicodeError as error:
        raise SurgeryError(f"Can't read {path} as {encoding}: {error}. {UNMARKED_UTF16}") from error
    except Exception as error:  # Each decompressor has an error class of its own.
        raise SurgeryError(f"Can't read {path}: {getattr(error, 'strerror', None) or first_line(error)}.") from error


def read_text(path: Path) -> str:
    with open_text(path) as stream:
        text = read_stream(stream, MAX_SMALL_FILE, path)
    undecodable = UNDECODABLE.search(text)
    if undecodable:
        line = text.count("\n", 0, undecodable.start()) + 1
        raise SurgeryError(f"{path}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.")
    return text


def has_undecodable(text: str) -> bool:
    try:
        text.encode()  # Encoding is many times faster than a search.
    except UnicodeEncodeError:
        return True
    return False


def _encoding(start: bytes, stated: str | None) -> str:
    """`--encoding` covers all sources, and would silently garble the Unicode files among them, so those are exempt."""
    detected = json.detect_encoding(start)  # Goes by a byte-order mark, or by the zero bytes of an ASCII character.
    if stated is None or detected != "utf-8":
        return detected
    as_utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(start)
    return stated if as_utf8.isascii() or has_undecodable(as_utf8) else "utf-8"


def _is_binary(start: bytes, encoding: str) -> bool:
    """A binary file has no byte-order mark, a zero byte, and more than one character that text does not hold."""
    has_mark = json.detect_encoding(start) in ("utf-8-sig", "utf-16", "utf-32")
    return not has_mark and b"\0" in start and len(_NOT_TEXT.findall(start.decode(encoding, "replace"))) > 1
