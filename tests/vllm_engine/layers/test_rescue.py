"""The switch, on classes and settings that a pruned head can't serve, and on those where rescue steps aside."""

import itertools

import pytest
import torch
import vllm
from safetensors.torch import load_file, save_file

from logitsurgery import SurgeryError
from logitsurgery.runtime_patch.engines.common.layers import is_unquantized
from logitsurgery.runtime_patch.kernels import screen
from tests import tiny
from tests.vllm_engine import IS_OLD, oracle
from tests.vllm_engine.layers.loader import build, check_head, configure, load, screen_of, screened
from tests.vllm_engine.worker import rescue_of
from tests.vllm_engine.zoo import KEPT, edited_copy


@pytest.fixture
def switch(monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_RESCUE", "1")


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "cohere", "gpt2", "opt"])
def test_any_class(zoo, switch, lines, family):
    model = load(zoo.source(family))
    assert "Transformers" not in type(model).__name__
    check_head(model, zoo.source(family), "rescued")
    line = lines()[0]
    assert "rescued head, with kernel cpu-" in line and " MB " in line and "batch sizes up to 32" in line


def test_a_pruned_head_says_so_too(zoo, lines):
    load(zoo.get("pruned"))
    assert f"pruned head of {len(KEPT)} of 1024 rows" in lines()[0]


def test_the_override_is_for_one_model_and_carries_settings(zoo, lines, monkeypatch):
    assert not rescue_of(load(zoo.source())) and not lines()
    model = load(zoo.source("gemma4_multimodal"), hf_overrides={"logitsurgery_rescue": {"max_states": 50}})
    assert screen_of(model).settings.max_states == 50
    assert not rescue_of(load(zoo.get("rescued"), hf_overrides={"logitsurgery_rescue": False}))
    with pytest.raises(SurgeryError, match="no setting 'topk'"):
        load(zoo.source(), hf_overrides={"logitsurgery_rescue": {"topk": 5}})


@torch.inference_mode()
def test_a_head_in_float32_over_a_body_in_bfloat16(zoo, switch):
    model = load(zoo.peaked(), dtype="bfloat16", hf_overrides={"head_dtype": "float32"})
    hidden = oracle.head_io(zoo.peaked())[0].bfloat16()
    found = screened(model, hidden)
    assert found.dtype == torch.float32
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
    for layer, scale in itertools.product(range(2), ("q", "k", "v", "prob")):
        stored[f"model.layers.{layer}.self_attn.attn._{scale}_scale"] = torch.ones(())
    save_file(stored, folder / "model-rank-0-part-0.safetensors")
    check_head(load(folder, load_format="sharded_state"), source, "rescued")


def test_format_1(zoo, tmp_path):
    model = load(tiny.rescued_format_1(zoo.source("phi"), tmp_path / "old", KEPT))
    check_head(model, zoo.source("phi"), "rescued")


def test_where_rescue_cannot_help_one_line_says_why(zoo, switch, lines, monkeypatch):
    def serves_on_its_own_head(model, reason):
        assert not rescue_of(model) and reason in lines()[-1]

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
    llama = type(load(zoo.source()))
    compute_logits = llama.compute_logits
    scales = torch.linspace(1, 2, tiny.VOCAB)
    monkeypatch.setattr(llama, "compute_logits", lambda *args: compute_logits(*args) * scales)
    assert not rescue_of(load(zoo.source())) and "more than a scale and a soft cap" in lines()[-1]


def test_the_probe_leaves_no_cache_on_the_model(zoo, switch, tmp_path):
    """Gemma 4 caches its suppressed tokens at its first call. A sleep would discard a tensor that was made at load."""
    folder = edited_copy(zoo.source("gemma4_multimodal"), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"suppress_tokens": [5]}')
    model = load(folder)
    before = set(vars(model))
    assert screened(model, torch.ones(1, tiny.HIDDEN))[0, 5] == -torch.inf
    assert IS_OLD or set(vars(model)) > before


def test_a_class_whose_compute_logits_is_not_vllms(zoo, switch, lines, monkeypatch):
    llama = type(load(zoo.source()))
    compute_logits = llama.compute_logits
    monkeypatch.setattr(llama, "compute_logits", lambda *args: compute_logits(*args))
    assert not rescue_of(load(zoo.source())) and "runs compute_logits from tests" in lines()[-1]


def test_an_error_while_the_screen_is_built(zoo, switch, lines, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(screen.Encoder, "__init__", fail)
    check_head(load(zoo.source()), zoo.source(), "ordinary")
    assert "serves on its own head, because OutOfMemoryError was raised (out of memory)" in lines()[-1]


@pytest.mark.parametrize("version", ["0.37.0", "0.36.1rc1.dev7"])
def test_an_unknown_release_is_on_probation_and_still_serves_a_pruned_head(zoo, switch, lines, monkeypatch, version):
    if IS_OLD:
        pytest.skip("a later release would have to keep 0.36's terms")
    monkeypatch.setattr(vllm, "__version__", version)
    assert rescue_of(load(zoo.source())) and f"on probation for vLLM {version}" in lines()[-1]
    check_head(load(zoo.get("pruned")), zoo.source(), "pruned")


def test_a_processor_that_makes_every_step_dense_gets_no_screen(zoo, switch, lines):
    config = configure(zoo.source())
    config.model_config.logits_processors = ["elsewhere:Processor"]
    assert not rescue_of(build(config)) and "a custom logits processor" in lines()[-1]


def test_a_rejection_sampler_that_accepts_any_token(zoo, switch, lines):
    config = {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_max": 2}
    config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.5]}
    assert not rescue_of(load(zoo.source(), speculative_config=config))
    assert "the synthetic rejection sampler" in lines()[-1]


if not IS_OLD:  # 0.32 has one Qwen3.5 class for all devices.

    def test_a_low_latency_head_is_not_called_quantized(zoo):
        from vllm.models.kimi_k3.nvidia.low_latency_gemm import KimiK3LowLatencyEmbeddingMethod as LowLatency

        head = load(zoo.source()).lm_head
        head.quant_method = object.__new__(LowLatency)
        assert is_unquantized(head) and not is_unquantized(load(zoo.get("w8a8")).lm_head)

    def test_the_cuda_class_of_qwen3_5(zoo, kind, tmp_path):
        from vllm import ModelRegistry
        from vllm.models.qwen3_5.nvidia.model import Qwen3_5ForConditionalGeneration as Cuda

        usual = ModelRegistry.models[Cuda.__name__]
        try:
            ModelRegistry.register_model(Cuda.__name__, Cuda)
            model = load(edited_copy(zoo.get(kind, "qwen3_5"), tmp_path / "copy"))  # vLLM remembers a folder's class.
        finally:
            ModelRegistry.models[Cuda.__name__] = usual
        assert type(model) is Cuda
        check_head(model, zoo.source("qwen3_5"), kind)
