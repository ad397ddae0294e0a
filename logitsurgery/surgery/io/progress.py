"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from contextvars import ContextVar
from typing import TextIO

_LOG_EVERY = 10.0  # A log gets a line after this many seconds.
_quiet = ContextVar("quiet", default=False)


def write_to(stream: TextIO, text: str) -> None:
    """Write to stdout or stderr. A reader that has gone, as `head` does, is no failure of the command."""
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        # Python flushes the stream again as it exits, and would fail again.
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
        # transformers switches the Hub client's bars along with its own, so those are put back last.
        if hub_was_on:
            hub.enable_progress_bars()
        else:
            hub.disable_progress_bars()


@contextmanager
def hidden_if_quiet() -> Iterator[None]:
    """For a library whose bars have no switch. Under `quiet`, what it writes to stderr is dropped."""
    if not _quiet.get():
        yield
        return
    with redirect_stderr(io.StringIO()):
        yield


def announce(text: str) -> None:
    """Say that something slow is starting."""
    if not _quiet.get():
        write_to(sys.stderr, f"{text}\n")


@contextmanager
def progress(label: str, unit: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the amount of work just done."""
    if _quiet.get():
        yield lambda _amount: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    if console.is_terminal:
        columns = (TextColumn(label), BarColumn(), TextColumn(f"{{task.completed:,.0f}} {unit}"), TimeElapsedColumn())
        with Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total)
            yield lambda amount: bar.advance(task, amount)
        return

    done, shown = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if time.monotonic() - shown >= _LOG_EVERY:
            shown = time.monotonic()
            of_total = f" of {total:,}" if total else ""
            write_to(sys.stderr, f"{label}: {done:,}{of_total} {unit}\n")

    yield advance
