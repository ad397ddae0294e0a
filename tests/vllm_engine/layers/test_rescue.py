"""The switch, on classes and settings that a pruned head can't serve, and on those where rescue steps aside."""

import logging

import pytest
import torch
import vllm
from safetensors.torch import load_file, save_file

from logitsurgery import SurgeryError
from tests import tiny
from tests.vllm_engine import oracle
from tests.vllm_engine.layers.loader import build, check_head, configure, load, screen_of
from tests.vllm_engine.zoo import KEPT, edited_copy


@pytest.fixture
def switch(monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_RESCUE", "1")


@pytest.fixture
def lines(caplog):
    logger = logging.getLogger("logitsurgery")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "logitsurgery"):
        yield lambda: list(dict.fromkeys(line for line in caplog.messages if line.startswith("logitsurgery")))
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "cohere", "gpt2", "opt"])
def test_any_class(zoo, switch, lines, family):
    model = load(zoo.source(family))
    assert "Transformers" not in type(model).__name__
    check_head(model, zoo.source(family), "rescued")
    (line,) = lines()
    assert "rescued head, with kernel cpu-" in line and " MB " in line and "batch sizes up to 32" in line


def test_a_pruned_head_says_so_too(zoo, lines):
    load(zoo.get("pruned"))
    assert f"pruned head of {len(KEPT)} of 1024 rows" in lines()[0]


def test_the_override_is_for_one_model_and_carries_settings(zoo, lines, monkeypatch):
    assert not hasattr(load(zoo.source()), "logitsurgery_rescue") and not lines()
    model = load(zoo.source("gemma4_multimodal"), hf_overrides={"logitsurgery_rescue": {"exact_top": 50}})
    assert screen_of(model).settings.exact_top == 50
    assert not hasattr(load(zoo.get("rescued"), hf_overrides={"logitsurgery_rescue": False}), "logitsurgery_rescue")
    with pytest.raises(SurgeryError, match="no setting 'topk'"):
        load(zoo.source(), hf_overrides={"logitsurgery_rescue": {"topk": 5}})


@torch.inference_mode()
def test_a_head_in_float32_over_a_body_in_bfloat16(zoo, switch):
    model = load(zoo.peaked(), dtype="bfloat16", hf_overrides={"head_dtype": "float32"})
    hidden = oracle.head_io(zoo.peaked())[0].bfloat16()
    found = model.compute_logits(hidden)
    assert found.dtype == torch.float32 and screen_of(model).rescored is not None
    oracle.check_contract(found, hidden.float() @ model.lm_head.weight.float().T)


def test_another_load_format(zoo, switch, tmp_path):
    source = zoo.source()
    folder = edited_copy(source, tmp_path / "sharded")
    (folder / "model.safetensors").unlink()

    stored = load_file(source / "model.safetensors")
    for fused, parts in {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}.items():
        for name in [name for name in stored if f".{parts[0]}_proj" in name]:
            names = [name.replace(f".{parts[0]}_proj", f".{part}_proj") for part in (*parts, fused)]
            stored[names[-1]] = torch.cat([stored.pop(part) for part in names[:-1]])
    save_file(stored, folder / "model-rank-0-part-0.safetensors")
    check_head(load(folder, load_format="sharded_state"), source, "rescued")


def test_format_1(zoo, tmp_path):
    model = load(tiny.rescued_format_1(zoo.source("phi"), tmp_path / "old", KEPT))
    check_head(model, zoo.source("phi"), "rescued")
    assert screen_of(model).rescored.min() >= len(KEPT)


def test_where_rescue_cannot_help_one_line_says_why(zoo, switch, lines, monkeypatch):
    def serves_on_its_own_head(model, reason):
        assert not hasattr(model, "logitsurgery_rescue") and reason in lines()[-1]

    config = configure(zoo.source())
    config.parallel_config.worker_cls = "elsewhere.Worker"
    serves_on_its_own_head(build(config), "the worker elsewhere.Worker")
    with monkeypatch.context() as patch:
        config = configure(zoo.source())
        patch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True, raising=False)
        serves_on_its_own_head(build(config), "VLLM_BATCH_INVARIANT")
    monkeypatch.setenv("LOGITSURGERY_MAX_STATES", "0")
    serves_on_its_own_head(load(zoo.source()), "too small to gain")
    load(zoo.get("pruned"))
    assert any("because its head is already pruned or quantized" in line for line in lines())


def test_a_class_that_scales_each_token_in_its_own_way(zoo, switch, lines, monkeypatch):
    from vllm.model_executor.models.llama import LlamaForCausalLM

    compute_logits = LlamaForCausalLM.compute_logits
    scales = torch.linspace(1, 2, tiny.VOCAB)
    monkeypatch.setattr(LlamaForCausalLM, "compute_logits", lambda *args: compute_logits(*args) * scales)
    assert not hasattr(load(zoo.source()), "logitsurgery_rescue") and "more than a scale and a soft cap" in lines()[-1]


if vllm.__version_tuple__ >= (0, 35):  # 0.32 has one Qwen3.5 class for all devices.

    def test_the_cuda_class_of_qwen3_5(zoo, kind):
        from vllm import ModelRegistry
        from vllm.models.qwen3_5.nvidia.model import Qwen3_5ForConditionalGeneration as Cuda

        usual = ModelRegistry.models[Cuda.__name__]
        try:
            ModelRegistry.register_model(Cuda.__name__, Cuda)
            model = load(zoo.get(kind, "qwen3_5"), dtype="float32", seed=1, hf_overrides={"_for_cuda": True})
        finally:
            ModelRegistry.models[Cuda.__name__] = usual
        assert type(model) is Cuda
        check_head(model, zoo.source("qwen3_5"), kind)
