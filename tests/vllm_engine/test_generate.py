"""Greedy decoding in the real engine, logit for logit."""

import pytest

from tests.vllm_engine import oracle
from tests.vllm_engine.engine import TRACED, check_generation, generate, rows, start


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
def test_reloading_the_same_weights(zoo, kind):
    with start(zoo.get(kind, "llama_tied")) as llm:
        llm.collective_rpc("reload_weights")
        check_generation(llm, zoo.source("llama_tied"), kind)


@pytest.mark.extended
def test_compiled(zoo, kind):
    with start(zoo.get(kind, "qwen3"), **TRACED) as llm:
        check_generation(llm, zoo.source("qwen3"), kind)
