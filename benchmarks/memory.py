"""Runs a job in a fresh process, to read its time after start-up and its peak memory."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def _measure(warm_up, job):
    warm_up()
    start = time.perf_counter()
    job()
    seconds = time.perf_counter() - start
    # Not getrusage, whose peak a new process inherits from its parent.
    return seconds, int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def in_fresh_process(warm_up, job):
    """Seconds and bytes. Linux only."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, warm_up, job).result()
