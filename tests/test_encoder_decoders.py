"""Rescue for tiny random T5, BART, Marian, M2M100 and Whisper models. The stock model is the oracle."""

import pytest
import torch
import transformers

import logitsurgery
from logitsurgery.runtime_patch.engines.transformers import requests
from tests import tiny
from tests.checks import IDS, stock

_TOKENS = {"vocab_size": tiny.VOCAB, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1, "d_model": 128}
_BART = {**_TOKENS, "init_std": 0.3, "tie_word_embeddings": False}
_BART |= {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 1), ("ffn_dim", 64), ("attention_heads", 2))
}
_SPEECH = {"num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 64, "bos_token_id": 1}
FAMILIES = {
    "t5": ("T5ForConditionalGeneration", {**_TOKENS, "d_ff": 64, "num_layers": 1, "num_heads": 2, "d_kv": 16}),
    "bart": ("BartForConditionalGeneration", _BART),
    "marian": ("MarianMTModel", _BART),
    "m2m100": ("M2M100ForConditionalGeneration", _BART),
    "whisper": ("WhisperForConditionalGeneration", {**_BART, **_SPEECH}),
}
NO_TIMESTAMPS = 972  # The 51 tokens after it are timestamps.
WHISPER = {
    "eos_token_id": 960,
    "pad_token_id": 960,
    "decoder_start_token_id": 961,
    "lang_to_id": {"<|en|>": 962, "<|de|>": 963},
    "task_to_id": {"transcribe": 964, "translate": 965},
    "prev_sot_token_id": 970,
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "is_multilingual": True,
    "suppress_tokens": [*range(0, 960, 3), *range(961, NO_TIMESTAMPS + 1)],
    "begin_suppress_tokens": [220, 960],
    "max_length": 32,
}


@pytest.fixture(autouse=True)
def screen_always(monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_MAX_STATES", "8")


def save(folder, family):
    model = tiny.build(*FAMILIES[family])
    if family == "marian":  # Its bias is trained, and BART's is zero.
        model.final_logits_bias.normal_(std=4)
    if family == "whisper":
        model.generation_config = transformers.GenerationConfig(**WHISPER)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def seeded(model, inputs, **options):
    torch.manual_seed(0)
    return model.generate(inputs, **options)


@pytest.mark.parametrize("family", ["t5", "bart", "marian", "m2m100"])
def test_text_models_give_the_stock_tokens(tmp_path, family, monkeypatch, caplog):
    monkeypatch.setenv("LOGITSURGERY_AUDIT", "1")
    original, model = stock(save(tmp_path, family)), logitsurgery.load_model(tmp_path, rescue=True)
    prompts, length = IDS.repeat(3, 1) + torch.arange(3)[:, None], {"min_new_tokens": 20, "max_new_tokens": 20}
    penalties = {"no_repeat_ngram_size": 1, "forced_bos_token_id": 7, "encoder_repetition_penalty": 1.5}
    for options in ({}, penalties, {"do_sample": True, "temperature": 9.0, "top_k": 0, "forced_eos_token_id": 5}):
        assert seeded(model, prompts, **length, **options).equal(seeded(original, prompts, **length, **options))
    assert logitsurgery.rescue(model).screened_steps == 57 and "logitsurgery" not in caplog.text


def test_a_later_bias_is_added_to_the_rounded_product_as_in_the_stock_model(tmp_path):
    original = stock(save(tmp_path, "marian"), dtype=torch.bfloat16)
    model, inputs = logitsurgery.load_model(tmp_path, rescue=True, dtype=torch.bfloat16), (IDS.T, None, IDS.T)
    with torch.no_grad(), logitsurgery.allow_estimates(top_k=20):
        found, expected = (one(*inputs).logits for one in (model, original))
    best = expected.topk(20).indices
    assert found.dtype == expected.dtype and not found.equal(expected)
    torch.testing.assert_close(found.gather(2, best), expected.gather(2, best), rtol=0.01, atol=0)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return save(tmp_path_factory.mktemp("whisper"), "whisper")


def sound(frames=100):
    return torch.randn(3, 8, frames, generator=torch.Generator().manual_seed(0))


LONG = {"attention_mask": torch.ones(3, 260, dtype=torch.int64), "temperature": (0.0, 0.6)}


@pytest.mark.parametrize(
    ("frames", "options", "gains"),
    [
        (100, {}, True),  # It detects the language.
        (100, {"language": "de", "return_timestamps": True}, True),
        (100, {"return_timestamps": True, "temperature": 3.0}, True),
        (260, {**LONG, "compression_ratio_threshold": 0.1}, True),
        (260, {**LONG, "logprob_threshold": -0.5, "no_speech_threshold": 1e-4}, False),
    ],
    ids=["language", "timestamps", "sampled", "fallback", "no speech"],
)
def test_whisper_gives_the_stock_tokens(whisper, frames, options, gains):
    model = stock(whisper)
    expected, handle = seeded(model, sound(frames), **options), logitsurgery.rescue(model)
    assert seeded(model, sound(frames), **options).equal(expected) and (handle.screened_steps > 10) == gains


def test_without_their_guard_timestamps_go_wrong(whisper, monkeypatch):
    model = stock(whisper)
    expected = seeded(model, sound(), return_timestamps=True)
    logitsurgery.rescue(model)
    monkeypatch.setattr(requests, "_prefer_timestamps", lambda *_: None)
    assert seeded(model, sound(), return_timestamps=True).tolist() != expected.tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_commands(tmp_path, cli, texts, family):
    folder = save(tmp_path / "model", family)
    model = stock(folder)
    decoder = {name: one for name, one in model.get_decoder().named_parameters() if "embed_" not in name}
    read_once = ("encoder_attn.k_", "encoder_attn.v_", "EncDecAttention.k", "EncDecAttention.v")
    body = sum(one.nbytes for name, one in decoder.items() if not any(part in name for part in read_once))
    found = cli("inspect", folder, "--json")
    assert found["step_bytes"] - found["head_bytes"] == pytest.approx(body, rel=0.02)
    assert [estimate["scheme"] for estimate in found["estimates"]] == ["rescue"]
    if family in ("t5", "whisper"):
        timed = cli("bench", folder, "--batch", 1, "--seconds", 0, "--new-tokens", 3, "--json")
        assert "rescue" in [one["kind"] for one in timed["decode"]]
    assert "encoder-decoder" in cli("prune", folder, "--trim", code=2).stderr
    verify = ("verify", folder, "--rescue", "--corpus", texts.unseen, "--max-tokens", 300, "--new-tokens", 4)
    if family == "whisper":
        assert "LOGITSURGERY_AUDIT" in cli(*verify, code=2).stderr
    else:
        result = cli(*verify, "--json")
        assert result["inexact_positions"] == 0 and result["rows_rescored"] > 0
