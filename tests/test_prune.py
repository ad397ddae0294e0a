"""Dense surgery, on every layout."""

import hashlib

import pytest
import torch
import transformers

import logitsurgery
from tests import tiny
from tests.checks import check_checkpoint, copy_of, edit_json, edit_tensors, logits_of, read, same_bytes, stock

KEPT = tiny.keep_ids(512)
DROPPED = sorted(set(range(tiny.VOCAB)) - set(KEPT))


def assert_pruned_right(source, output, original=None):
    original = original or stock(source)
    head, stored = original.get_output_embeddings(), check_checkpoint(source, output, KEPT)
    assert stored.keys() == dict(head.named_parameters()).keys()
    assert all(same_bytes(tensor, getattr(head, suffix)[KEPT].detach()) for suffix, tensor in stored.items())
    logits = logits_of(logitsurgery.load_model(output))
    torch.testing.assert_close(logits[:, KEPT], logits_of(original)[:, KEPT], rtol=1e-2, atol=1e-4)
    assert logits.shape[1] == tiny.VOCAB and logits[:, DROPPED].isneginf().all()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family(saved, keepset, tmp_path, family):
    logitsurgery.prune(saved(family), keepset=keepset, output=tmp_path / "out")
    assert_pruned_right(saved(family), tmp_path / "out")


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi", "gemma3_multimodal"])
def test_sharded_bfloat16(saved, keepset, tmp_path, family):
    source = saved(family, dtype=torch.bfloat16, max_shard_size="200KB")
    before = {file: hashlib.sha256(file.read_bytes()).digest() for file in source.iterdir()}
    result = logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out")
    assert_pruned_right(source, tmp_path / "out")
    assert any(name.endswith(".safetensors") for name in result.copied)
    assert all((tmp_path / "out" / name).read_bytes() == (source / name).read_bytes() for name in result.copied)
    assert before == {file: hashlib.sha256(file.read_bytes()).digest() for file in source.iterdir()}


def test_gpt2_names_without_their_prefix(saved, keepset, tmp_path):
    source = copy_of(saved("gpt2"), tmp_path / "source")
    edit_tensors(source, lambda t: t.update({name.removeprefix("transformer."): t.pop(name) for name in list(t)}))
    edit_json(source / "config.json", lambda config: config.pop("tie_word_embeddings", None))
    logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out")
    assert_pruned_right(source, tmp_path / "out")


@pytest.mark.parametrize("differs", [False, True])
def test_tied_model_that_also_stores_a_head(saved, keepset, tmp_path, differs):
    source = copy_of(saved("llama_tied"), tmp_path / "source")
    edit_tensors(source, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] * (1 + differs)}))
    assert logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out").untied != differs
    assert_pruned_right(source, tmp_path / "out")


def test_config_that_omits_vocab_size(saved, tmp_path):
    vocab = transformers.LlamaConfig().vocab_size
    source = copy_of(saved(vocab_size=vocab), tmp_path / "source")
    edit_json(source / "config.json", lambda config: config.pop("vocab_size"))
    (tmp_path / "ids.json").write_text(str(KEPT))
    logitsurgery.prune(source, keepset=tmp_path / "ids.json", output=tmp_path / "out")
    assert logits_of(logitsurgery.load_model(tmp_path / "out")).shape[1] == vocab


