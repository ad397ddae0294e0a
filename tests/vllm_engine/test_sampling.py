"""The sampler's options, on one engine for each kind of head."""

import pytest
import torch
from vllm.exceptions import VLLMValidationError

from tests import tiny
from tests.vllm_engine import oracle
from tests.vllm_engine.engine import PROMPTS, check_generation, generate, rows, start, tokens
from tests.vllm_engine.zoo import DROPPED, KEPT

PROMPT = PROMPTS[0]


@pytest.fixture(scope="module")
def llm(zoo, kind):
    with start(zoo.get(kind)) as llm:
        yield llm


def expected_for(zoo, kind, output):
    return oracle.limited(oracle.logits_after(zoo.source(), PROMPT, output.token_ids), kind)


@pytest.mark.also_on_0_32
def test_greedy(zoo, kind, llm):
    check_generation(llm, zoo.source(), kind)


@pytest.mark.extended
def test_temperature_and_n(zoo, kind, llm):
    outputs = generate(llm, [PROMPT], temperature=0.25, n=400, max_tokens=1, seed=0)[0].outputs
    drawn = torch.tensor([output.token_ids[0] for output in outputs])
    chances = (expected_for(zoo, kind, outputs[0])[0] / 0.25).softmax(-1)
    best = chances.topk(5).indices
    assert (chances[drawn] > 0).all()
    torch.testing.assert_close(drawn.bincount(minlength=tiny.VOCAB)[best] / 400, chances[best], atol=0.08, rtol=0)


def test_high_temperature(kind, llm):
    outputs = generate(llm, [PROMPT], temperature=2, n=4, max_tokens=40, seed=0)[0].outputs
    drawn = {token for output in outputs for token in output.token_ids}
    assert drawn.isdisjoint(DROPPED) == (kind == "pruned")


def test_top_p(zoo, kind, llm):
    for output in generate(llm, [PROMPT], temperature=1, top_p=0.2, n=4, seed=0)[0].outputs:
        for chances, token in zip(expected_for(zoo, kind, output).softmax(-1), output.token_ids, strict=True):
            assert chances[chances > chances[token]].sum() < 0.22


def test_penalties(zoo, kind, llm):
    penalties = {"repetition_penalty": 0.6, "frequency_penalty": 0.4, "presence_penalty": -0.5}
    output = generate(llm, [PROMPT], max_tokens=24, **penalties)[0].outputs[0]
    chosen = list(output.token_ids)
    assert len(set(chosen)) < len(chosen), "the penalties should have made it repeat"
    for step, logits in enumerate(expected_for(zoo, kind, output)):
        seen = list({*PROMPT, *chosen[:step]})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 0.6, logits[seen] * 0.6)
        counts = torch.tensor(chosen[:step], dtype=torch.long).bincount(minlength=tiny.VOCAB)
        logits += 0.5 * (counts > 0) - 0.4 * counts
        assert logits.max() - logits[chosen[step]] < 1e-3


def test_logit_bias(zoo, kind, llm):
    assert tokens(generate(llm, [PROMPT], logit_bias={KEPT[-1]: 100})) == [[KEPT[-1]] * 8]
    unbiased = oracle.greedy(zoo.source(), kind, PROMPT, 8)
    expected = unbiased if kind == "pruned" else [DROPPED[0]] * 8
    assert tokens(generate(llm, [PROMPT], logit_bias={DROPPED[0]: 100})) == [expected]


def test_min_tokens(zoo, kind, llm):
    results = generate(llm, [PROMPT], logit_bias={tiny.STOP: 100}, min_tokens=4, ignore_eos=False)
    assert tokens(results) == [[*oracle.greedy(zoo.source(), kind, PROMPT, 4), tiny.STOP]]


def test_prompt_logprobs(zoo, kind, llm):
    prompt = [1, KEPT[-1], DROPPED[0], KEPT[-2], DROPPED[1]]
    found = rows(generate(llm, [prompt], prompt_logprobs=-1, max_tokens=1)[0].prompt_logprobs[1:])
    oracle.check_logits(found, oracle.logits_after(zoo.source(), prompt[:1], prompt[1:]), kind)


def test_allowed_token_ids(kind, llm):
    if kind == "rescued":
        assert tokens(generate(llm, [PROMPT], allowed_token_ids=DROPPED[:1])) == [DROPPED[:1] * 8]
        return
    with pytest.raises(VLLMValidationError, match="was pruned"):
        generate(llm, allowed_token_ids=DROPPED[:3])
    assert tokens(generate(llm, [PROMPT], allowed_token_ids=[DROPPED[0], KEPT[-1]])) == [KEPT[-1:] * 8]
