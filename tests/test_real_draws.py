"""Real models in transformers, in float32: every seeded answer is stock's."""

import pytest
import torch
import transformers

import logitsurgery
from logitsurgery.runtime_patch.engines.transformers import requests
from logitsurgery.runtime_patch.kernels import cpu
from logitsurgery.runtime_patch.kernels.noise import random_noise
from tests.hub import downloaded
from tests.real_requests import MODELS, SAMPLED, chats


def answers(model, tokenizer, batches):
    found = {}
    for batch in batches:
        inputs = tokenizer.apply_chat_template(
            chats(batch), add_generation_prompt=True, return_tensors="pt", padding=True
        )
        for seed, (name, options) in enumerate(SAMPLED.items()):
            torch.manual_seed(seed)
            tokens = model.generate(**inputs, **{"top_k": 0, **options}, do_sample=True, max_new_tokens=32)
            found[batch, name] = tokens.tolist()
    return found


@pytest.mark.extended
@pytest.mark.parametrize("name", MODELS)
def test_every_seeded_answer_is_stocks(name, monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_MAX_STATES", "8")
    model = transformers.AutoModelForCausalLM.from_pretrained(downloaded(name), dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(downloaded(name), padding_side="left")
    expected, handle = answers(model, tokenizer, (1, 8)), logitsurgery.rescue(model)
    assert answers(model, tokenizer, (1, 8)) == expected
    assert handle.dense_steps == len(expected) and handle.screened_steps > 200  # Only the prompts were dense.

    faults = [
        (cpu, "SIGMAS", 0.0),
        (requests, "multinomial_noise", lambda batch, _, device: random_noise(batch, device)),
    ]
    for fault in faults:
        with monkeypatch.context() as patch:
            patch.setattr(*fault)
            assert any(tokens != expected[key] for key, tokens in answers(model, tokenizer, (1,)).items())
