"""An adapter, against the original model with that adapter merged in."""

import json

import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from tests import tiny
from tests.vllm_engine import IS_OLD, oracle
from tests.vllm_engine.engine import PROMPTS, check_generation, counting, generate, start, tokens
from tests.vllm_engine.zoo import edited_copy

MODULE = "model.layers.1.self_attn.o_proj"


def write_adapter(folder, module, down, up):
    folder.mkdir()
    weights = {f"base_model.model.{module}.lora_{name}.weight": part for name, part in (("A", down), ("B", up))}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": [module.rpartition(".")[2]]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def merge(source, folder, module, change):
    return edited_copy(source, folder, tensors=lambda stored: stored[f"{module}.weight"].add_(change))


@pytest.mark.extended
def test_lora_on_the_body(zoo, kind, tmp_path):
    torch.manual_seed(0)
    down, up = 0.1 * torch.randn(8, tiny.HIDDEN), 0.1 * torch.randn(tiny.HIDDEN, 8)
    source, adapter = zoo.source("llama_tied"), write_adapter(tmp_path / "adapter", MODULE, down, up)
    merged = merge(source, tmp_path / "merged", MODULE, up @ down)

    body = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
    with start(zoo.get(kind, "llama_tied"), enable_lora=True, lora_target_modules=body) as llm:
        check_generation(llm, merged, kind, lora_request=LoRARequest("adapter", 1, str(adapter)))
        check_generation(llm, source, kind)


@pytest.mark.extended
def test_rescue_screens_under_an_adapter_on_the_body_and_not_under_one_on_the_head(zoo, tmp_path):
    source, generator = zoo.peaked(), torch.Generator().manual_seed(0)
    on_head = {} if IS_OLD else {"lora_target_modules": ["o_proj", "lm_head"]}
    with start(source, enable_lora=True, hf_overrides={"logitsurgery_rescue": True}, **on_head) as llm:
        for number, (module, rows) in enumerate(((MODULE, tiny.HIDDEN), ("lm_head", tiny.VOCAB)), 1):
            down, up = (0.3 * torch.randn(shape, generator=generator) for shape in ((8, tiny.HIDDEN), (rows, 8)))
            adapter = write_adapter(tmp_path / f"adapter-{number}", module, down, up)
            merged = merge(source, tmp_path / f"merged-{number}", module, up @ down)
            with counting(llm) as counts:
                found = tokens(generate(llm, lora_request=LoRARequest(module, number, str(adapter))))
            assert found == [oracle.greedy(merged, "ordinary", prompt, 8) for prompt in PROMPTS]
            assert found != [oracle.greedy(source, "ordinary", prompt, 8) for prompt in PROMPTS]
            assert counts.keys() == {"screened" if module == MODULE else "ADAPTER"}
