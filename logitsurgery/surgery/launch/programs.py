"""Detects programs in which the preloaded library can't hook llama.cpp, and so can't log why rescue is off."""

import mmap
import shutil
import struct
from contextlib import suppress
from pathlib import Path

_ELF_64 = b"\x7fELF\x02\x01"
_INTERPRETER = 3  # The type of the segment that names the dynamic loader.


def why_closed(name: str) -> str | None:
    """Why rescue can't attach to the program `name`, if its executable shows a reason."""
    program = Path(shutil.which(name) or name).resolve()
    with suppress(OSError, ValueError, struct.error), program.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if content[: len(_ELF_64)] != _ELF_64:
            return None
        if program.name == "ollama":
            has_server = (program.parent.parent / "lib/ollama/llama-server").exists()
            return None if has_server else "it has no lib/ollama/llama-server, as Ollama 0.30 and later have"
        if content.find(b"ggml_") < 0:
            return None
        if not _has_loader(content):
            return "it is a static build, which no library can enter. Build llama.cpp with shared libraries"
        # For llama.cpp's own programs, the preloaded library logs this cause itself.
        if content.find(b"libllama") < 0 and not program.name.startswith("llama-"):
            return "it has llama.cpp compiled in, and not as shared libraries"
    return None


def _has_loader(content: mmap.mmap) -> bool:
    start, size, count = struct.unpack_from("<Q14xHH", content, 32)
    return any(struct.unpack_from("<I", content, start + at * size)[0] == _INTERPRETER for at in range(count))
