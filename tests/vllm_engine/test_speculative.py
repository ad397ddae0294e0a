"""Speculation changes no greedy output, whichever side is pruned."""

import pytest

from tests.vllm_engine import oracle
from tests.vllm_engine.engine import PROMPTS, generate, start, tokens
from tests.vllm_engine.zoo import DROPPED

pytestmark = pytest.mark.extended

STEPS = 24


def speculate(target, settings=None, **speculation):
    """The greedy output, and the share of drafted tokens that the target accepted."""
    config = {"num_speculative_tokens": 1, **speculation}
    with start(target, speculative_config=config, disable_log_stats=False, **settings or {}) as llm:
        output = tokens(generate(llm, max_tokens=STEPS))
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return output, counts["vllm:spec_decode_num_accepted_tokens"] / counts["vllm:spec_decode_num_draft_tokens"]


def greedy(zoo, kind):
    return [oracle.greedy(zoo.source(), kind, prompt, STEPS) for prompt in PROMPTS]


def test_pruned_target(zoo, kind):
    output, accepted = speculate(zoo.get(kind), method="draft_model", model=str(zoo.source()))
    assert output == greedy(zoo, kind)
    assert 0.2 < accepted < 0.9 if kind == "pruned" else accepted == 1


def test_pruned_draft(zoo, kind):
    output, accepted = speculate(zoo.source(), method="draft_model", model=str(zoo.get(kind)))
    assert output == greedy(zoo, "ordinary")
    assert set(output[0]) & set(DROPPED)
    assert 0.2 < accepted < 0.9 if kind == "pruned" else accepted == 1


def test_quantized_draft(zoo):
    output, accepted = speculate(zoo.source(), method="draft_model", model=str(zoo.get("w8a8")))
    assert output == greedy(zoo, "ordinary")
    assert 0.2 < accepted < 0.9
