"""`prune --trim` on folders. Stock transformers and the safetensors library read every output."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

import logitsurgery
from logitsurgery import SurgeryError
from tests import tiny, tiny_trim
from tests.checks import edit_json, edit_tensors, logits_of, read, same_bytes, stock, tensors_of
from tests.tiny_trim import IMAGE, PAD, SIZE, START, STOP, source_ids

IDS = torch.tensor([[5, 300, 20, 400, 9, 333, 77]])


@pytest.fixture
def trim(tmp_path):
    keepset = tiny_trim.write_keepset(tmp_path / "keepset.json")

    def run(source, name="small", **options):
        logitsurgery.prune(source, trim=True, output=tmp_path / name, **{"keepset": keepset, "size": SIZE, **options})
        return tmp_path / name

    return run


@pytest.fixture
def source(tmp_path):
    return tiny_trim.save(tmp_path / "model")


@pytest.mark.parametrize("family", sorted(tiny.FAMILIES.keys() - {"gpt_oss"}))
def test_every_family_gives_the_sources_logits(tmp_path, trim, family):
    source = tiny_trim.save(tmp_path / "model", family, max_shard_size="700KB")
    small = trim(source)
    kept, before, after = source_ids(small), tensors_of(source), tensors_of(small)
    assert len(kept) == SIZE and before.keys() == after.keys()
    for name, tensor in before.items():
        is_by_token = tensor.shape[:1] == (tiny.VOCAB,) and "wpe" not in name  # GPT-2 has as many positions as tokens.
        assert same_bytes(after[name], tensor[kept] if is_by_token else tensor), name

    model, info = stock(small, output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(logits_of(model, IDS), tiny_trim.expected_logits(source, small, IDS[0].tolist()))
    is_tied = [
        one.get_output_embeddings().weight is one.get_input_embeddings().weight for one in (model, stock(source))
    ]
    assert is_tied[0] == is_tied[1]
    text = model.config.get_text_config()
    assert [kept[token] for token in (text.pad_token_id, text.bos_token_id, text.eos_token_id)] == [PAD, START, STOP]
    assert kept[model.generation_config.eos_token_id] == STOP


def test_an_image_reaches_the_same_placeholders(tmp_path, trim):
    source = tiny_trim.save(tmp_path / "model", "gemma3_multimodal")
    small = trim(source)
    kept, image = source_ids(small), torch.randn(1, 3, 28, 28)
    old = torch.tensor([[START, *[IMAGE] * 4, kept[300]]])
    new = torch.tensor([[kept.index(token) for token in old[0].tolist()]])
    found, expected = (stock(at)(input_ids=ids, pixel_values=image).logits for at, ids in ((small, new), (source, old)))
    torch.testing.assert_close(found, expected[..., kept])


def test_it_chats_and_stops_with_logitsurgery_absent(source, trim):
    small, chat = trim(source), [{"role": "user", "content": "Größe: 3 м"}]
    program = f"""
