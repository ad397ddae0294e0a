"""What engines, converters and processors know of a vocabulary. Trimming keeps that or refuses, and `verify` checks."""

import io
import json

import gguf
import numpy as np
import pytest
import sentencepiece
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import logitsurgery
from logitsurgery import SurgeryError
from logitsurgery.surgery.checkpoint.gguf_file import Field, write_gguf
from logitsurgery.surgery.checkpoint.gguf_model import open_gguf
from tests import tiny, tiny_trim
from tests.checks import edit_json, read

TAGS = ["<end_of_turn>", "[EOT]", "\N{LOWER ONE EIGHTH BLOCK}<PRE>", "[e~[", "<loc0012>", "TILE"]


def with_fields(source, path, **values):
    model = open_gguf(source)
    kinds = {str: gguf.GGUFValueType.STRING, int: gguf.GGUFValueType.UINT32, list: gguf.GGUFValueType.STRING}
    fields = model.fields | {key: Field(kinds[type(value)], value) for key, value in values.items()}
    write_gguf(path, fields, list(model.tensors.values()), lambda _: None)
    return path


@pytest.fixture
def tagged(tmp_path):
    """A folder whose last ordinary tokens are tags, which only its processor's config names one of."""
    folder = tiny_trim.save(tmp_path / "model", kind="byte_fallback")

    def rename(definition):
        model = definition["model"]
        old = sorted(model["vocab"], key=model["vocab"].get)[-len(TAGS) :]
        model["vocab"] |= {tag: model["vocab"].pop(piece) for tag, piece in zip(TAGS, old, strict=True)}
        model["merges"] = [merge for merge in model["merges"] if {*merge, "".join(merge)}.isdisjoint(old)]

    edit_json(folder / "tokenizer.json", rename)
    (folder / "processor_config.json").write_text(json.dumps({"tile_token": "TILE"}))
    tiny.write_keepset(tmp_path / "keepset.json", range(400))
    return folder


@pytest.mark.parametrize("form", ["folder", "file"])
def test_a_token_that_is_known_by_its_text_is_kept_and_missed_by_verify(tagged, tmp_path, cli, monkeypatch, form):
    source = tagged if form == "folder" else tiny_trim.write_gguf(tmp_path / "model.gguf", tagged, "F32")
    suffix = source.suffix
    cli("prune", source, "--trim", "-o", f"small{suffix}")
    if form == "folder":
        assert set(TAGS) <= read(tmp_path / "small/tokenizer.json")["model"]["vocab"].keys()
    else:
        assert set(TAGS[:-1]) <= set(gguf.GGUFReader("small.gguf").fields["tokenizer.ggml.tokens"].contents())
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("logitsurgery.surgery.trim.keep.tokens_known_by_text", lambda *_: set())
        cli("prune", source, "--trim", "-o", f"older{suffix}")
    (problem,) = logitsurgery.verify(f"older{suffix}", prompts=0).problems
    assert problem.cause == "needed tokens" and "<end_of_turn>" in problem.message


@pytest.mark.parametrize(
    ("architecture", "words"), [("gpt-oss", "token ids"), ("chameleon", "token ids"), ("unheard-of", "nothing shows")]
)
def test_an_architecture_that_is_not_known_to_be_safe_is_refused(tagged, tmp_path, architecture, words):
    file = tiny_trim.write_gguf(tmp_path / "model.gguf", tagged)
    renamed = with_fields(file, tmp_path / "other.gguf", **{"general.architecture": architecture})
    with pytest.raises(SurgeryError, match=f"{words}.*{architecture}"):
        logitsurgery.prune(renamed, trim=True, keepset=tmp_path / "keepset.json")


def vocabulary_only(path, architecture, tokens, **settings):
    """A GGUF file with an embedding one number wide, which is enough to plan its trimming."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in settings.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<0x{byte:02X}>" for byte in range(256)] + tokens)
    writer.add_token_scores([0.0] * (256 + len(tokens)))
    writer.add_tensor("token_embd.weight", np.zeros((256 + len(tokens), 1), "float32"))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


@pytest.mark.parametrize(
    ("vocab", "settings", "refusal"),
    [
        (154880, {"block_count": 47}, "gating"),
        (154880, {"block_count": 47, "expert_gating_func": 2}, None),
        (128256, {"block_count": 48}, "attention"),
    ],
)
def test_a_model_that_llama_cpp_knows_by_its_size_is_refused(tmp_path, vocab, settings, refusal):
    file = vocabulary_only(tmp_path / "m.gguf", "deepseek2", [f"w{at:06}" for at in range(vocab - 256)], **settings)
    options = {"trim": True, "dry_run": True, "keepset": tmp_path / "k.json"}
    (tmp_path / "k.json").write_text(json.dumps(list(range(500))))
    if refusal is None:
        assert logitsurgery.prune(file, **options).kept == 500
        return
    with pytest.raises(SurgeryError, match=refusal):
        logitsurgery.prune(file, **options)


def test_a_codebook_whose_ids_would_move_is_refused(tmp_path):
    file = vocabulary_only(tmp_path / "m.gguf", "llama", ["ab", *(f"<custom_token_{at}>" for at in range(4096))])
    (tmp_path / "k.json").write_text("[1]")
    with pytest.raises(SurgeryError, match="4,096 tokens <custom_token_N>"):
        logitsurgery.prune(file, trim=True, keepset=tmp_path / "k.json")


def test_a_sentencepiece_model_is_trimmed_too(tmp_path, cli):
    folder, written = tmp_path / "model", io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.sentences(600)), model_writer=written, vocab_size=tiny.VOCAB - 300,
        model_type="bpe",
        byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False, minloglevel=2,
    )  # fmt: skip
    architecture, settings = tiny.FAMILIES["llama"]
    tiny.build(architecture, settings).save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(written.getvalue())
    transformers.LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(written.getvalue())
    tiny.write_keepset(tmp_path / "keepset.json", range(0, tiny.VOCAB - 300, 3))
    assert "can make a GGUF file" in cli("prune", folder, "--trim", "-o", "small").stdout

    kept, theirs = tiny_trim.source_ids("small"), sentencepiece.SentencePieceProcessor("small/tokenizer.model")
    source, ours = ModelProto.FromString(written.getvalue()), transformers.AutoTokenizer.from_pretrained("small")
    assert [theirs.get_score(new) for new in range(len(theirs))] == [source.pieces[old].score for old in kept]
    for text in tiny.sentences(30, 4):
        assert theirs.encode(text.strip()) == ours.encode(text.strip(), add_special_tokens=False)
    assert logitsurgery.verify("small", prompts=0).problems == []
    (tmp_path / "small/tokenizer.model").unlink()
    assert [problem.cause for problem in logitsurgery.verify("small", prompts=0).problems] == ["side file"]


def test_any_other_folder_is_given_its_route_to_gguf(tagged, cli):
    assert "convert the original, and trim that file" in cli("prune", tagged, "--trim").stdout
