"""`quiet()` silences progress, and puts every setting back."""

from huggingface_hub.utils import are_progress_bars_disabled
from transformers.utils.logging import is_progress_bar_enabled

import logitsurgery
from logitsurgery.surgery.io import progress


def test_quiet(saved, texts, tmp_path, capsys, monkeypatch):
    def stderr_of_a_run():
        logitsurgery.record(saved(), corpus=texts.unseen, output=tmp_path / "reference", max_tokens=20, prompts=0)
        return capsys.readouterr().err

    monkeypatch.setattr(progress, "_LOG_EVERY", 0)
    before = is_progress_bar_enabled(), are_progress_bars_disabled()
    assert "tokens" in stderr_of_a_run()
    with logitsurgery.quiet():
        assert stderr_of_a_run() == "" and are_progress_bars_disabled()
    assert (is_progress_bar_enabled(), are_progress_bars_disabled()) == before
    assert "tokens" in stderr_of_a_run()
