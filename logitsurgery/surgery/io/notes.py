"""Private notes: the paths and the documents' hashes that a file which is handed on may not hold.

They stay on the machine that made the file, which names its note by a keyed hash that tells nothing of the content.
"""

import glob
import hashlib
import hmac
import json
import os
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.io.paths import relative_to, resolved_from
from logitsurgery.surgery.io.progress import announce
from logitsurgery.surgery.io.storage import read_json_object, staged_file, write_json
from logitsurgery.surgery.options.fields import PathLike


def _folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state"), "logitsurgery").absolute()


def write_note(facts: Mapping[str, Any]) -> str | None:
    """The note's name, which is the same for the same facts. None if this user has no place for notes."""
    folder = _folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (folder / "key").exists():
            with staged_file(folder / "key") as partial:
                partial.write_bytes(secrets.token_bytes(32))
        content = json.dumps(facts, sort_keys=True).encode()
        name = hmac.new((folder / "key").read_bytes(), content, hashlib.sha256).hexdigest()[:32]
        write_json(folder / f"{name}.json", facts, indent=None)
    except (OSError, SurgeryError):
        announce(f"Can't write to {folder}, so verify will need --reference and --corpus. XDG_STATE_HOME moves it.")
        return None
    return name


def read_note(name: Any) -> dict[str, Any]:
    """It is empty if the note was written on another machine, or by another user."""
    if isinstance(name, str) and re.fullmatch("[0-9a-f]{32}", name):
        with suppress(SurgeryError):
            return read_json_object(_folder() / f"{name}.json")
    return {}


def place_of(path: PathLike, home: PathLike) -> dict[str, str]:
    """Where `path` lies, for the note of a file in `home`. It still holds after both are moved, or only that file."""
    return {"path": relative_to(path, home), "absolute": os.path.realpath(path)}


def path_at(place: Mapping[str, Any], home: PathLike) -> str:
    """The inverse of `place_of`. A keepset and an older checkpoint store only the relative path."""
    beside = resolved_from(place["path"], home)
    return beside if os.path.exists(beside) or glob.glob(beside, recursive=True) else place.get("absolute", beside)
