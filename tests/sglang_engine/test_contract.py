"""The contract holds in the installed SGLang, and a release that breaks it fails safe."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from logitsurgery import SurgeryError
from logitsurgery.runtime_patch.engines.sglang import contract
from tests import breaches
from tests.sglang_engine.conftest import assert_right
from tests.sglang_engine.loader import decode, load, rescue_of, start_runtime

TOKENS = list(range(300, 312))


@pytest.mark.usefixtures("runtime")
@pytest.mark.parametrize("group", ["LOADING", "PRUNED", "NVFP4", "RESCUE", "DRAFTERS", "DFLASH"])
def test_the_contract_holds(group):
    assert contract.SGLANG.breach(getattr(contract, group)) is None and contract.SGLANG.untested() is None


@torch.no_grad()
def load_after_each_breach(meeting_file, source, rescued, pruned, hidden, expected):
    """This interpreter's SGLang loads no plugin by itself, so each round registers ours on a changed SGLang."""
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.logits_processor import LogitsProcessor
    from sglang.srt.model_loader import get_model

    from logitsurgery.runtime_patch.engines.sglang.load import register

    os.environ["SGLANG_PLUGINS"] = "none"
    start_runtime(source, meeting_file)
    changes = {
        r"LogitsProcessor\._get_logits now takes .*added": breaches.added_parameter(LogitsProcessor, "_get_logits"),
        r"LogitsProcessor\._compute_lm_head is gone": breaches.renamed(LogitsProcessor, "_compute_lm_head"),
        r"LogitsProcessor\.valid_vocab_size is gone": breaches.renamed(LogitsProcessor, "valid_vocab_size"),
    }
    for named, change in changes.items():
        with change, breaches.restoring(ModelConfig, "__init__"), breaches.warnings() as lines:
            register.cache_clear()
            register()
            for folder in (source, rescued):
                assert not lines
                config = ModelConfig(str(folder), dtype="float32")
                model = get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))
                assert_right(decode(model, hidden), expected)
            breaches.assert_named(f"is not rescued.*{named}", lines)
            with pytest.raises(SurgeryError, match=rf"has a pruned head.*{named}.*tested with SGLang 1\.0"):
                ModelConfig(str(pruned))


def test_each_kind_of_breach(zoo, tmp_path):
    folders = [zoo.path("llama", head) for head in (None, "rescued", "pruned")]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(load_after_each_breach, tmp_path / "file", *folders, *zoo.run("llama", TOKENS)).result()


@pytest.mark.usefixtures("runtime")
def test_a_setting_that_has_moved(zoo, monkeypatch, caplog):
    """These terms are checked only when a model needs them."""
    monkeypatch.delattr("sglang.srt.beam_search.trie_config.TRIE_OUTPUT_HEAD_CONFIG_KEY")
    with pytest.raises(SurgeryError, match=r"TRIE_OUTPUT_HEAD_CONFIG_KEY is gone.*tested with SGLang 1\.0"):
        load(zoo.path("llama", "pruned"))
    hidden, expected = zoo.run("llama", TOKENS)
    assert_right(decode(load(zoo.path("llama")), hidden), expected)
    assert "logitsurgery" not in caplog.text
    assert not rescue_of(load(zoo.path("llama", "rescued"))) and "TRIE_OUTPUT_HEAD_CONFIG_KEY is gone" in caplog.text
