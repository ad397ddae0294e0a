"""Dense heads, across model classes."""

import pytest
import torch

from tests import tiny
from tests.vllm_engine import oracle
from tests.vllm_engine.layers.loader import check_head, head_of, load
from tests.vllm_engine.zoo import DROPPED, KEPT


@pytest.mark.parametrize("family", ["llama", "llama_tied", "mistral", "qwen3", "granite", "gpt2", "gemma3", "gemma4"])
def test_text_models(zoo, kind, family):
    model = load(zoo.get(kind, family))
    assert head_of(model).org_vocab_size == (len(KEPT) if kind == "pruned" else tiny.VOCAB)
    assert type(model).__module__.startswith("vllm.")
    check_head(model, zoo.source(family), kind)


@pytest.mark.parametrize("family", ["gemma3_multimodal", "gemma4_multimodal", "qwen3_5"])
def test_multimodal_wrappers(zoo, kind, family):
    check_head(load(zoo.get(kind, family)), zoo.source(family), kind)


@pytest.mark.parametrize("family", ["llama_tied", "phi", "gpt_neox", "gemma2", "cohere"])
def test_transformers_backend(zoo, kind, family):
    model = load(zoo.get(kind, family), model_impl="transformers")
    assert type(model).__name__ == "TransformersForCausalLM"
    check_head(model, zoo.source(family), kind)


def test_cap_after_the_processor(zoo, kind):
    check_head(load(zoo.get(kind, "muse_glimmer")), zoo.source("muse_glimmer"), kind)


def test_unconditional_tie(zoo, kind):
    check_head(load(zoo.get(kind, "lfm2")), zoo.source("lfm2"), kind)


def test_two_models_in_a_process(zoo, kind):
    other_ids = tiny.keep_ids(len(KEPT), seed=1)
    first = load(zoo.get(kind))
    ordinary = load(zoo.source(seed=1))
    second = load(zoo.operate(zoo.source(seed=2), "pruned", other_ids))
    check_head(first, zoo.source(), kind)
    check_head(ordinary, zoo.source(seed=1), "ordinary")
    check_head(second, zoo.source(seed=2), "pruned", kept=other_ids)


@torch.inference_mode()
def test_writes_into_the_logits_do_not_reach_the_next_step(zoo, kind):
    model = load(zoo.get(kind))
    poisoned = model.compute_logits(oracle.head_io(zoo.source())[0]).fill_(torch.nan)
    check_head(model, zoo.source(), kind)
    assert poisoned.isnan().all()


@torch.inference_mode()
def test_large_batch(zoo, kind):
    hidden, expected = oracle.head_io(zoo.source("phi"), positions=100)
    found = load(zoo.get(kind, "phi")).compute_logits(hidden)
    torch.testing.assert_close(found, oracle.limited(expected, kind), **oracle.TOLERANCE)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@torch.inference_mode()
def test_half_precision(zoo, kind, dtype):
    hidden, expected = oracle.head_io(zoo.source("llama_tied"))
    found = load(zoo.get(kind, "llama_tied"), dtype=dtype).compute_logits(hidden.to(getattr(torch, dtype)))
    exact = KEPT if kind == "pruned" else expected[0].topk(10).indices
    assert oracle.relative_error(found[:1, exact], expected[:1, exact]) < 0.01
    assert (torch.isneginf if kind == "pruned" else torch.isfinite)(found[:, DROPPED]).all()


@torch.inference_mode()
def test_finite_fill_survives_a_cap(zoo):
    hidden, _ = oracle.head_io(zoo.source("muse_glimmer"))
    assert (load(zoo.get("finite", "muse_glimmer")).compute_logits(hidden)[:, DROPPED] == -16384).all()


def test_pooling(zoo, kind):
    assert load(zoo.get(kind), runner="pooling").is_pooling_model
