"""Opens a file as text the way people save it: compressed or not, in any Unicode encoding, with any line ends."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from logitsurgery.errors import SurgeryError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STDIN = Path("-")
_SAMPLE = 1 << 18  # bytes that the encoding is told from
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Undecodable bytes become a lone surrogate, so that the record that holds them can be named or skipped.
UNDECODABLE = "\udcff"
codecs.register_error("logitsurgery", lambda error: (UNDECODABLE, getattr(error, "end", 0)))


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """`encoding` applies to files that do not prove to be Unicode."""
    try:
        with ExitStack() as stack:
            stream: Any = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
            stream = io.BufferedReader(_Whole(stream), _SAMPLE)
            if stream.peek(4).startswith(b"\x1f\x8b"):
                stream = io.BufferedReader(_Whole(gzip.GzipFile(fileobj=stream)), _SAMPLE)
            elif stream.peek(4).startswith(b"\x28\xb5\x2f\xfd"):
                stream = io.BufferedReader(_Whole(zstd.ZstdFile(stream)), _SAMPLE)
            yield io.TextIOWrapper(stream, _encoding(stream.peek(_SAMPLE), encoding), errors="logitsurgery")
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise SurgeryError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}.") from error


def read_text(path: Path) -> str:
    with open_text(path) as stream:
        text = stream.read()
    if UNDECODABLE in text:
        line = text.count("\n", 0, text.index(UNDECODABLE)) + 1
        raise SurgeryError(f"{path}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8.")
    return text


def looks_binary(start: str) -> bool:
    """One stray NUL does not make a text binary."""
    nuls = start[:4096].count("\0")
    return nuls > 2 or (nuls > 0 and UNDECODABLE in start[:4096])


def _encoding(start: bytes, stated: str | None) -> str:
    if marked := next((name for mark, name in _MARKS if start.startswith(mark)), None):
        return marked
    even, odd = start[0::2].count(0), start[1::2].count(0)  # UTF-16 gives ASCII a zero byte, always on one side
    if max(even, odd) > len(start) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        proven = not codecs.getincrementaldecoder("utf-8")().decode(start).isascii()
    except UnicodeDecodeError:
        proven = False
    return "utf-8" if proven else stated or "utf-8"


class _Whole(io.RawIOBase):
    """Fills each buffer whole, so that `peek` sees enough of a pipe, and never closes what it reads."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return int(self._stream.readinto(buffer))
