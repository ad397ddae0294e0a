"""Reports what a changed head does: on the engine's own /metrics, and in a periodic log line.

A worker writes its series into files in prometheus_client's multiprocess format. An engine that runs in that mode, as
SGLang does, reads them with its own. For one that does not, `share_with_workers` adds a collector. To switch such an
engine's mode would change its own series.
"""

import atexit
import functools
import logging
import os
import secrets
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
_FOLDER = "LOGITSURGERY_METRICS_FOLDER"  # The front end sets this for its workers.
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


class _Collector:
    folder = Path()

    def collect(self) -> Any:
        from prometheus_client.multiprocess import MultiProcessCollector

        return MultiProcessCollector.merge(list(map(str, self.folder.glob("*.db"))))

    def describe(self) -> list[Any]:
        return []


@functools.cache
def _collector() -> _Collector:
    from prometheus_client import REGISTRY

    collector: Any = _Collector()
    REGISTRY.register(collector)
    return collector


def share_with_workers() -> None:
    """Call this in the front end before it starts an engine. A worker makes the folder when it first reports."""
    folder = _collector().folder = Path(tempfile.gettempdir(), f"logitsurgery-metrics-{secrets.token_hex(8)}")
    os.environ[_FOLDER] = str(folder)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)


@functools.cache
def _file(folder: str, kind: str, process: int) -> Any:
    from prometheus_client.mmap_dict import MmapedDict

    Path(folder).mkdir(mode=0o700, exist_ok=True)
    return MmapedDict(os.path.join(folder, f"{kind}_logitsurgery{process}.db"))


class Series:
    """The series of one head in this process. A write takes a microsecond, and a failure only ends the reporting."""

    def __init__(self, is_drafter: bool) -> None:
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self._labels = {"role": "drafter" if is_drafter else "target", "rank": str(rank)}
        self._folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR") or os.environ.get(_FOLDER)
        self._places: dict[Any, tuple[Any, str]] = {}

    def set(self, name: str, value: float, *labels: tuple[str, str]) -> None:
        if self._folder is None:
            return
        try:
            file, key = self._places.get((name, labels)) or self._add(self._folder, name, labels)
            file.write_value(key, value, 0.0)
        except Exception as error:
            self._folder = None
            LOG.warning("logitsurgery: this process reports no metrics, because %s.", describe_cause(error))

    def _add(self, folder: str, name: str, labels: tuple[tuple[str, str], ...]) -> tuple[Any, str]:
        from prometheus_client.mmap_dict import mmap_key

        named, sample = self._labels | dict(labels), f"logitsurgery_{name}"
        file = _file(folder, "counter" if name.endswith("_total") else "gauge_max", os.getpid())
        key = mmap_key(sample.removesuffix("_total"), sample, list(named), list(named.values()), _HELP[name])
        self._places[name, labels] = file, key
        return file, key


def _info(kind: str, kernel: str, most: str = "any", most_greedy: str = "any") -> list[tuple[str, str]]:
    labels = {
        "version": __version__,
        "kind": kind,
        "kernel": kernel,
        "max_batch": most,
        "max_greedy_batch": most_greedy,
    }
    return list(labels.items())


def report_short_head(marker: Marker | None, is_drafter: bool) -> None:
    """A pruned head has nothing to count. With no `marker`, the head is a drafter's copy of a keepset's rows."""
    kind = "draft_keepset" if marker is None else "pruned" if marker.drops_tokens else "quantized"
    Series(is_drafter).set("info", 1, *_info(kind, (marker and marker.quantization) or "dense"))


class Reporter:
    """Listens to a rescued head's counts."""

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
    """A model that was left on its own head gets no series."""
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
