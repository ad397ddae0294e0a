"""Finds the C library preloaded into llama.cpp. Screens are named and checked through it, so Python and C agree."""

import ctypes
import importlib.util
import sys
from ctypes import c_bool, c_char_p, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

_NAME_BYTES = 80


def library_path() -> str | None:
    spec = importlib.util.find_spec("logitsurgery.runtime_patch.engines.llama_cpp._preload")
    return spec.origin if spec else None


def why_unusable() -> str | None:
    path = library_path()
    if path is None:
        return f"its library is built only on Linux for x86-64 and aarch64, with a C compiler (this is {sys.platform})"
    if " " in path or ":" in path:
        return f"LD_PRELOAD can't hold the path {path}, which has a space or a colon. Install logitsurgery elsewhere"
    return None


@cache
def _library() -> Any:
    library = ctypes.CDLL(library_path())
    library.logitsurgery_name_screen.argtypes = (c_void_p, c_int64, c_int64, c_int64, c_char_p)
    library.logitsurgery_seal_screen.argtypes = (c_void_p, c_int64, c_char_p)
    library.logitsurgery_screen_is_whole.argtypes = (c_char_p, c_int64, c_int64)
    library.logitsurgery_screen_is_whole.restype = c_bool
    return library


def name_screen(head: Any) -> str:
    """The file name for the screen of a `GgufTensor`. The name hashes the tensor's type, shape and every byte."""
    name = ctypes.create_string_buffer(_NAME_BYTES)
    content = head.mapped()
    _library().logitsurgery_name_screen(content.ctypes.data, content.nbytes, head.kind, head.shape[0], name)
    return name.value.decode()


def seal_screen(content: bytearray, name: str) -> None:
    """Write the checksum into a screen file's header."""
    _library().logitsurgery_seal_screen(
        (ctypes.c_char * len(content)).from_buffer(content), len(content), name.encode()
    )


def screen_is_whole(path: Path, rows: int, hidden_size: int) -> bool:
    return _library().logitsurgery_screen_is_whole(bytes(path), rows, hidden_size)
