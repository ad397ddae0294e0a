"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

_LOG_EVERY = 10.0  # seconds


@contextmanager
def progress(label: str, unit: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the amount of work just done."""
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
            print(f"{label}: {done:,}{f' of {total:,}' if total else ''} {unit}", file=sys.stderr, flush=True)

    yield advance
