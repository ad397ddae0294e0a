"""Drafters that share the target's head, and the reductions that never build a row of logits."""

import pytest
import torch
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from tests.vllm_engine import oracle
from tests.vllm_engine.layers.loader import build, check_head, configure, load, loading
from tests.vllm_engine.zoo import eagle_drafter, with_mtp


def drafter_of(target, **speculation):
    config = configure(target, speculative_config={"num_speculative_tokens": 1, **speculation})
    model = build(config)
    with loading(config):
        return load_eagle_model(model, config)


def test_eagle_shares_the_head(zoo, kind, tmp_path):
    drafter = drafter_of(zoo.get(kind), method="eagle", model=str(eagle_drafter(zoo, tmp_path / "eagle")))
    check_head(drafter, zoo.source(), kind)


def test_mtp_shares_the_head(zoo, kind, tmp_path):
    drafter = drafter_of(zoo.operate(with_mtp(zoo, tmp_path / "mtp"), kind), method="mtp")
    check_head(drafter, zoo.source("qwen3_5"), kind)
    hidden, expected = oracle.head_io(zoo.source("qwen3_5"))
    assert torch.equal(drafter.get_top_tokens(hidden), oracle.limited(expected, kind).argmax(-1))


@pytest.mark.parametrize("family", ["llama", "gemma4", "phi"])
@torch.inference_mode()
def test_local_argmax_returns_token_ids(zoo, kind, family):
    model = load(zoo.get(kind, family))
    head, processor = model.lm_head, model.logits_processor
    hidden, expected = oracle.head_io(zoo.source(family), positions=12)
    expected = oracle.limited(expected, kind)
    assert torch.equal(processor.get_top_tokens(head, hidden, head.bias), expected.argmax(-1))

    ids, values = processor.get_top_k_tokens(head, hidden, 4, head.bias)
    assert torch.equal(ids, expected.topk(4).indices)
    torch.testing.assert_close(values, expected.topk(4).values, **oracle.TOLERANCE)

    ids, logprobs = processor.get_top_k_tokens(head, hidden, 4, head.bias, return_log_probs=True)
    torch.testing.assert_close(logprobs, expected.log_softmax(-1).gather(1, ids), atol=0.03, rtol=0)
