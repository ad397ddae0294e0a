"""A vLLM release that has changed what the plugin wraps."""

import pytest

from tests.vllm_engine import elsewhere
from tests.vllm_engine.layers.loader import check_head, load


def after_a_rename(source, rescued, *marked):
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    LogitsProcessor.best_tokens = LogitsProcessor.get_top_tokens
    del LogitsProcessor.get_top_tokens
    check_head(load(source), source, "ordinary")
    check_head(load(rescued), source, "ordinary")
    for folder in marked:
        with pytest.raises(ValueError, match=r"get_top_tokens.*tested with vLLM 0\.32 to 0\.35"):
            load(folder)


def test_only_pruned_checkpoints_fail(zoo):
    elsewhere.call(after_a_rename, zoo.source(), zoo.get("rescued"), zoo.get("pruned"))
