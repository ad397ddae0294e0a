"""What a worker reports reaches /metrics, and `verify` reads it back. The engines' folders test real servers."""

import pytest
from prometheus_client import REGISTRY, generate_latest

from logitsurgery.runtime_patch.engines.common import metrics
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.surgery.inference.served_head import ServedHead


@pytest.fixture
def scrape(monkeypatch):
    """Prepares this process as an API server, and gives a function that reads its /metrics."""
    monkeypatch.delenv("PROMETHEUS_MULTIPROC_DIR", raising=False)
    monkeypatch.setenv("LOGITSURGERY_METRICS_FOLDER", "")  # monkeypatch then restores the variable.
    metrics.share_with_workers()
    return lambda: ServedHead.of_metrics(generate_latest(REGISTRY).decode())


def test_the_targets_steps_are_read_and_a_drafters_are_not(scrape):
    assert scrape() == ServedHead("stock")
    for is_drafter, steps in ((False, 7), (True, 100)):
        series = metrics.Series(is_drafter)
        series.set("info", 1, ("kind", "rescue"), ("kernel", 'a "quoted" name}'))
        series.set("steps_total", steps, ("path", "screen"), ("reason", "none"))
        series.set("steps_total", 2, ("path", "dense"), ("reason", "batch"))
        series.set("steps_total", 3, ("path", "dense"), ("reason", "request"))
        series.set("audit_mismatches_total", 1)
    assert scrape() == ServedHead("rescue", screened_steps=7, dense_steps=5, audit_mismatches=1)


def test_a_new_engine_does_not_show_the_last_ones_head(scrape):
    metrics.report_short_head(Marker((1, 2), 8), is_drafter=False)
    assert scrape().kind == "pruned"
    metrics.share_with_workers()
    assert scrape().kind == "stock"


@pytest.mark.parametrize("text", [None, "", "OK", "<html><body>Sign in</body></html>", '{"detail": "Not Found"}'])
def test_a_page_that_holds_no_metrics_tells_nothing(text):
    assert ServedHead.of_metrics(text).kind == "unknown"
