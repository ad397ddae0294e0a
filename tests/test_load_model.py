"""Pruned and rescued checkpoints in transformers."""

import copy

import pytest
import torch
import transformers

import logitsurgery
from tests import tiny
from tests.checks import IDS, edit_json, edit_tensors, logits_of, read, stock

KEPT = tiny.keep_ids(512)
DROPPED = sorted(set(range(tiny.VOCAB)) - set(KEPT))
GREEDY = {"max_new_tokens": 12, "do_sample": False}
KINDS = {"pruned": {}, "rescued": {"rescue": True}}


@pytest.fixture
def prune(saved, keepset, tmp_path):
    def run(family="llama", **options):
        logitsurgery.prune(saved(family), keepset=keepset, output=tmp_path / "out", **options)
        return tmp_path / "out"

    return run


@pytest.mark.parametrize("family", ["llama", "gemma4", "gemma4_multimodal"])
def test_generate_equals_the_original_limited_to_the_kept_ids(saved, prune, family):
    expected = stock(saved(family)).generate(IDS, suppress_tokens=DROPPED, **GREEDY)
    assert logitsurgery.load_model(prune(family)).generate(IDS, **GREEDY).equal(expected)


def test_stock_transformers_fails_to_load(prune):
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        stock(prune("qwen3"))


def test_the_hint_in_that_error_is_refused(prune):
    with pytest.raises(logitsurgery.SurgeryError, match="would replace the pruned head"):
        logitsurgery.load_model(prune(), ignore_mismatched_sizes=True)


@pytest.mark.parametrize("options", [{}, {"rescue": True}, {"quantize": "w4a16"}], ids=["pruned", "rescued", "int4"])
def test_dtype_device_map_and_a_wide_lm_head(prune, options):
    model = logitsurgery.load_model(prune("qwen3", **options), dtype=torch.bfloat16, device_map="auto")
    logits = model.lm_head(torch.ones(2, 3, tiny.HIDDEN, dtype=torch.bfloat16, device=model.device))
    assert logits.shape == (2, 3, tiny.VOCAB) and logits.dtype == torch.bfloat16


@pytest.mark.parametrize("kind", KINDS)
def test_pipeline(saved, prune, kind):
    def answer(model, **extra):
        pipe = transformers.pipeline("text-generation", model=model, tokenizer=tiny.tokenizer())
        return pipe([{"role": "user", "content": "eta"}], **GREEDY, **extra)[0]["generated_text"][-1]["content"]

    limit = {"suppress_tokens": DROPPED} if kind == "pruned" else {}
    assert answer(logitsurgery.load_model(prune(**KINDS[kind]))) == answer(stock(saved()), **limit)


def test_dropped_tokens_stay_dropped_after_a_soft_cap_in_tuples_and_in_the_loss(saved, prune):
    model, ids = logitsurgery.load_model(prune("gemma4")), torch.tensor([KEPT[260:270]])
    loss, logits, *_ = model(input_ids=ids, labels=ids, return_dict=False)
    assert logits[..., DROPPED].isneginf().all()
    expected = logits_of(stock(saved("gemma4")), ids).index_fill(1, torch.tensor(DROPPED), -torch.inf)
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(expected[:-1], ids[0, 1:]))


@pytest.mark.parametrize("options", [{}, {"fill": "finite"}, {"rescue": True}], ids=["default", "finite", "rescued"])
@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_guidance(saved, prune, family, options):
    guided = {"guidance_scale": 3.0, "negative_prompt_ids": IDS[:, :2], **GREEDY}
    expected = stock(saved(family)).generate(IDS, suppress_tokens=None if "rescue" in options else DROPPED, **guided)
    assert logitsurgery.load_model(prune(family, **options)).generate(IDS, **guided).equal(expected)


def test_guidance_of_the_users_own_gives_the_right_token_or_stops(saved, prune):
    def mix(_ids, scores):
        return 3 * scores - 2 * scores.tanh().where(scores.isfinite(), scores)

    model = logitsurgery.load_model(prune("llama"))
    expected = stock(saved()).generate(IDS, suppress_tokens=DROPPED, **GREEDY)  # `mix` keeps the order of logits.
    assert model.generate(IDS, logits_processor=[mix], **GREEDY).equal(expected)
    hides_nan = [lambda ids, scores: (mix(ids, scores) - 1e3).nan_to_num()]
    assert model.generate(IDS, logits_processor=hides_nan, **GREEDY).equal(expected)
    with pytest.raises(logitsurgery.SurgeryError, match="--fill finite"):
        model.generate(IDS, logits_processor=[lambda ids, scores: mix(ids, scores).log_softmax(1)], **GREEDY)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_multimodal"])
def test_saving_and_reloading(prune, tmp_path, family):
    model = logitsurgery.load_model(prune(family))
    model.save_pretrained(tmp_path / "again")
    assert logits_of(logitsurgery.load_model(tmp_path / "again")).equal(logits_of(model))
    assert read(tmp_path / "again/keepset.json")["keep_ids"] == KEPT
    assert logitsurgery.head_rows(tmp_path / "again", KEPT).equal(model.lm_head.weight)


def test_saving_is_refused_where_it_would_lose_tensors(prune, tmp_path):
    with pytest.raises(logitsurgery.SurgeryError, match="save_pretrained"):
        logitsurgery.load_model(prune(quantize="w8a8")).save_pretrained(tmp_path / "again")
    assert not (tmp_path / "again").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_several_models_copies_and_casts_in_one_process(saved, prune, tmp_path, kind):
    first = logitsurgery.load_model(prune("qwen3", **KINDS[kind]))
    before = logits_of(first)
    others = tiny.keep_ids(400, seed=5)
    logitsurgery.prune(saved("qwen3"), keepset=tiny.write_keepset(tmp_path / "k.json", others), output=tmp_path / "two")
    assert logits_of(logitsurgery.load_model(tmp_path / "two"))[0].isfinite().nonzero()[:, 0].tolist() == others
    assert logits_of(stock(saved("qwen3"))).isfinite().all()
    torch.testing.assert_close(logits_of(copy.deepcopy(first).double()), before, rtol=0, atol=0.05)
    assert logits_of(first).equal(before)


def test_a_missing_head_is_fatal(prune):
    output = prune()
    edit_tensors(output, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(logitsurgery.SurgeryError, match=r"lm_head\.weight"):
        logitsurgery.load_model(output)


@pytest.mark.parametrize(("family", "needs_remask"), [("llama", False), ("granite", False), ("gemma4", True)])
def test_only_classes_that_revive_dropped_tokens_are_masked_again(prune, family, needs_remask):
    model = logitsurgery.load_model(prune(family))
    assert model.needs_remask == needs_remask and logits_of(model)[:, DROPPED].isneginf().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 4}, "format_version 4"), ({"kind": "hashed"}, "'hashed'"), ({"kept": 5}, "damaged")],
)
def test_unknown_or_damaged_marker(prune, change, message):
    output = prune()
    edit_json(output / "config.json", lambda config: config["logitsurgery"].update(change))
    with pytest.raises(logitsurgery.SurgeryError, match=message):
        logitsurgery.load_model(output)


def test_head_rows(saved, prune):
    output, ids = prune("qwen3"), [KEPT[-1], 7, KEPT[300], 7]
    assert logitsurgery.head_rows(output, ids).equal(stock(saved("qwen3")).lm_head.weight[ids])
    with pytest.raises(logitsurgery.SurgeryError, match=rf"\[{DROPPED[0]}\].*pruned"):
        logitsurgery.head_rows(output, [7, DROPPED[0]])
