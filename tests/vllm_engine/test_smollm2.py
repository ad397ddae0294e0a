"""A trained model, with the engine core and the worker in processes of their own, as vLLM starts by default."""

import json

import pytest
import torch
from transformers import AutoTokenizer

import logitsurgery
from tests.hub import downloaded
from tests.vllm_engine import oracle
from tests.vllm_engine.engine import generate, rows, start, tokens

KEPT = list(range(16001))
QUESTIONS = ["Why is the sky blue?", "Name the capital of Kazakhstan."]
STEPS = 20


@pytest.fixture(scope="module")
def source():
    return downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def prompts(source):
    tokenizer = AutoTokenizer.from_pretrained(source)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def test_greedy_output_and_logits(source, prompts, tmp_path, monkeypatch):
    keepset = tmp_path / "keepset.json"
    keepset.write_text(json.dumps({"keep_ids": KEPT, "full_vocab": 49152}))
    logitsurgery.prune(source, keepset=keepset, output=tmp_path / "model")
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    with start(tmp_path / "model") as llm:
        assert type(llm.llm_engine.engine_core).__name__ == "SyncMPClient"
        answers = tokens(generate(llm, prompts, max_tokens=STEPS))
        output = generate(llm, prompts[:1], max_tokens=2, logprobs=-1)[0].outputs[0]
    expected = oracle.logits_after(source, prompts[0], output.token_ids)
    oracle.check_logits(rows(output.logprobs), expected, "pruned", KEPT)
    original = torch.cat([oracle.logits_after(source, *pair) for pair in zip(prompts, answers, strict=True)])
    found = [token for answer in answers for token in answer]
    assert found == oracle.limited(original, "pruned", KEPT).argmax(1).tolist() != original.argmax(1).tolist()
