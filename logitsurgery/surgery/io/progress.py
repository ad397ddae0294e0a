"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from contextvars import ContextVar, copy_context
from types import SimpleNamespace
from typing import Any, TextIO

from logitsurgery.surgery.io.printable import printable

_SLOW_SECONDS = 3.0  # A stage is named after this long, and a log gets a line of progress this often.
_quiet = ContextVar("quiet", default=False)


def write_to(stream: TextIO, text: str) -> None:
    """Write to stdout or stderr. A closed pipe, as after `| head`, is no failure of the command."""
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        # Python flushes the stream at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


@contextmanager
def quiet() -> Iterator[None]:
    """Show no progress inside this block: neither logitsurgery's, nor that of transformers or the Hub client."""
    from huggingface_hub import utils as hub
    from transformers.utils import logging as transformers

    transformers_was_on, hub_was_on = transformers.is_progress_bar_enabled(), not hub.are_progress_bars_disabled()
    token = _quiet.set(True)
    transformers.disable_progress_bar()
    hub.disable_progress_bars()
    try:
        yield
    finally:
        _quiet.reset(token)
        if transformers_was_on:
            transformers.enable_progress_bar()
        # transformers switches the Hub client's bars along with its own, so the Hub client's are restored last.
        if hub_was_on:
            hub.enable_progress_bars()
        else:
            hub.disable_progress_bars()


@contextmanager
def hidden_if_quiet() -> Iterator[None]:
    """Under `quiet`, drop what this block writes to stderr. Meant for a library whose bars can't be turned off."""
    if not _quiet.get():
        yield
        return
    with redirect_stderr(io.StringIO()):
        yield


def announce(text: str) -> None:
    """Say that something slow is starting."""
    if not _quiet.get():
        write_to(sys.stderr, printable(f"{text}\n"))


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Announce `name` if the block or the decorated function takes more than a few seconds."""
    timer = threading.Timer(_SLOW_SECONDS, copy_context().run, (announce, f"{name}..."))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def progress(label: str, unit: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the amount of work just done."""
    from tqdm import tqdm

    style: dict[str, Any] = {}
    if not sys.stderr.isatty():  # tqdm redraws one line with carriage returns, and a log needs whole lines.
        lines = SimpleNamespace(write=lambda text: announce(text.strip()) if text.strip() else None)
        style = {"file": lines, "ncols": 0, "position": 0, "delay": _SLOW_SECONDS, "mininterval": _SLOW_SECONDS}
    with tqdm(desc=label, total=total, unit=f" {unit}", miniters=1, leave=False, disable=_quiet.get(), **style) as bar:
        yield bar.update
