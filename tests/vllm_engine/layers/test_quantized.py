"""Quantized heads: vLLM resolves the scheme, and its loader puts each stored tensor where the kernel will look."""

import sys
from contextlib import ExitStack
from unittest.mock import MagicMock, patch

import pytest
import torch
from safetensors.torch import load_file
from vllm.model_executor.layers.quantization.compressed_tensors import schemes

from tests.vllm_engine.layers.loader import head_of, load
from tests.vllm_engine.zoo import KEPT, int8_body

SCHEMES = {
    "w8a8": "CompressedTensorsW8A8Int8",
    "w8a16": "CompressedTensorsWNA16",
    "w4a16": "CompressedTensorsWNA16",
    "w4a16-asymmetric": "CompressedTensorsWNA16",
    "fp8": "CompressedTensorsW8A8Fp8",
    "nvfp4": "CompressedTensorsW4A4Fp4",
}
KERNEL_CHOICES = {
    "CompressedTensorsW8A8Int8": "init_int8_linear_kernel",
    "CompressedTensorsWNA16": "choose_mp_linear_kernel",
    "CompressedTensorsW8A8Fp8": "init_fp8_linear_kernel",
    "CompressedTensorsW4A4Fp4": "init_nvfp4_linear_kernel",
}


@pytest.fixture(autouse=True)
def _no_kernels():
    """Most of these kernels need a GPU, so leave out the choice of one and the repacking for it, and nothing else."""
    with ExitStack() as stack:
        for name, choice in KERNEL_CHOICES.items():
            scheme = getattr(schemes, name)
            kernel = MagicMock(__name__="NoKernel", **{"input_quant_key.return_value": None})
            stack.enter_context(patch.object(sys.modules[scheme.__module__], choice, return_value=kernel))
            stack.enter_context(patch.object(scheme, "process_weights_after_loading"))
        yield


def check_loaded(folder, scheme, **settings):
    model = load(folder, dtype="bfloat16", **settings)
    head = head_of(model)
    assert type(head.scheme).__name__ == SCHEMES[scheme]
    assert head.org_vocab_size == len(KEPT)
    tensors = load_file(folder / "model.safetensors")
    stored = {name.rpartition(".")[2]: tensors[name] for name in tensors if "lm_head." in name or "embed_out." in name}
    loaded = dict(head.named_parameters())
    assert loaded.keys() == stored.keys()
    for name, tensor in stored.items():
        found = loaded[name].data
        assert torch.equal(found[: len(tensor)].double(), tensor.to(found.dtype).double()), name
        assert not found[len(tensor) :].double().any(), f"the padding of {name}"
    return model


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme(zoo, scheme):
    check_loaded(zoo.get(scheme, "llama_tied"), scheme)


@pytest.mark.parametrize("family", ["gemma3_multimodal", "gemma4_multimodal", "qwen3_5"])
def test_in_a_multimodal_wrapper(zoo, family):
    check_loaded(zoo.get("w4a16", family), "w4a16")


def test_in_a_class_that_passes_no_quant_config(zoo):
    check_loaded(zoo.get("w4a16", "opt"), "w4a16")


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "phi", "lfm2"])
def test_other_names_biases_and_ties(zoo, family):
    check_loaded(zoo.get("w4a16", family), "w4a16")


def test_beside_a_body_in_another_format(zoo, tmp_path):
    model = check_loaded(zoo.operate(int8_body(zoo, tmp_path / "int8"), "w4a16"), "w4a16")
    assert type(model.model.layers[0].mlp.down_proj.scheme).__name__ == SCHEMES["w8a8"]
