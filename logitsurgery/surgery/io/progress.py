"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import io
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import TextIO

from logitsurgery.surgery.io.printable import printable

_LOG_EVERY = 3.0  # A log gets a line after this many seconds.
_LONGEST_SILENCE = 4.0
_quiet = ContextVar("quiet", default=False)
_silent_since = time.monotonic()  # Infinite while a bar is on the terminal.
_stages = ["Working"]  # What the program is doing, with the innermost stage last.


def write_to(stream: TextIO, text: str) -> None:
    """Write to stdout or stderr. A reader that has gone, as `head` does, is no failure of the command."""
    global _silent_since
    _silent_since = max(_silent_since, time.monotonic())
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
        write_to(sys.stderr, printable(f"{text}\n"))


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Names what a block or a function does, for the heartbeat."""
    _stages.append(name)
    try:
        yield
    finally:
        _stages.remove(name)


@contextmanager
def heartbeat() -> Iterator[None]:
    """Name the current stage whenever this block has been silent for a few seconds, as while torch or a model loads."""
    start, stream, is_over = time.monotonic(), sys.stderr, threading.Event()

    def beat() -> None:
        while not is_over.wait(_LONGEST_SILENCE / 8):
            if time.monotonic() - max(_silent_since, start) >= _LONGEST_SILENCE:
                with suppress(OSError):
                    write_to(stream, printable(f"{_stages[-1]}, {time.monotonic() - start:.0f} s into the run.\n"))

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


@contextmanager
def progress(label: str, unit: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the amount of work just done."""
    global _silent_since
    if _quiet.get():
        yield lambda _amount: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

    console = Console(stderr=True)
    if console.is_terminal:
        clock = TimeRemainingColumn() if total else TimeElapsedColumn()
        columns = (TextColumn(label), BarColumn(), TextColumn(f"{{task.completed:,.0f}} {unit}"), clock)
        with Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total)
            _silent_since = math.inf
            try:
                yield lambda amount: bar.advance(task, amount)
            finally:
                _silent_since = time.monotonic()
        return

    start = shown = time.monotonic()
    done = 0

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if time.monotonic() - shown >= _LOG_EVERY:
            shown = time.monotonic()
            of_total = f" of {total:,}" if total else ""
            left = (
                f", about {timedelta(seconds=round((shown - start) * (total / done - 1)))} left"
                if total and 0 < done < total
                else ""
            )
            write_to(sys.stderr, f"{label}: {done:,}{of_total} {unit}{left}\n")

    with stage(label):
        yield advance