import json, sys, transformers
sys.modules["logitsurgery"] = None
pipe = transformers.pipeline("text-generation", {str(small)!r})
prompt, stop = pipe.tokenizer.apply_chat_template({chat}, add_generation_prompt=True, return_tensors="pt"), pipe.tokenizer.eos_token_id
ids = pipe.model.generate(**prompt, max_new_tokens=9, sequence_bias=[[[stop], 99.0]])[0]
print(json.dumps(pipe.tokenizer.decode(ids)))
"""  # noqa: E501
    printed = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True).stdout
    prompt = tiny_trim.tokenizer().apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert json.loads(printed) == prompt + "<|im_end|>"


def test_ids_in_side_files_follow(source, trim):
    settings = {"suppress_tokens": [700], "bad_words_ids": [[801, 802]], "sequence_bias": [[[903], 2.0]]}
    edit_json(source / "generation_config.json", lambda old: old.update(settings, eos_token_id=[STOP, PAD], top_k=700))
    (source / "processor_config.json").write_text(json.dumps({"image_token_id": IMAGE, "image_seq_length": 700}))
    (source / "added_tokens.json").write_text(json.dumps({"<image>": IMAGE}))
    small = trim(source)
    new, found = source_ids(small).index, read(small / "generation_config.json")
    assert found["eos_token_id"] == [new(STOP), new(PAD)] and found["top_k"] == 700
    assert [found[key] for key in settings] == [[new(700)], [[new(801), new(802)]], [[[new(903)], 2.0]]]
    assert read(small / "processor_config.json") == {"image_token_id": new(IMAGE), "image_seq_length": 700}
    assert read(small / "added_tokens.json") == {"<image>": new(IMAGE)}


def test_no_file_of_the_old_vocabulary_is_left(source, tmp_path, cli):
    old = ["merges.txt", "tekken.json", "tokenizer.model", "vocab.json"]
    for name in [*old, "LICENSE"]:
        (source / name).write_text("{}")
    result = cli("prune", source, "--trim", "--keepset", tiny_trim.write_keepset(tmp_path / "k.json"), "--json")
    small = tmp_path / "model-trimmed"
    assert ", ".join(old) in " ".join(result["warnings"]) and not any((small / name).exists() for name in old)
    assert (small / "LICENSE").exists() and "logit_bias" in (small / "README.md").read_text()
    assert result["model_bytes"] == sum(tensor.nbytes for tensor in tensors_of(small).values())


def test_an_mtp_layers_tables_are_trimmed(source, trim):
    extra = {
        f"model.layers.2.{name}.weight": torch.randn(tiny.VOCAB, 128) for name in ("embed_tokens", "shared_head.head")
    }
    edit_tensors(source, lambda tensors: tensors.update(extra))
    small = trim(source)
    assert all(same_bytes(tensors_of(small)[name], rows[source_ids(small)]) for name, rows in extra.items())


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize("head", [{"quantize": "w8a16"}, {"rescue": True}], ids=["quantized", "rescued"])
def test_its_head_can_be_quantized_or_rescued(tmp_path, trim, head, at_once, monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_MAX_STATES", "8")
    source = tiny_trim.save(tmp_path / "model", "llama_tied")
    if at_once:
        small = trim(source, **head)
    else:
        small = logitsurgery.prune(
            trim(source, "plain"), keep_all="quantize" in head, output=tmp_path / "small", **head
        ).output
    expected = tiny_trim.expected_logits(source, small, IDS[0].tolist())
    found = logits_of(logitsurgery.load_model(small), IDS)
    torch.testing.assert_close(found, expected, rtol=0, atol=0.05 if "quantize" in head else 1e-5)
    assert logitsurgery.verify(small, max_tokens=300, prompts=0).problems == []


def test_a_trimmed_model_can_be_trimmed_again(source, trim, texts, tmp_path):
    small = trim(source)
    keepset = logitsurgery.build_keepset(small, corpus=texts.seen, size=400, trim=True, output=tmp_path / "again.json")
    smaller = trim(small, "smaller", keepset=keepset, size=None)
    ids = IDS.clamp(max=399)
    expected = tiny_trim.expected_logits(small, smaller, ids[0].tolist())
    torch.testing.assert_close(logits_of(stock(smaller), ids), expected)


def config(**settings):
    return lambda folder: edit_json(folder / "config.json", lambda old: old.update(settings))


def tensor(name, value):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: value}))


def tokenizer_model(**settings):
    return lambda folder: edit_json(folder / "tokenizer.json", lambda old: old["model"].update(settings))


REFUSED = {
    "ngram_vocab_size_ratio": config(ngram_vocab_size_ratio=3),
    "thinking_marker": config(thinking_marker=STOP),
    "silence_token": config(silence_token=STOP),
    "stop_tokens": config(stop_tokens=[701, 702]),
    "router_idx": config(router_idx=900),
    "norm_head": config(norm_head=True),
    "model.token_prior": tensor("model.token_prior", torch.zeros(tiny.VOCAB)),
    "model.side.weight": tensor("model.side.weight", torch.zeros(4, tiny.VOCAB)),
    "end_of_word_suffix": tokenizer_model(end_of_word_suffix="</w>"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_renumbered_is_refused_by_name(source, trim, tmp_path, name):
    REFUSED[name](source)
    with pytest.raises(SurgeryError, match=name):
        trim(source)
    assert {path.name for path in tmp_path.iterdir()} == {"model", "keepset.json"}


def test_other_refusals(source, trim, tmp_path, keepset):
    with pytest.raises(SurgeryError, match="gpt_oss"):
        trim(tiny_trim.save(tmp_path / "oss", "gpt_oss"))
    with pytest.raises(SurgeryError, match="already changed"):
        trim(logitsurgery.prune(source, keep_all=True, quantize="w8a16", output=tmp_path / "quantized"))
    with pytest.raises(SurgeryError, match="must lie between"):
        trim(source, size=100)
    (source / "modeling_extra.py").write_text(f"END_OF_TURN = {STOP}\n")
    with pytest.raises(SurgeryError, match=r"line 1 of modeling_extra\.py"):
        trim(source)
    assert not (tmp_path / "small").exists()


def test_a_wrong_tokenizer_is_never_written(source, trim, tmp_path, monkeypatch):
    monkeypatch.setattr("logitsurgery.surgery.trim.tokenizer.keeps_merge", lambda merge, kept: False)
    with pytest.raises(SurgeryError, match="fails its check: it cuts"):
        trim(source)
    assert not (tmp_path / "small").exists()


@pytest.mark.parametrize("kind", tiny_trim.KINDS)
def test_the_size_asked_for_is_the_size_that_comes_out(tmp_path, texts, cli, kind):
    source = tiny_trim.save(tmp_path / "model", kind=kind)
    cli("build-keepset", source, "--trim", "--corpus", texts.seen, "--size", 501)
    assert cli("prune", source, "--trim", "--json")["warnings"] == []
    assert source_ids(tmp_path / "model-trimmed") == read(tmp_path / "keepset.json")["keep_ids"]
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "model-trimmed")) == 501


@pytest.mark.parametrize("kind", tiny_trim.KINDS)
def test_a_script_is_kept_whole_with_no_corpus(tmp_path, cli, kind):
    source = tiny_trim.save(tmp_path / "model", kind=kind)
    cli("build-keepset", source, "--trim", "--keep-script", "Latin")
    small = cli("prune", source, "--trim", "--json")["output"]
    kept, before, after = (
        source_ids(small),
        tiny_trim.tokenizer(kind),
        transformers.AutoTokenizer.from_pretrained(small),
    )
    english, russian = (" ".join(tiny.sentences(50, 5, language)) for language in tiny.LETTERS)
    assert [kept[token] for token in after.encode(english)] == before.encode(english)
    assert len(after.encode(russian)) > 2 * len(before.encode(russian))
