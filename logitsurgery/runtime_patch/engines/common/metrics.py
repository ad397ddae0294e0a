"""Reports what a changed head does: on the engine's own /metrics, and in a periodic log line.

A worker writes its series into files in prometheus_client's multiprocess format. SGLang runs in multiprocess mode, and
reads those files with its own. vLLM with one API server does not, so `share_with_workers` adds a collector.

The public `Counter` and `Gauge` write such files only if the mode was on before prometheus_client was imported. That is
earlier than any plugin runs, and turning the mode on would change vLLM's own series. So `Series` uses `mmap_dict`.
"""

import atexit
import functools
import logging
import os
import shutil
import tempfile
import threading
import time
import weakref
from pathlib import Path
from typing import Any

import torch

from logitsurgery import __version__
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.heads.dense import describe_cause
from logitsurgery.runtime_patch.heads.lifecycle import Rescue
from logitsurgery.runtime_patch.heads.reasons import Reason

LOG = logging.getLogger("logitsurgery")
_FOLDER = "LOGITSURGERY_METRICS_FOLDER"  # Where workers write their series. Set by the API server.
_LOG_EVERY_SECONDS = 10.0
_HELP = {
    "steps_total": "Calls of the head, by whether they used the screen or the dense product, and why.",
    "rows_rescored_total": "Rows whose logits were computed exactly in screened steps.",
    "audit_checks_total": "Screened steps that were compared with the dense product.",
    "audit_mismatches_total": "States in those steps whose token, or whose best logits, were not stock's.",
    "rebuilds_total": "Times that the screen was rebuilt for new weights.",
    "screen_bytes": "The memory that the screen takes.",
    "info": "1 while this changed head is in use.",
}
_collectors: list[Any] = []  # The collector of the engine that this process started last.


def share_with_workers() -> None:
    """Collect the series of the next engine's workers. Call in the API server's process, before the engine starts."""
    from prometheus_client import REGISTRY
    from prometheus_client.multiprocess import MultiProcessCollector

    folder = os.environ[_FOLDER] = tempfile.mkdtemp(prefix="logitsurgery-metrics-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    if _collectors:
        REGISTRY.unregister(_collectors.pop())
    _collectors.append(MultiProcessCollector(REGISTRY, folder))


@functools.cache
def _file(folder: str, kind: str, process: int) -> Any:
    from prometheus_client.mmap_dict import MmapedDict

    Path(folder).mkdir(mode=0o700, exist_ok=True)  # A worker on another host has no such folder yet.
    return MmapedDict(os.path.join(folder, f"{kind}_logitsurgery{process}.db"))


class Series:
    """The series of one head in this process. A write takes a microsecond, and a failure only ends the reporting."""

    def __init__(self, is_drafter: bool) -> None:
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self._labels = {"role": "drafter" if is_drafter else "target", "rank": str(rank)}
        self._folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR") or os.environ.get(_FOLDER)
        self._slots: dict[Any, tuple[Any, str]] = {}

    def set(self, name: str, value: float, *labels: tuple[str, str]) -> None:
        if self._folder is None:
            return
        try:
            file, key = self._slots.get((name, labels)) or self._add(self._folder, name, labels)
            file.write_value(key, value, 0.0)
        except Exception as error:
            self._folder = None
            LOG.warning("logitsurgery: this process reports no metrics, because %s.", describe_cause(error))

    def _add(self, folder: str, name: str, labels: tuple[tuple[str, str], ...]) -> tuple[Any, str]:
        from prometheus_client.mmap_dict import mmap_key

        named, sample = self._labels | dict(labels), f"logitsurgery_{name}"
        file = _file(folder, "counter" if name.endswith("_total") else "gauge_max", os.getpid())
        key = mmap_key(sample.removesuffix("_total"), sample, list(named), list(named.values()), _HELP[name])
        self._slots[name, labels] = file, key
        return file, key


def _info(kind: str, kernel: str, max_batch: str = "any", max_greedy_batch: str = "any") -> list[tuple[str, str]]:
    labels = {
        "version": __version__,
        "kind": kind,
        "kernel": kernel,
        "max_batch": max_batch,
        "max_greedy_batch": max_greedy_batch,
    }
    return list(labels.items())


def report_short_head(marker: Marker | None, is_drafter: bool) -> None:
    """Write the `info` series of a pruned or quantized head. With no `marker`, the head is a draft keepset's."""
    kind = "draft_keepset" if marker is None else "pruned" if marker.drops_tokens else "quantized"
    Series(is_drafter).set("info", 1, *_info(kind, (marker and marker.quantization) or "dense"))


class Reporter:
    """Copies a rescued head's counts into its series whenever they change."""

    def __init__(self, rescue: Rescue, is_drafter: bool) -> None:
        assert rescue.head is not None
        head, self._counts, self._series = rescue.head, rescue.counts, Series(is_drafter)
        self._audit = rescue.audit
        self._info = _info("rescue", head.kernel_names, *map(str, head.largest_batches))
        self._reasons = {reason: (("path", "dense"), ("reason", reason.name.lower())) for reason in Reason}
        self._series.set("info", 1, *self._info)
        self._series.set("screen_bytes", head.nbytes)
        for reason in Reason:
            self.dense_step(reason)
        self.screened_step()
        self.rebuilt()
        self.audited()

    def dense_step(self, reason: Reason) -> None:
        self._series.set("steps_total", self._counts.dense[reason], *self._reasons[reason])

    def screened_step(self) -> None:
        self._series.set("steps_total", self._counts.screened, ("path", "screen"), ("reason", "none"))
        self._series.set("rows_rescored_total", self._counts.rescored.total)

    def rebuilt(self) -> None:
        self._series.set("rebuilds_total", self._counts.rebuilds)

    def released(self) -> None:
        self._series.set("info", 0, *self._info)
        self._series.set("screen_bytes", 0)

    def audited(self) -> None:
        self._series.set("audit_checks_total", self._audit.steps if self._audit else 0)
        self._series.set("audit_mismatches_total", self._audit.mismatches if self._audit else 0)

    def totals(self) -> str:
        counts, audit = self._counts, self._audit
        reasons = ", ".join(f"{reason.name.lower()}: {count}" for reason, count in list(counts.dense.items()))
        reasons = f" ({reasons})" if reasons else ""
        return (
            f"{counts.name} took {counts.screened} screened and {counts.dense.total()} dense steps{reasons}, with "
            f"{counts.rescored.total} rows rescored, {audit.steps if audit else 0} audit checks, "
            f"{audit.mismatches if audit else 0} mismatches and {counts.rebuilds} rebuilds"
        )


def report_rescue(rescue: Rescue, is_drafter: bool) -> None:
    """Start a rescued head's series and log line. A model whose rescue was declined gets neither."""
    if rescue.head is not None:
        reporter = rescue.counts.listener = Reporter(rescue, is_drafter)
        threading.Thread(target=_log_totals, args=(weakref.ref(reporter),), name="logitsurgery", daemon=True).start()


def _log_totals(reference: "weakref.ref[Reporter]") -> None:
    logged = None
    while True:
        time.sleep(_LOG_EVERY_SECONDS)
        reporter = reference()
        if reporter is None:
            return
        if (totals := reporter.totals()) != logged:
            LOG.info("logitsurgery: %s.", totals)
        logged = totals
        del reporter
