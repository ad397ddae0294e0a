"""Paths as users give them, as they go into files that are handed on, and into commands that are printed."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from logitsurgery.surgery.options.fields import PathLike


def starts_as_gguf(path: PathLike) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"GGUF"


def relative_to(path: PathLike, folder: PathLike) -> str:
    """`path` as seen from `folder`. It starts with a dot, so that it can't be taken for a Hub id."""
    relative = os.path.relpath(os.path.realpath(path), os.path.realpath(folder))
    return relative if relative.startswith("../") else f"./{relative}"


def resolved_from(relative: str, folder: PathLike) -> str:
    """The inverse of `relative_to`."""
    return os.path.normpath(os.path.join(os.path.realpath(folder), relative))


def short(path: PathLike) -> str:
    """A path as a user would type it here: relative, if it lies in the working directory."""
    name = os.fspath(path)
    if os.path.isabs(name) and Path(name).is_relative_to(Path.cwd()):
        inside = str(Path(name).relative_to(Path.cwd()))
        return f"./{inside}" if inside.startswith(("-", "~")) else inside
    return name


def shareable(path: PathLike) -> str:
    """A name that says nothing of the folders around the working directory."""
    name = short(path)
    return Path(name).name if os.path.isabs(name) else name


def without_folders(names: Iterable[str]) -> dict[str, str]:
    """The last part of each name, numbered where two are alike."""
    shown: dict[str, str] = {}
    for name in names:
        last = Path(name).name or "folder"
        if name not in shown:
            shown[name] = f"{last} ({len(shown) + 1})" if last in shown.values() else last
    return shown


def without_paths(text: str, paths: Iterable[PathLike]) -> str:
    """`text`, with only the last part of each of these paths, whether it is spelt in full, in short or in a command."""
    given = [os.fspath(path) for path in paths if "/" in os.fspath(path)]
    last_of = without_folders(map(os.path.abspath, given))
    shown: dict[str, str] = {}
    for path in given:
        for spelling in (path, os.path.abspath(path), short(os.path.abspath(path))):
            last = last_of[os.path.abspath(path)]
            shown |= {spelling: last, _quoted(spelling): _quoted(last)}
    if not shown:
        return text
    pattern = r"(?<![\w./])(?:" + "|".join(map(re.escape, sorted(shown, key=len, reverse=True))) + ")"
    return re.sub(pattern, lambda match: shown[match[0]], text)


def without_any_path(message: str) -> str:
    """One of our own messages, with whatever looks like a local path cut down to its last part."""
    return re.sub(r"(?<![^\s(`'])(?:\.\.?|~|/[^\s/`]+)(?:/[^\s/`]+)+", lambda match: Path(match[0]).name, message)


def new_output(model: str, ending: str) -> str:
    """A path for a printed command to write to: the model's name and `ending`, numbered if that exists already."""
    path, number = Path(f"{Path(model).name}-{ending}").absolute(), 1
    if os.path.isabs(model) and Path.cwd().is_relative_to(model):  # Nothing is written into a model's folder.
        path = Path(model).with_name(path.name)
    stem, suffix = (path.stem, path.suffix) if path.suffix == ".json" else (path.name, "")
    while os.path.lexists(path):
        number += 1
        path = path.with_name(f"{stem}-{number}{suffix}")
    return short(path)


def command(*words: object) -> str:
    """A logitsurgery command line that a shell runs as it is."""
    return " ".join(["logitsurgery", *(_quoted(short(str(word))) for word in words)])


def _quoted(word: str) -> str:
    """A control character can't be printed, so it is written in the $'...' form of bash and zsh."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (
        chr(byte) if 32 <= byte < 127 and byte not in b"'\\`" else f"\\x{byte:02x}" for byte in os.fsencode(word)
    )
    return f"$'{''.join(escaped)}'"
