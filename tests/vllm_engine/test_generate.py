"""Greedy decoding in the real engine, logit for logit."""

import pytest
import torch

from tests import tiny
from tests.vllm_engine import oracle
from tests.vllm_engine.engine import TRACED, check_generation, generate, rows, start
from tests.vllm_engine.zoo import KEPT, as_pck04


def test_soft_capped_gemma4(zoo, kind):
    with start(zoo.get(kind, "gemma4")) as llm:
        check_generation(llm, zoo.source("gemma4"), kind)


@pytest.mark.parametrize("family", ["llama_tied", "opt"])
def test_w8a8(zoo, family):
    with start(zoo.get("w8a8", family)) as llm:
        for result in generate(llm, logprobs=-1):
            output = result.outputs[0]
            expected = oracle.logits_after(zoo.source(family), result.prompt_token_ids, output.token_ids)
            oracle.check_int8_logits(rows(output.logprobs), expected)


@pytest.mark.extended
@pytest.mark.parametrize("family", ["gemma3_multimodal", "gemma4_multimodal"])
def test_multimodal_wrapper(zoo, kind, family):
    with start(zoo.get(kind, family), language_model_only=True) as llm:
        check_generation(llm, zoo.source(family), kind)


@pytest.mark.extended
@pytest.mark.parametrize("family", ["llama_tied", "gpt_neox"])
def test_transformers_backend(zoo, kind, family):
    with start(zoo.get(kind, family), model_impl="transformers") as llm:
        check_generation(llm, zoo.source(family), kind)


@pytest.mark.extended
def test_cap_after_the_processor(zoo, kind):
    with start(zoo.get(kind, "muse_glimmer"), language_model_only=True) as llm:
        check_generation(llm, zoo.source("muse_glimmer"), kind)


@pytest.mark.extended
def test_unconditional_tie(zoo, kind):
    """Against the original in vLLM, whose CPU build does not match transformers on this body."""
    with start(zoo.source("lfm2")) as llm:
        limit = KEPT if kind == "pruned" else None
        expected = generate(llm, logprobs=-1, allowed_token_ids=limit)[0].outputs[0]
    with start(zoo.get(kind, "lfm2")) as llm:
        found = generate(llm, logprobs=-1)[0].outputs[0]
    assert found.token_ids == expected.token_ids
    oracle.check_logits(rows(found.logprobs), rows(expected.logprobs), kind)


@pytest.mark.extended
def test_reloading_the_same_weights(zoo, kind):
    with start(zoo.get(kind, "llama_tied")) as llm:
        llm.collective_rpc("reload_weights")
        check_generation(llm, zoo.source("llama_tied"), kind)


@pytest.mark.extended
def test_pooling(zoo, kind):
    prompt = [1, 300, 700, 999]
    with start(zoo.get(kind), runner="pooling") as llm:
        found = llm.embed([{"prompt_token_ids": prompt}], use_tqdm=False)[0].outputs.embedding
    expected = oracle.last_hidden_state(zoo.source(), prompt)
    torch.testing.assert_close(torch.tensor(found), expected / expected.norm(), **oracle.TOLERANCE)


@pytest.mark.extended
def test_pck04_checkpoint(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("PCK04_KEEPSET", str(tiny.write_keepset(tmp_path / "keepset.json", KEPT)))
    with start(as_pck04(zoo.get("pruned", "gemma4"), tmp_path / "model")) as llm:
        check_generation(llm, zoo.source("gemma4"), "pruned")


@pytest.mark.extended
def test_compiled(zoo, kind):
    with start(zoo.get(kind, "qwen3"), **TRACED) as llm:
        check_generation(llm, zoo.source("qwen3"), kind)
