"""`prune --trim` on GGUF files. The gguf package reads every output. `tests/llama_engine` runs them."""

import json

import gguf
import numpy as np
import pytest

import logitsurgery
from logitsurgery import SurgeryError
from tests import tiny, tiny_trim
from tests.checks import read
from tests.tiny_trim import PAD, SIZE, START, STOP


def fields_and_tensors(path):
    reader = gguf.GGUFReader(path)
    fields = {name: field.contents() for name, field in reader.fields.items()}
    return fields, {tensor.name: (tensor.tensor_type, tensor.data) for tensor in reader.tensors}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_trim.save(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(("kind", "family"), [("byte_level", "llama"), ("byte_fallback", "llama_tied")])
@pytest.mark.parametrize("built_for", ["the folder", "the file"])
def test_one_keepset_trims_both_forms_alike(tmp_path, cli, texts, kind, family, built_for):
    folder = tiny_trim.save(tmp_path / "model", family, kind)
    file = tiny_trim.write_gguf(tmp_path / "model.gguf", folder, "Q4_0")
    model = file if built_for == "the file" else folder
    cli("build-keepset", model, "--trim", "--corpus", texts.seen, "--size", SIZE)
    cli("prune", folder, "--trim")
    result = cli("prune", file, "--trim", "--json")

    (old, before), (new, after) = fields_and_tensors(file), fields_and_tensors(tmp_path / "model-trimmed.gguf")
    kept = json.loads(new["logitsurgery.trim_map"])["source_ids"]
    assert kept == tiny_trim.source_ids(tmp_path / "model-trimmed") == read(tmp_path / "keepset.json")["keep_ids"]
    assert new["llama.vocab_size"] == result["kept"] == SIZE and before.keys() == after.keys()
    for name, (form, data) in before.items():
        assert after[name][0] == form and np.array_equal(
            after[name][1], data[kept] if len(data) == tiny.VOCAB else data
        )
    for key in {"tokenizer.ggml.tokens", "tokenizer.ggml.token_type", "tokenizer.ggml.scores"} & old.keys():
        assert new[key] == [old[key][token] for token in kept]
    assert [kept[new[f"tokenizer.ggml.{role}_token_id"]] for role in ("padding", "bos", "eos")] == [PAD, START, STOP]
    if kind == "byte_level":
        merges = read(tmp_path / "model-trimmed/tokenizer.json")["model"]["merges"]
        assert new["tokenizer.ggml.merges"] == list(map(" ".join, merges))


REFUSED = {
    "token_prior.weight": lambda writer: writer.add_tensor("token_prior.weight", np.zeros(tiny.VOCAB, np.float32)),
    "blk.0.ffn_gate_tid2eid": lambda writer: writer.add_tensor("blk.0.ffn_gate_tid2eid", np.zeros((8, 8), np.int32)),
    "llama.token_weights": lambda writer: writer.add_array("llama.token_weights", [0.5] * tiny.VOCAB),
    "llama.ngram_size": lambda writer: writer.add_uint32("llama.ngram_size", 3),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_renumbered_is_refused_by_name(tmp_path, folder, name):
    file = tiny_trim.write_gguf(tmp_path / "model.gguf", folder, edit=REFUSED[name])
    with pytest.raises(SurgeryError, match=name):
        logitsurgery.prune(file, trim=True, keepset=tiny_trim.write_keepset(tmp_path / "k.json"))
    assert {path.name for path in tmp_path.iterdir()} == {"model.gguf", "k.json"}


def test_bad_input_is_named_and_loses_nothing(tmp_path, folder, cli):
    file = tiny_trim.write_gguf(tmp_path / "model.gguf", folder)
    content = file.read_bytes()
    tiny_trim.write_keepset(tmp_path / "keepset.json")
    assert "Pass --trim" in cli("prune", file, code=2).stderr
    assert "llama-quantize" in cli("prune", file, "--trim", "--quantize", "w8a8", code=2).stderr
    assert "exists" in cli("prune", file, "--trim", "-o", file, code=2).stderr
    assert "does not convert" in cli("prune", folder, "--trim", "-o", "small.gguf", code=2).stderr
    (tmp_path / "short.gguf").write_bytes(content[:-100])
    assert "cut short" in cli("prune", "short.gguf", "--trim", code=2).stderr
    assert file.read_bytes() == content and len(list(tmp_path.iterdir())) == 3
