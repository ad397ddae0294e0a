"""Progress is shown in whole lines. `quiet()` silences it, and puts every setting back."""

import io
import re
import sys
import threading

from huggingface_hub.utils import are_progress_bars_disabled
from transformers.utils.logging import is_progress_bar_enabled

import logitsurgery
from logitsurgery.surgery.io import progress


def test_quiet(saved, texts, tmp_path, capsys, monkeypatch):
    def stderr_of_a_run():
        logitsurgery.record(saved(), corpus=texts.unseen, output=tmp_path / "reference", max_tokens=20, prompts=0)
        return capsys.readouterr().err

    monkeypatch.setattr(progress, "_SLOW_SECONDS", 0)
    before = is_progress_bar_enabled(), are_progress_bars_disabled()
    assert "tokens" in stderr_of_a_run()
    with logitsurgery.quiet():
        assert stderr_of_a_run() == "" and are_progress_bars_disabled()
    assert (is_progress_bar_enabled(), are_progress_bars_disabled()) == before
    assert "tokens" in stderr_of_a_run()


def test_a_log_gets_whole_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SLOW_SECONDS", 0)
    with progress.progress("Counting", "tokens", 8) as advance:
        advance(2)
        advance(6)
    assert re.fullmatch(r"(Counting: +\d+% \d/8 [^\r\n]* tokens/s\]\n){3}", capsys.readouterr().err)


def test_only_a_slow_stage_is_named(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    with progress.stage("Reading the config"):
        pass
    monkeypatch.setattr(progress, "_SLOW_SECONDS", 0)
    with progress.stage("Loading the model"):
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join(60)
    assert sys.stderr.getvalue() == "Loading the model...\n"