def test_model_that_transformers_does_not_know_runs_no_code(saved, keepset, tmp_path):
    source = copy_of(saved(), tmp_path / "source")
    (source / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(source / "config.json", lambda c: c.update(model_type="custom", auto_map={"AutoConfig": "custom.Config"}))
    logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out")
    assert same_bytes(
        check_checkpoint(source, tmp_path / "out", KEPT)["weight"], stock(saved()).lm_head.weight[KEPT].data
    )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
        {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
    ],
    ids=lambda settings: settings["quant_method"],
)
def test_quantized_body_passes_through(saved, keepset, tmp_path, settings):
    source = copy_of(saved(), tmp_path / "source")
    odd = {"qweight": torch.int32, "weight_blocks": torch.uint8, "weight": torch.float8_e4m3fn, "scales": torch.float16}
    layer = {f"model.layers.0.mlp.up_proj.{name}": (torch.rand(7, 3) * 99).to(dtype) for name, dtype in odd.items()}
    edit_tensors(source, lambda tensors: tensors.update(layer))
    edit_json(source / "config.json", lambda config: config.update(quantization_config=settings))
    logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out")
    assert len(check_checkpoint(source, tmp_path / "out", KEPT)["weight"]) == len(KEPT)
    assert read(tmp_path / "out/config.json")["quantization_config"] == settings
    with pytest.raises(logitsurgery.SurgeryError, match=f"{settings['quant_method']}.*--rescue"):
        logitsurgery.prune(source, keepset=keepset, output=tmp_path / "again", quantize="w8a8")


def test_side_files_are_copied_but_no_other_weights(saved, keepset, tmp_path):
    source = copy_of(saved(), tmp_path / "source")
    wanted = [
        "LICENSE",
        "README.md",
        "additional_chat_templates/tools.jinja",
        "1_Pooling/config.json",
        "mtp.safetensors",
    ]
    unwanted = ["pytorch_model.bin", "consolidated.safetensors", "params.json", "onnx/model.onnx", ".git/HEAD"]
    unwanted += ["checkpoint-5/config.json", "checkpoint-5/model.safetensors"]
    for name in wanted + unwanted:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    assert "Left out 6 files" in logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out").warnings[-1]
    assert [name for name in wanted + unwanted if (tmp_path / "out" / name).exists()] == wanted


@pytest.mark.parametrize("first", [{}, {"rescue": True}], ids=["pruned", "rescued"])
def test_pruning_again_to_a_subset(saved, keepset, tmp_path, first):
    larger = tiny.write_keepset(tmp_path / "larger.json", sorted(KEPT + DROPPED[:100]))
    logitsurgery.prune(saved("phi"), keepset=larger, output=tmp_path / "once", **first)
    logitsurgery.prune(tmp_path / "once", keepset=keepset, output=tmp_path / "twice")
    assert_pruned_right(saved("phi"), tmp_path / "twice")
    assert logitsurgery.inspect(tmp_path / "twice").surgery["source"]["model"] == str(saved("phi"))
    with pytest.raises(logitsurgery.SurgeryError, match="no row for 100 of these ids"):
        logitsurgery.prune(tmp_path / "twice", keepset=larger, output=tmp_path / "thrice")


def test_pck04_checkpoint(saved, keepset, tmp_path, monkeypatch):
    theirs, source = sorted(KEPT + DROPPED[:100]), copy_of(saved(), tmp_path / "pck04")
    edit_tensors(source, lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"][theirs]}))
    path = tiny.write_keepset(tmp_path / "theirs.json", theirs)
    with pytest.raises(logitsurgery.SurgeryError, match="--source-keepset"):
        logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out")
    logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out", source_keepset=path)
    assert_pruned_right(saved(), tmp_path / "out")

    monkeypatch.setenv("PCK04_KEEPSET", str(path))
    expected = logits_of(stock(saved()))
    torch.testing.assert_close(logits_of(logitsurgery.load_model(source))[:, theirs], expected[:, theirs])
    assert logits_of(logitsurgery.load_model(saved())).equal(expected)  # its head has another number of rows
    tiny.write_keepset(path, theirs[::-1])
    with pytest.raises(logitsurgery.SurgeryError, match="ascending"):
        logitsurgery.load_model(source)


def test_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = [*range(0, 50257, 7), 50256]
    (tmp_path / "keepset.json").write_text(str(ids))
    result = logitsurgery.prune("distilbert/distilgpt2")
    assert result.output == "distilgpt2-pruned" and result.untied
    assert any("SGLang" in warning for warning in result.warnings)
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    torch.testing.assert_close(logits_of(logitsurgery.load_model(result.output))[:, ids], expected[:, ids])
