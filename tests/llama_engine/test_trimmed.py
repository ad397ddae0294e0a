"""A trimmed file in a stock llama-server, against its source there and in transformers."""

import json
import re

import pytest
import torch
from transformers import AutoTokenizer

import logitsurgery
from tests import tiny, tiny_trim

TEXTS = [*tiny.sentences(8, 3), *tiny.sentences(8, 3, "russian"), "Größe: 1,024 世界 🙂\n\t<|im_end|>"]


@pytest.fixture(scope="module", params=["byte_level", "byte_fallback"])
def models(request, tmp_path_factory):
    """The source and the trimmed model, each as a folder and as a file."""
    folder = tmp_path_factory.mktemp(request.param)
    source = tiny_trim.save(folder / "model", "llama_tied", request.param)
    tiny_trim.write_gguf(folder / "model.gguf", source, "F32")
    keepset = tiny_trim.write_keepset(folder / "keepset.json")
    for name in ("model", "model.gguf"):
        logitsurgery.prune(folder / name, trim=True, keepset=keepset, size=tiny_trim.SIZE)
    return folder


@pytest.fixture(scope="module")
def server(llama, models):
    with llama.stock(models / "model-trimmed.gguf", "--flash-attn", "off", "--jinja") as running:
        yield running


def test_it_cuts_text_as_the_trimmed_folder_does(server, models):
    tokenizer = AutoTokenizer.from_pretrained(models / "model-trimmed")
    for text in TEXTS:
        tokens = server.post("/tokenize", {"content": text, "add_special": True})["tokens"]
        assert tokens == tokenizer.encode(text)


def test_it_has_the_sources_logits(server, models):
    prompt = [5, 300, 20, 400, 9, 333, 77]
    expected = tiny_trim.expected_logits(models / "model", models / "model-trimmed", prompt)[-1].log_softmax(0)
    _, (step,) = server.complete(prompt=prompt, n_predict=1, n_probs=20, grammar='root ::= "e"')
    found = {entry["id"]: entry["logprob"] for entry in step["top_logprobs"]}
    torch.testing.assert_close(torch.tensor([*found.values()]), expected[[*found]], rtol=0, atol=0.03)
    assert int(expected.argmax()) in found


def test_a_chat_follows_its_grammar_and_stops(server):
    chat = {"messages": [{"role": "user", "content": TEXTS[0]}], "seed": 0, "max_tokens": 60}
    (choice,) = server.post("/v1/chat/completions", {**chat, "grammar": 'root ::= "Größe: " [a-z]{9}'})["choices"]
    assert re.fullmatch("Größe: [a-z]{9}", choice["message"]["content"]) and choice["finish_reason"] == "stop"
    schema = {"type": "object", "properties": {"city": {"enum": ["Albuquerque"]}}, "required": ["city"]}
    reply = server.post("/completion", {"prompt": TEXTS[0], "seed": 0, "n_predict": 200, "json_schema": schema})
    assert json.loads(reply["content"]) == {"city": "Albuquerque"}
    assert reply["stop_type"] == "eos"


def test_verify_scores_it_through_servers_as_it_does_in_transformers(llama, trained, tmp_path):
    file = tiny_trim.write_gguf(tmp_path / "model.gguf", trained, "F32")
    keepset = logitsurgery.build_keepset(file, keep_scripts="Latin", output=tmp_path / "keepset.json")
    small = logitsurgery.prune(file, trim=True, keepset=keepset)
    corpus = tiny.write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in TEXTS[5:11]])
    with llama.stock(small.output) as candidate, llama.stock(file) as reference:
        urls = [str(one.client.base_url) for one in (candidate, reference)]
        served = logitsurgery.verify(urls[0], reference=urls[1], keepset=small, corpus=corpus)
    local = logitsurgery.verify(small, corpus=corpus)
    assert served.problems == [] and not served.passed and served.token_growth == local.token_growth
    assert served.reference_bits_per_byte == pytest.approx(local.reference_bits_per_byte, rel=0.01)
    assert served.bits_per_byte == pytest.approx(local.bits_per_byte, rel=0.01)
