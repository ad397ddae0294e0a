"""`verify` on trimmed models, against figures worked out in stock transformers."""

import json
import math
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
import transformers

import logitsurgery
from logitsurgery.surgery.checkpoint.gguf_file import write_gguf
from logitsurgery.surgery.checkpoint.gguf_model import open_gguf
from logitsurgery.surgery.checkpoint.tensors import Streamed
from tests import tiny, tiny_trim
from tests.checks import copy_of, edit_json, edit_tensors, stock


@pytest.fixture(scope="module")
def english(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("english")
    keepset = logitsurgery.build_keepset(trained, keep_scripts="Latin", trim=True, output=folder / "keepset.json")
    logitsurgery.prune(trained, trim=True, keepset=keepset, output=folder / "small")
    return folder / "small"


@torch.no_grad()
def bits_and_tokens(folder, texts):
    """Each text is scored after the first place at which the source's cut has a boundary."""
    model, tokenizer, bits, tokens, size = stock(folder), transformers.AutoTokenizer.from_pretrained(folder), 0, 0, 0
    for text in texts:
        ids, start = torch.tensor(tokenizer.encode(text)), tiny.tokenizer().tokenize(text)[0]
        first = next(at for at in range(len(ids)) if "".join(tokenizer.convert_ids_to_tokens(ids[:at])) == start)
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[first - 1 :]
        bits, tokens = bits - logprobs.sum().item() / math.log(2), tokens + len(logprobs)
        size += len(text.encode()) - len(start)
    return bits / size, tokens


def test_a_missing_language_fails_and_the_figures_are_right(cli, trained, english, texts):
    assert cli("verify", english, "--corpus", texts.unseen, "--json")["passed"]
    result = cli("verify", english, "--corpus", texts.unseen, "--corpus", texts.russian, "--json", code=1)
    assert {gate["source"] for gate in result["gates"] if not gate["passed"]} == {str(texts.russian)}
    assert "--keep-script" in result["advice"][0]
    for corpus in (texts.unseen, texts.russian):
        lines = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
        (before, old), (after, new) = (bits_and_tokens(model, lines) for model in (trained, english))
        found = result["by_source"][str(corpus)]
        assert (found["reference_bits_per_byte"], found["bits_per_byte"]) == pytest.approx((before, after), rel=1e-4)
        assert found["token_growth"] == pytest.approx(new / old - 1)
    assert result["by_source"][str(texts.unseen)]["cut_alike"] == 1


def test_a_little_of_a_missing_language_in_a_mixed_file_fails(cli, english, tmp_path):
    lines = [*tiny.sentences(92, 7), *tiny.sentences(8, 8, "russian")]
    corpus = tiny.write_jsonl(tmp_path / "mixed.jsonl", [{"text": line} for line in lines])
    limits = ("--max-added-bits", "inf", "--max-token-growth", "inf", "--report", "report.html")
    assert "shattered" in cli("verify", english, "--corpus", corpus, *limits, code=1).stdout.lower()
    assert "mixed.jsonl" in (tmp_path / "report.html").read_text()


def test_a_missing_language_in_the_prompts_fails(english, tmp_path):
    pairs = zip(tiny.sentences(10, 8, "russian"), tiny.sentences(10, 7), strict=True)
    corpus = tiny.write_jsonl(tmp_path / "chats.jsonl", [{"prompt": one, "completion": other} for one, other in pairs])
    result = logitsurgery.verify(english, corpus=corpus, max_added_bits=float("inf"))
    assert (result.passed, result.token_growth) == (False, 0) and result.shattered > 0.9


def test_a_document_that_is_cut_short_is_not_shattered(english, tmp_path):
    corpus = tiny.write_jsonl(tmp_path / "long.jsonl", [{"text": " ".join(tiny.sentences(4, 7))}])
    result = logitsurgery.verify(english, corpus=corpus, max_tokens=15, min_positions=1)
    assert (result.passed, result.positions, result.shattered) == (True, 15, 0)


def swap_rows(folder):
    def swap(tensors):
        tensors["lm_head.weight"][[400, 401]] = tensors["lm_head.weight"][[401, 400]]

    edit_tensors(folder, swap)


def swap_ids(folder):
    def swap(definition):
        vocab = definition["model"]["vocab"]
        vocab["a"], vocab["e"] = vocab["e"], vocab["a"]

    edit_json(folder / "tokenizer.json", swap)


def swap_roles(settings):
    settings["pad_token"], settings["eos_token"] = settings["eos_token"], settings["pad_token"]


def add_stop(settings, token=tiny.VOCAB - 1):
    settings["eos_token_id"] = [*np.ravel(settings["eos_token_id"]).tolist(), token]


FAULTS = {
    "token rows": swap_rows,
    "changed body": lambda folder: edit_tensors(folder, lambda tensors: tensors["model.norm.weight"][3].add_(1e-3)),
    "settings": lambda folder: edit_json(folder / "generation_config.json", lambda old: old.update(eos_token_id=7)),
    "settings, a stale id": lambda folder: edit_json(folder / "generation_config.json", add_stop),
    "settings, a stop at a word": lambda folder: edit_json(
        folder / "generation_config.json", lambda old: add_stop(old, 400)
    ),
    "tokenizer, a second template": lambda folder: (folder / "chat_template.json").write_text(
        '{"chat_template": "{{ messages[0].content }}"}'
    ),
    "settings, with no id": lambda folder: edit_json(folder / "config.json", lambda old: old.update(rms_norm_eps=1e-4)),
    "settings, of sampling": lambda folder: edit_json(
        folder / "generation_config.json", lambda old: old.update(repetition_penalty=1.5)
    ),
    "tokenizer, another template": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"),
    "tokenizer": swap_ids,
    "tokenizer, no decoder": lambda folder: edit_json(folder / "tokenizer.json", lambda old: old.update(decoder=None)),
    "tokenizer, no template": lambda folder: (folder / "chat_template.jinja").unlink(),
    "tokenizer, roles": lambda folder: edit_json(folder / "tokenizer_config.json", swap_roles),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_each_fault_is_named(english, trained, texts, tmp_path, kind):
    FAULTS[kind](copy := copy_of(english, tmp_path / "copy"))
    result = logitsurgery.verify(copy, reference=trained, corpus=texts.unseen, max_tokens=200)
    assert not result.passed and [problem.cause for problem in result.problems] == [kind.partition(",")[0]]


@pytest.mark.parametrize(("change", "words"), [({"format_version": 2}, "version"), ({"source_ids": [3, 2]}, "damaged")])
def test_a_newer_or_a_damaged_map_is_refused(cli, english, tmp_path, change, words):
    edit_json(copy_of(english, tmp_path / "copy") / "trim_map.json", lambda old: old.update(change))
    assert words in cli("verify", "copy", code=2).stderr


def test_a_gguf_file_is_checked_and_scored(cli, trained, english, texts, tmp_path):
    file = tiny_trim.write_gguf(tmp_path / "model.gguf", trained, "F32")
    cli("prune", file, "--trim", "--keepset", english.parent / "keepset.json", "-o", "small.gguf")
    found, expected = (cli("verify", at, "--corpus", texts.russian, "--json", code=1) for at in ("small.gguf", english))
    assert found["problems"] == []
    for figure in ("reference_bits_per_byte", "bits_per_byte", "token_growth"):
        assert found[figure] == pytest.approx(expected[figure], rel=1e-3)
    assert cli("verify", "small.gguf", "--reference", trained, "--corpus", texts.unseen, "--json")["problems"] == []
    head = next(one for one in gguf.GGUFReader(tmp_path / "small.gguf", "r+").tensors if one.name == "output.weight")
    head.data[300, 0] += 1e-3
    (problem,) = cli("verify", "small.gguf", "--corpus", texts.unseen, "--json", code=1)["problems"]
    assert problem["cause"] == "token rows"


def test_a_file_that_was_quantized_afterwards_is_held_to_its_source(cli, trained, english, texts, tmp_path):
    def quantized(name, edit=lambda name, values: values, **fields):
        model = open_gguf(tmp_path / "small.gguf")
        tensors = []
        for tensor in gguf.GGUFReader(tmp_path / "small.gguf").tensors:
            kind = gguf.GGMLQuantizationType["Q8_0" if tensor.data.ndim > 1 else "F32"]
            content = gguf.quantize(edit(tensor.name, np.array(tensor.data)), kind).view(np.uint8)
            tensors.append(
                replace(model.tensors[tensor.name], kind=kind, content=Streamed.of(torch.from_numpy(content)))
            )
        changed = {key: replace(model.fields[key], value=value) for key, value in fields.items()}
        write_gguf(tmp_path / name, model.fields | changed, tensors, lambda _: None)
        result = logitsurgery.verify(tmp_path / name, corpus=texts.unseen)
        return result.passed, [problem.cause for problem in result.problems]

    file = tiny_trim.write_gguf(tmp_path / "model.gguf", trained, "F32")
    cli("prune", file, "--trim", "--keepset", english.parent / "keepset.json", "-o", "small.gguf")
    assert quantized("q8.gguf") == (True, [])
    shifted = quantized("shifted.gguf", lambda name, rows: np.roll(rows, 1, 0) if name == "output.weight" else rows)
    assert shifted == (False, ["token rows"])
    assert quantized("chat.gguf", **{"tokenizer.chat_template": "{{ messages }}"})[1][0] == "settings"
