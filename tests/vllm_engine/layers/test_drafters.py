"""Drafters that share the target's head, and the reductions that never build a row of logits."""

import pytest
import torch
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from logitsurgery import SurgeryError
from tests import tiny
from tests.vllm_engine import oracle
from tests.vllm_engine.engine import leave_groups
from tests.vllm_engine.layers.loader import build, check_head, configure, load, loading, screen_of
from tests.vllm_engine.zoo import DROPPED, KEPT, eagle_drafter, glm_with_mtp, with_mtp


def both_of(target, **speculation):
    leave_groups()  # A model with experts needs a group that the others do not make.
    config = configure(target, speculative_config={"num_speculative_tokens": 1, **speculation})
    model = build(config)
    with loading(config):
        return model, load_eagle_model(model, config)


@torch.inference_mode()
def check_drafts(drafter, source, kind):
    hidden, expected = oracle.head_io(source)
    if kind != "rescued":
        return check_head(drafter, source, kind)
    assert drafter.compute_logits(hidden).argmax(1).equal(expected.argmax(1))
    assert screen_of(drafter).rescored.max() < tiny.VOCAB / 2, "it should certify only its best token"


def test_eagle_shares_the_head(zoo, kind, tmp_path):
    _, drafter = both_of(zoo.get(kind), method="eagle", model=str(eagle_drafter(zoo, tmp_path / "eagle")))
    check_drafts(drafter, zoo.source(), kind)


def test_mtp_shares_the_head(zoo, kind, tmp_path):
    _, drafter = both_of(zoo.operate(with_mtp(zoo.source("qwen3_5"), tmp_path / "mtp"), kind), method="mtp")
    check_drafts(drafter, zoo.source("qwen3_5"), kind)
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


def drafters(zoo, tmp_path):
    return {
        "eagle": lambda: both_of(zoo.source(), method="eagle", model=str(eagle_drafter(zoo, tmp_path / "eagle"))),
        "qwen3_5": lambda: both_of(with_mtp(zoo.source("qwen3_5"), tmp_path / "mtp"), method="mtp"),
        "glm": lambda: both_of(glm_with_mtp(zoo), method="mtp"),
    }


@pytest.mark.parametrize("name", ["eagle", "qwen3_5", "glm"])
@torch.inference_mode()
def test_a_draft_keepset_shortens_only_the_drafters_head(zoo, tmp_path, monkeypatch, name):
    hidden = torch.randn(3, tiny.HIDDEN, generator=torch.Generator().manual_seed(0))
    (tmp_path / "stock").mkdir()
    stock_target, stock_drafter = drafters(zoo, tmp_path / "stock")[name]()
    monkeypatch.setenv("LOGITSURGERY_DRAFT_KEEPSET", str(tiny.write_keepset(tmp_path / "keepset.json", KEPT)))
    target, drafter = drafters(zoo, tmp_path)[name]()
    found = drafter.compute_logits(hidden)
    torch.testing.assert_close(found[:, KEPT], stock_drafter.compute_logits(hidden)[:, KEPT], **oracle.TOLERANCE)
    assert found[:, DROPPED].isneginf().all()
    assert target.compute_logits(hidden).equal(stock_target.compute_logits(hidden))


def test_a_draft_keepset_of_another_tokenizer_is_refused(zoo, tmp_path, monkeypatch):
    (tmp_path / "keepset.json").write_text('{"keep_ids": [1, 2], "tokenizer_fingerprint": "sha256:0"}')
    monkeypatch.setenv("LOGITSURGERY_DRAFT_KEEPSET", str(tmp_path / "keepset.json"))
    with pytest.raises(SurgeryError, match="another tokenizer"):
        drafters(zoo, tmp_path)["eagle"]()


@torch.inference_mode()
def test_glms_second_head_beside_a_pruned_target(zoo):
    _, drafter = both_of(zoo.operate(glm_with_mtp(zoo), "pruned"), method="mtp")
    logits = drafter.compute_logits(torch.ones(1, tiny.HIDDEN))
    assert logits[0].isfinite().nonzero()[:, 0].tolist() == KEPT
