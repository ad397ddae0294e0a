"""Opens a file as text the way people save it: compressed or not, in any Unicode encoding, with any line ends."""

import io
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from xopen import xopen

from logitsurgery.errors import SurgeryError, first_line
from logitsurgery.runtime_patch.format.limits import (
    MAX_SMALL_FILE,
    read_stream,
)

STDIN = Path("-")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
# Python's `surrogateescape` turns a byte that it can't decode into one of these, so its record can be named or skipped.
UNDECODABLE = re.compile("[\udc80-\udcff]")
UNMARKED_UTF16 = "For UTF-16 with no byte-order mark, pass --encoding utf-16-le or utf-16-be."
_NOT_TEXT = re.compile("[\0-\x08\ufffd]")
_TEXT_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))")  # xopen goes by the first three bytes alone.
_SAMPLE = 1 << 18  # The encoding is told from this many bytes.


class BinaryFile(SurgeryError):
    """A file that holds no text."""


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """`encoding` applies to files that do not prove to be Unicode."""
    try:
        with ExitStack() as stack:
            # Opened by its descriptor, a file has no name, so xopen goes by its content and not by its suffix.
            file: Any = (
                sys.stdin.buffer if path == STDIN else stack.enter_context(open(os.open(path, os.O_RDONLY), "rb"))
            )
            # pzstd's files open with a frame that xopen does not know, so only their suffix tells what they are.
            is_zstd = path.suffix.lower() in (".zst", ".zstd")
            is_text = hasattr(file, "peek") and _TEXT_LIKE_BZIP2.match(file.peek(10))
            unpacked: Any = file if is_text else xopen(file, "rb", threads=0, format="zst" if is_zstd else None)
            buffer = io.BufferedReader(unpacked, _SAMPLE)
            stack.callback(buffer.detach)  # Otherwise the buffer would close standard input.
            start = buffer.peek(_SAMPLE)
            encoding = _encoding(start, encoding)
            if _is_binary(start[:4096], encoding):
                raise BinaryFile(
                    f"{path} is a binary file. A corpus is text, JSON, JSONL, CSV, TSV, Parquet or Arrow. "
                    f"{UNMARKED_UTF16}"
                )
            text = io.TextIOWrapper(buffer, encoding, errors="surrogateescape")
            stack.callback(text.detach)
            yield text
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
    # This reads a byte-order mark, or else the zero bytes that UTF-16 and UTF-32 give an opening ASCII character.
    detected = json.detect_encoding(start)
    if stated is None or detected != "utf-8":
        return detected
    # One folder can hold both UTF-8 and legacy files. The sample may end inside its last character.
    as_utf8 = start.decode(errors="surrogateescape")
    whole_characters = as_utf8[:-3] if len(start) >= _SAMPLE else as_utf8
    return stated if whole_characters.isascii() or has_undecodable(whole_characters) else "utf-8"


def _is_binary(start: bytes, encoding: str) -> bool:
    """One stray zero byte does not make a text binary, and a byte-order mark proves that it is none."""
    has_mark = json.detect_encoding(start) in ("utf-8-sig", "utf-16", "utf-32")
    return not has_mark and b"\0" in start and len(_NOT_TEXT.findall(start.decode(encoding, "replace"))) > 1
