"""What can't give the right logits is refused, with the way out."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import vllm
from vllm.model_executor.model_loader.utils import initialize_model

from logitsurgery import SurgeryError
from logitsurgery.runtime_patch.engines.vllm import limits
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.heads.choose import choose_head
from tests import tiny
from tests.vllm_engine import IS_OLD
from tests.vllm_engine.layers.loader import build, configure, load, loading
from tests.vllm_engine.zoo import DROPPED, KEPT, edited_copy


@pytest.mark.parametrize("family", ["gemma2", "cohere"])
def test_class_with_no_head(zoo, family):
    with pytest.raises(SurgeryError, match=r"no separate head.*--model-impl transformers"):
        load(zoo.get("pruned", family))


@pytest.mark.parametrize("load_format", ["sharded_state", "runai_streamer_sharded"])
def test_raw_load_format(zoo, load_format):
    with pytest.raises(SurgeryError, match=f"--load-format {load_format}"):
        load(zoo.get("pruned"), load_format=load_format)


def test_building_outside_the_loader(zoo):
    """As the tensorizer and IPC loaders do."""
    config = configure(zoo.get("pruned"))
    with loading(config), pytest.raises(SurgeryError, match="outside vLLM's standard loader"):
        initialize_model(vllm_config=config)


def test_batch_sharded_sampling(zoo):
    config = configure(zoo.get("pruned"))
    assert config.parallel_config.enable_batch_sharded_sampling in (None, False)
    config.parallel_config.enable_batch_sharded_sampling = True  # the flag itself needs several GPUs
    with pytest.raises(SurgeryError, match="Drop --enable-batch-sharded-sampling"):
        build(config)


def test_ungathered_logits(zoo):
    model = load(zoo.get("pruned"))
    with pytest.raises(SurgeryError, match="ungathered"):
        model.logits_processor(model.lm_head, torch.ones(1, tiny.HIDDEN), skip_gather=True)


def test_class_that_goes_round_the_processor(zoo):
    model = load(zoo.get("pruned"))
    model.logits_processor.forward = lambda head, hidden, *_: hidden @ head.weight.T
    with pytest.raises(SurgeryError, match="512 logits for a vocabulary of 1024"):
        model.compute_logits(torch.ones(1, tiny.HIDDEN))


def test_classifying_from_head_rows(zoo):
    with pytest.raises(SurgeryError, match=r"--convert classify.*head_rows"):
        load(zoo.get("pruned"), runner="pooling", convert="classify")


def test_lora_on_the_head(zoo):
    with pytest.raises(SurgeryError, match="--lora-target-modules qkv_proj"):
        load(zoo.get("pruned"), enable_lora=True, lora_target_modules=["o_proj", "lm_head"])
    config = configure(zoo.get("pruned"), enable_lora=True)
    if not IS_OLD:  # 0.35 leaves the head alone unless asked
        load(zoo.get("pruned"), enable_lora=True)
        config.lora_config.enable_embedding_modules = True
    with pytest.raises(SurgeryError, match="--lora-target-modules qkv_proj"):
        build(config)


def test_missing_head(zoo, tmp_path):
    """Beside a quantized body vLLM's own check for missing weights is off."""
    folder = edited_copy(zoo.get("pruned"), tmp_path / "m", tensors=lambda stored: stored.pop("lm_head.weight"))
    with pytest.raises(SurgeryError, match="did not load the stored head"):
        load(folder, model_loader_extra_config={"enable_weights_track": False})


def test_a_loader_that_transforms_the_whole_head(zoo, monkeypatch):
    """Ling's loader divides each column by its length over all rows. Baichuan's does so for each row, which is safe."""
    llama = type(load(zoo.source()))
    load_weights = llama.load_weights

    def normalising(dim):
        def loader(model, weights):
            changed = ((name, F.normalize(rows, dim=dim) if "lm_head" in name else rows) for name, rows in weights)
            return load_weights(model, changed)

        return loader

    monkeypatch.setattr(llama, "load_weights", normalising(1))
    load(zoo.get("pruned"))
    monkeypatch.setattr(llama, "load_weights", normalising(0))
    with pytest.raises(SurgeryError, match="transforms the whole head"):
        load(zoo.get("pruned"))


def test_marker_from_a_newer_release(zoo, tmp_path):
    folder = edited_copy(zoo.get("pruned"), tmp_path / "m", lambda c: c["logitsurgery"].update(format_version=99))
    with pytest.raises(SurgeryError, match="Upgrade logitsurgery"):
        load(folder)


def test_request_that_allows_only_dropped_tokens(zoo):
    def verify(kind, allowed):
        config = configure(zoo.get(kind))
        params = vllm.SamplingParams(allowed_token_ids=allowed)
        params.verify(config.model_config, None, config.structured_outputs_config, None)

    verify("pruned", [DROPPED[0], KEPT[-1]])
    verify("rescued", DROPPED[:3])
    for kind in ("pruned", "finite"):
        with pytest.raises(vllm.exceptions.VLLMValidationError, match="was pruned"):
            verify(kind, DROPPED[:3])


if not IS_OLD:  # 0.32 has neither option

    def test_monokernel(zoo):
        with pytest.raises(SurgeryError, match="Drop --monokernel"):
            load(zoo.get("pruned"), additional_config={"decode_backend": "latency_specialized"})

    def test_draft_head_quantization(zoo):
        config = configure(
            zoo.get("pruned"), speculative_config={"model": str(zoo.source()), "num_speculative_tokens": 1}
        )
        assert config.speculative_config.draft_lm_head_quantization is None
        config.speculative_config.draft_lm_head_quantization = "fp8"  # the option itself needs a GPU
        with pytest.raises(SurgeryError, match="draft_lm_head_quantization"):
            build(config)

    def test_a_drafter_that_reads_head_rows_by_token_id(zoo):
        from vllm.model_executor.models import llama_eagle, qwen3_dspine

        config = SimpleNamespace(speculative_config=SimpleNamespace(method="dflash"))
        target = choose_head(configure(zoo.get("pruned")).model_config.hf_config, ModelFiles("pruned"))
        dspine = next(one for name, one in vars(qwen3_dspine).items() if "DSpine" in name and name.endswith("CausalLM"))
        limits.check_drafter(target, config, object.__new__(llama_eagle.EagleLlamaForCausalLM))
        with pytest.raises(SurgeryError, match=r"reads the head's rows itself .*qwen3_dspine"):
            limits.check_drafter(target, config, object.__new__(dspine))
