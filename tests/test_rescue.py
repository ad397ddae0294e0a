"""Rescue from the outside: `prune --rescue`, `verify --rescue`, and a rescued model in transformers."""

import copy
import logging

import pytest
import torch
import transformers

import logitsurgery
from logitsurgery.runtime_patch.engines.transformers import requests as transformers_requests
from logitsurgery.runtime_patch.engines.transformers.rescue import attach_rescue
from logitsurgery.runtime_patch.heads.demand import Demand, Need
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from tests import tiny
from tests.checks import IDS, copy_of, edit_json, edit_tensors, logits_of, read, stock
from tests.screens import is_exact, top_is_exact

GREEDY = {"max_new_tokens": 16, "do_sample": False}
QUICK = {"prompts": 1, "new_tokens": 4}


@pytest.fixture(autouse=True)
def screen_always(monkeypatch, tmp_path):
    """On so small a head the screen would lose the timing at load."""
    monkeypatch.setenv("LOGITSURGERY_MAX_STATES", "8")
    monkeypatch.chdir(tmp_path)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def peaked(tmp_path_factory):
    return tiny.save_peaked(tmp_path_factory.mktemp("peaked") / "model")


def used_screen(model):
    return model.get_output_embeddings().rescue.head.rescored is not None


def some_states(count=4):
    return 3 * torch.randn(count, tiny.HIDDEN, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi", "granite", "gpt2", "gemma2", "gemma4_multimodal"])
def test_a_rescued_checkpoint_is_the_source_with_a_marker(saved, tmp_path, family):
    source = saved(family, max_shard_size="600KB")
    result = logitsurgery.prune(source, rescue=True, output="out")
    assert (result.kind, result.kept, result.added_bytes, result.rewritten) == ("rescue", 0, 0, [])
    assert all(
        (tmp_path / "out" / file.name).read_bytes() == file.read_bytes() for file in source.glob("*.safetensors")
    )
    assert read(tmp_path / "out/config.json")["logitsurgery"]["format_version"] == 2
    original, model = stock(source), logitsurgery.load_model("out")
    assert logits_of(stock(tmp_path / "out")).equal(logits_of(original))
    assert model.generate(IDS, **GREEDY).equal(original.generate(IDS, **GREEDY)) and used_screen(model)
    head = model.get_output_embeddings()
    found = head(some_states())
    assert top_is_exact(found, some_states(), head.weight, head.bias)


def test_scoring_is_always_exact_and_only_decode_steps_use_the_screen(peaked):
    original, model = stock(peaked), logitsurgery.load_model(peaked, rescue=True)
    for ids in (IDS, IDS[:, :1], IDS.T):
        assert model(ids).logits.equal(original(ids).logits)
    step = model(IDS[:, :1], cache=model(IDS).past_key_values).logits
    assert used_screen(model) and not step.equal(original(IDS[:, :1], cache=original(IDS).past_key_values).logits)
    assert not is_exact(model.lm_head(some_states(8)), some_states(8), model.lm_head.weight).all()
    assert model.lm_head(some_states(9)).equal(original.lm_head(some_states(9)))


def test_gradients_come_from_the_dense_product(peaked):
    model = logitsurgery.load_model(peaked, rescue=True)
    with torch.enable_grad():
        states = some_states().requires_grad_()
        model.lm_head(states)[:, 5].sum().backward()
    assert states.grad[0].equal(model.lm_head.weight[5])


def unlikely_tokens(folder):
    return stock(folder)(IDS).logits[0].mean(0).argsort()[:24].tolist()


def requests(folder):
    unlikely = unlikely_tokens(folder)
    others = sorted(set(range(tiny.VOCAB)) - set(unlikely))
    return {
        "mask": {"suppress_tokens": others},
        "bad words": {"bad_words_ids": [[token] for token in others if token != tiny.STOP]},
        "bias": {"sequence_bias": [[[token], 40.0] for token in unlikely]},
        "penalty": {"repetition_penalty": 0.2, "suppress_tokens": list(range(0, tiny.VOCAB, 2))},
        "top_k": {"do_sample": True, "top_k": 150, "temperature": 30.0},
    }


@pytest.mark.parametrize("name", ["mask", "bad words", "bias", "penalty", "top_k"])
def test_generate_gives_the_dense_heads_tokens_through_the_screen(peaked, monkeypatch, name):
    options, model = (
        {**GREEDY, "max_new_tokens": 40, **requests(peaked)[name]},
        logitsurgery.load_model(peaked, rescue=True),
    )

    def generate(model):
        torch.manual_seed(0)
        return model.generate(IDS.repeat(3, 1) + torch.arange(3)[:, None], **options)

    expected = generate(stock(peaked))
    assert generate(model).equal(expected) and used_screen(model)
    monkeypatch.setattr(transformers_requests.DemandUpdater, "demand", Demand((Need(1),)))
    assert not generate(model).equal(expected), "without its guard this request should go wrong"


class Reverse(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return -scores


@pytest.mark.parametrize(
    "options",
    [
        {"logits_processor": transformers.LogitsProcessorList([Reverse()])},
        {"guidance_scale": 3.0, "negative_prompt_ids": IDS[:, :2]},
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 2},
        {"prefix_allowed_tokens_fn": lambda *_: [400, 500, 600]},
        {"do_sample": True, "typical_p": 0.5},
        {"output_scores": True},
        {"output_logits": True},
    ],
    ids=lambda options: list(options)[-1],
)
def test_what_is_not_recognised_takes_the_dense_product(peaked, options):
    results, model = [], logitsurgery.load_model(peaked, rescue=True, exact_top=1)
    for one in (stock(peaked), model):
        torch.manual_seed(0)
        results.append(one.generate(IDS, **{**GREEDY, **options}, return_dict_in_generate=True))
    assert results[0].sequences.equal(results[1].sequences) and not used_screen(model)


UPDATES = {
    "in place": lambda model, new: model.lm_head.weight.copy_(new),
    "through data": lambda model, new: model.lm_head.weight.data.copy_(new),
    "one row through data": lambda model, new: model.lm_head.weight.data[77].copy_(some_states()[0]),
    "new data": lambda model, new: setattr(model.lm_head.weight, "data", new),
    "new parameter": lambda model, new: setattr(model.lm_head, "weight", torch.nn.Parameter(new)),
    "state dict": lambda model, new: model.load_state_dict({"lm_head.weight": new}, strict=False),
    "numpy, then a prefill": lambda model, new: (
        model.lm_head.weight.detach().numpy().__setitem__(77, some_states()[0]),
        model(IDS),
    ),
    "dtype": lambda model, new: model.bfloat16(),
}


@pytest.mark.parametrize("how", UPDATES)
def test_the_screen_follows_the_weights(peaked, how):
    with torch.inference_mode():
        model = logitsurgery.load_model(peaked, rescue=True)
    twin = copy.deepcopy(model)
    UPDATES[how](model, model.lm_head.weight.flip(0))
    for one in (model, twin):
        states = some_states().to(one.dtype)
        assert top_is_exact(one.lm_head(states), states, one.lm_head.weight) and used_screen(one)


def mask_of_head(_head, _inputs, logits):
    return logits.index_fill(-1, torch.arange(1000), -torch.inf)


def mask_of_model(_model, _inputs, output):
    output.logits[..., :1000] = -torch.inf


@pytest.mark.parametrize("hooked", ["head", "model"])
def test_a_hook_that_masks_the_logits_meets_no_estimate(peaked, hooked):
    prompts, outputs = torch.arange(10, 58).view(8, 6), []
    for model in (stock(peaked), logitsurgery.load_model(peaked, rescue=True)):
        if hooked == "head":
            model.lm_head.register_forward_hook(mask_of_head)
        else:
            model.register_forward_hook(mask_of_model)
        outputs.append(model.generate(prompts, **GREEDY))
    assert torch.equal(*outputs)


def test_rows_that_a_class_cuts_off_do_not_stand_for_the_best(peaked):
    class Cut(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, attention_mask=None, **options):
            output = super().forward(input_ids=input_ids, attention_mask=attention_mask, **options)
            output.logits = output.logits[..., :100]
            return output

    prompts, model = torch.arange(10, 58).view(8, 6), Cut.from_pretrained(peaked)
    expected = model.generate(prompts, **GREEDY)
    assert attach_rescue(model, "cut", RescueSettings(max_states=8)) is None
    assert torch.equal(model.generate(prompts, **GREEDY), expected) and used_screen(model)


def test_an_encoder_decoder_serves_on_its_own_head(caplog):
    sizes = {"vocab_size": 256, "d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 2, "d_kv": 16}
    transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).save_pretrained("t5")
    assert type(logitsurgery.load_model("t5", rescue=True).lm_head) is torch.nn.Linear
    assert "because it is an encoder-decoder model" in caplog.text


def test_a_rescued_model_can_be_pickled(peaked):
    torch.save(logitsurgery.load_model(peaked, rescue=True), "model.pt")
    model = torch.load("model.pt", weights_only=False)
    assert torch.equal(model.generate(IDS, **GREEDY), stock(peaked).generate(IDS, **GREEDY)) and used_screen(model)


def test_the_switch_the_override_and_saving(peaked, monkeypatch, caplog, tmp_path):
    assert type(logitsurgery.load_model(peaked).lm_head) is torch.nn.Linear
    monkeypatch.setenv("LOGITSURGERY_RESCUE", "1")
    with caplog.at_level(logging.INFO, "logitsurgery"):
        model = logitsurgery.load_model(peaked)
    assert "rescued head, with kernel cpu-" in caplog.text and "up to 8" in caplog.text
    assert type(logitsurgery.load_model(peaked, rescue=False).lm_head) is torch.nn.Linear
    model.save_pretrained("again")
    assert logits_of(stock(tmp_path / "again")).equal(logits_of(model))
    monkeypatch.setenv("LOGITSURGERY_RESCUE", "maybe")
    with pytest.raises(logitsurgery.SurgeryError, match="LOGITSURGERY_RESCUE is 'maybe'"):
        logitsurgery.load_model(peaked)


def test_a_quantized_head_is_refused_by_prune_and_verify_and_served_as_it_is(saved, caplog):
    logitsurgery.prune(saved(), keep_all=True, quantize="w8a8", output="int8")
    with pytest.raises(logitsurgery.SurgeryError, match=r"already quantized \(compressed-tensors int-quantized"):
        logitsurgery.prune("int8", rescue=True)
    with pytest.raises(logitsurgery.SurgeryError, match="quantized"):
        logitsurgery.verify("int8", rescue=True)
    assert not hasattr(logitsurgery.load_model("int8", rescue=True).lm_head, "rescue")
    assert "serves on its own head, because its head is already pruned or quantized" in caplog.text


def test_a_keepset_that_lies_here_is_used_unless_told_otherwise(saved):
    tiny.write_keepset("keepset.json", tiny.keep_ids(300))
    result = logitsurgery.prune(saved(), rescue=True, output="out")
    assert result.kept == 300 and "--keep-all" in result.warnings[-1]
    assert logitsurgery.prune(saved(), rescue=True, keep_all=True, output="other").kept == 0


@pytest.mark.parametrize("options", [{}, {"rescue": True}], ids=["pruned", "rescued"])
def test_a_nan_is_refused_by_its_token(saved, keepset, tmp_path, options):
    source, token = copy_of(saved(), tmp_path / "source"), tiny.keep_ids(512)[400]
    edit_tensors(source, lambda tensors: tensors["lm_head.weight"][token, 3:4].fill_(torch.nan))
    with pytest.raises(logitsurgery.SurgeryError, match=f"row of token {token} holds NaN"):
        logitsurgery.prune(source, keepset=keepset, **options)


def test_verify_goes_through_the_screen_and_counts_inexact_positions(cli, peaked, texts, monkeypatch):
    arguments = ("verify", peaked, "--rescue", "--corpus", texts.unseen, "--prompts", 1, "--json")
    result = cli(*arguments)
    assert (result["top1_agreement"], result["inexact_positions"], result["lost_mass"]) == (1, 0, 0)
    assert 0 < result["kl_kept"] < 0.005 and 20 < result["rows_rescored"] < tiny.VOCAB / 2
    assert cli(*arguments, "--exact-top", 100)["rows_rescored"] > result["rows_rescored"]

    monkeypatch.setattr("logitsurgery.runtime_patch.heads.building.check_kernel", lambda *_: None)
    for module in ("cpu", "reference"):
        monkeypatch.setattr(f"logitsurgery.runtime_patch.kernels.{module}.SIGMAS", 0.5)
    failed = cli(*arguments, "--exact-top", 100, "--max-kl", "inf", "--min-agreement", 0, code=1)
    assert failed["inexact_positions"] > 0 and [gate["passed"] for gate in failed["gates"]] == [True] * 3 + [False]


def test_format_1_with_rows_of_its_own(saved, keepset, tmp_path):
    source = saved("phi")
    old = tiny.rescued_format_1(source, tmp_path / "old", tiny.keep_ids(512))
    model, original = logitsurgery.load_model(old), stock(source)
    assert model.generate(IDS, **GREEDY).equal(original.generate(IDS, **GREEDY)) and used_screen(model)
    assert logitsurgery.head_rows(old, [999]).equal(original.lm_head.weight[999:1000])
    assert logitsurgery.verify(old, **QUICK).passed

    file = "logitsurgery/rescue.safetensors"
    edit_tensors(
        old, lambda tensors: tensors.update({"original.weight": stock(saved("phi", seed=1)).lm_head.weight.data}), file
    )
    with pytest.raises(logitsurgery.SurgeryError, match="not the head that its kept rows come from"):
        logitsurgery.load_model(old)
    (old / file).unlink()
    with pytest.raises(logitsurgery.SurgeryError, match=r"rescue\.safetensors"):
        logitsurgery.load_model(old)


def test_a_head_that_is_normalised_over_all_rows_is_not_pruned(saved, keepset, tmp_path):
    source = copy_of(saved(), tmp_path / "source")
    edit_json(source / "config.json", lambda config: config.update(norm_head=True))
    with pytest.raises(logitsurgery.SurgeryError, match=r"norm_head.*--rescue"):
        logitsurgery.prune(source, keepset=keepset)
