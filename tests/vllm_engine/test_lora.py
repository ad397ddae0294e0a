"""An adapter on the body, against the original model with that adapter merged in."""

import json

import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from tests import tiny
from tests.vllm_engine.engine import check_generation, start
from tests.vllm_engine.zoo import edited_copy

MODULE = "model.layers.1.self_attn.o_proj"


@pytest.mark.extended
def test_lora_on_the_body(zoo, kind, tmp_path):
    torch.manual_seed(0)
    down, up = 0.1 * torch.randn(8, tiny.HIDDEN), 0.1 * torch.randn(tiny.HIDDEN, 8)
    weights = {f"base_model.model.{MODULE}.lora_{name}.weight": part for name, part in (("A", down), ("B", up))}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}))
    source = zoo.source("llama_tied")
    merged = edited_copy(source, tmp_path / "merged", tensors=lambda stored: stored[f"{MODULE}.weight"].add_(up @ down))

    body = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
    with start(zoo.get(kind, "llama_tied"), enable_lora=True, lora_target_modules=body) as llm:
        check_generation(llm, merged, kind, lora_request=LoRARequest("adapter", 1, str(tmp_path)))
        check_generation(llm, source, kind)
