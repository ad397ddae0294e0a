"""`build-keepset`: pins, ranking, coverage, saved counts and generated answers."""

import gzip
import json
import os
import re
from collections import Counter
from xml.etree import ElementTree

import pytest
import torch
import transformers
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

import logitsurgery
from logitsurgery.surgery.corpus.shapes import Sample
from logitsurgery.surgery.keepset.counts import is_held_out
from tests import tiny
from tests.checks import copy_of, edit_json, read, stock


@pytest.fixture
def build(saved, texts, tmp_path):
    def run(model=None, **options):
        options = {"corpus": texts.seen, "size": None if "coverage" in options else 400, **options}
        result = logitsurgery.build_keepset(model or saved(), output=tmp_path / "keepset.json", **options)
        return result, result.output and read(tmp_path / "keepset.json")

    return run


def test_exactly_k_even_from_one_line_and_never_an_id_without_a_token(build, tmp_path):
    (tmp_path / "line.txt").write_text("eta")
    for size in (300, 777, tiny.TOKENS):
        result, stored = build(corpus=tmp_path / "line.txt", size=size)
        ids = stored["keep_ids"]
        assert (
            ids == sorted(set(ids))
            and len(ids) == size
            and ids[-1] < tiny.TOKENS
            and stored["full_vocab"] == tiny.VOCAB
        )
        assert result.filled > size - 300 and result.coverage is None


@pytest.mark.parametrize("size", [0, -1, 200, tiny.TOKENS + 1])
def test_impossible_sizes(build, size):
    with pytest.raises(logitsurgery.SurgeryError, match=f"--size {size} must lie between"):
        build(size=size)


def test_required_tokens_from_every_place(build, saved, tmp_path):
    model = copy_of(saved("gemma3_multimodal"), tmp_path / "model")
    edit_json(
        model / "config.json", lambda c: (c.update(eos_token_id=[2, 999]), c["text_config"].update(eos_token_id=998))
    )
    edit_json(model / "generation_config.json", lambda c: c.update(eos_token_id=[997]))
    word = tiny.sentences(1, language="russian")[0]
    tokenizer = tiny.tokenizer(chat_template=word + tiny.CHATML)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(model)
    stored = build(model, size=320)[1]
    assert stored["pinned"]["stop"] == [2, 997, 998, 999]
    wanted = {
        0,
        1,
        tiny.TOKENS,
        *tokenizer.encode(word),
        *tokenizer.convert_tokens_to_ids(pre_tokenizers.ByteLevel.alphabet()),
    }
    assert wanted <= set(stored["keep_ids"])


def test_byte_fallback_tokens_wherever_their_ids_lie(build, saved, tmp_path):
    pieces = ["<unk>", "</s>", *(f"w{index}" for index in range(600)), *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, [], unk_token="<unk>", byte_fallback=True)
    )
    model = copy_of(saved(), tmp_path / "model")
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(model)
    assert set(range(602, 858)) <= set(build(model, size=300)[1]["keep_ids"])


def test_keep_ids_strings_files_and_scripts(build, tmp_path):
    tokenizer, words = tiny.tokenizer(), tiny.sentences(1, language="russian")[0].split()
    (tmp_path / "labels.txt").write_bytes(f"{words[1]}\r\n\r\n991\r\n".encode("utf-16"))
    (tmp_path / "ids.json").write_text("[992]")
    stored = build(keep=["990", words[0], str(tmp_path / "labels.txt"), tmp_path / "ids.json"], size=310)[1]
    spellings = [tokenizer.encode(space + word) for word in words[:2] for space in ("", " ")]
    assert set(stored["pinned"]["user"]) == {990, 991, 992}.union(*spellings) <= set(stored["keep_ids"])
    kept = set(build(keep_scripts=["Cyrillic"], size=700)[1]["keep_ids"])
    assert set(tokenizer.encode(" ".join(tiny.sentences(50, language="russian")))) <= kept
    for options in ({"keep": ["1010"]}, {"keep": ["missing.txt"]}, {"keep_scripts": ["Elvish"]}):
        with pytest.raises(logitsurgery.SurgeryError, match=next(iter(options.values()))[0]):
            build(**options)


def test_counts_and_coverage_match_a_plain_count(build, tmp_path):
    result, stored = build(save_counts=tmp_path / "counts")
    sides = [Counter(), Counter()]
    for text in tiny.sentences(600, 1):
        sides[is_held_out(Sample(text=text).key, 0.1)].update(tiny.tokenizer().encode(text))
    assert load_file(tmp_path / "counts")["0.tokens"].tolist() == [
        [side[t] for t in range(tiny.VOCAB)] for side in sides
    ]
    assert result.coverage == pytest.approx(sum(sides[1][token] for token in stored["keep_ids"]) / sides[1].total())
    assert result.answer_miss_chance == pytest.approx(1 - result.coverage**256)
    assert result.dropped[0].count == max(n for t, n in (sides[0] + sides[1]).items() if t not in stored["keep_ids"])


def test_coverage_picks_the_smallest_multiple_of_128(build, tmp_path):
    result, _ = build(coverage=0.9, plot=tmp_path / "coverage.png")
    assert result.kept % 128 == 0 and result.coverage >= 0.9 > build(size=result.kept - 128)[0].coverage
    assert (tmp_path / "coverage.png").read_bytes().startswith(b"\x89PNG")
    assert "too small to tell" in build(coverage=0.9999)[0].warnings[0]
    (warning,) = result.warnings
    least = int(re.search(r"bound to fail.*any K below ([\d,]+)", warning)[1].replace(",", ""))
    assert least >= build(coverage=0.99)[0].kept and not build(size=least)[0].warnings
    assert "bound to fail" in build(size=least - 128)[0].warnings[0]
    (tmp_path / "line.txt").write_text("eta")
    with pytest.raises(logitsurgery.SurgeryError, match="too small"):
        build(corpus=tmp_path / "line.txt", coverage=0.9)


def test_weights_move_rows_between_sources(build, texts):
    def russian_coverage(weight):
        result, _ = build(corpus=[texts.seen, texts.russian], weights={"russian.jsonl": weight})
        return next(at for at in result.coverage_by_size if at.size == 400).by_source[str(texts.russian)]

    assert russian_coverage(50) > russian_coverage(1) > russian_coverage(0)
    with pytest.raises(logitsurgery.SurgeryError, match="nobody"):
        build(weights={"nobody": 2})


def test_max_tokens_is_shared_among_the_sources(build, texts):
    tokens = [one.tokens for one in build(corpus=[texts.seen, texts.russian], max_tokens=600)[0].sources]
    assert sum(tokens) == 600 and min(tokens) > 250


def test_merged_shards_equal_one_run(build, saved, texts, tmp_path):
    corpus, parts = [texts.seen, texts.russian], [tmp_path / f"part{index}" for index in range(3)]
    whole = build(corpus=corpus)[1]
    for index, part in enumerate(parts):
        assert build(corpus=corpus, size=None, shard=f"{index}/3", save_counts=part)[0].output is None
    assert build(corpus=(), counts=parts[::-1], save_counts=tmp_path / "all")[1] == whole
    assert build(corpus=(), counts=tmp_path / "all")[1] == whole
    assert "lack the shards [2]" in build(corpus=(), counts=parts[:2])[0].warnings[0]
    with pytest.raises(logitsurgery.SurgeryError, match="twice"):
        build(corpus=(), counts=[tmp_path / "all", parts[1]])
    other = copy_of(saved(), tmp_path / "other")
    tiny.tokenizer(seed=1).save_pretrained(other)
    with pytest.raises(logitsurgery.SurgeryError, match="another tokenizer"):
        build(other, corpus=(), counts=parts)


@pytest.mark.parametrize(
    ("content", "message"), [("", "no tokens"), ('{"prompt": "Q"}\n', "--all-roles or --generate")]
)
def test_no_tokens(build, tmp_path, content, message):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(logitsurgery.SurgeryError, match=message):
        build(corpus=tmp_path / "a.jsonl")


def test_no_input_is_overwritten(saved, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "eta"}])
    for output in (path, saved() / "keepset.json"):
        with pytest.raises(logitsurgery.SurgeryError, match="The output"):
            logitsurgery.build_keepset(saved(), corpus=path, size=400, output=output)
    assert read(path) == {"text": "eta"}


def test_generate_counts_the_models_answers_and_resumes(build, saved, tmp_path):
    prompts = tiny.sentences(11, 4)
    corpus = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": text} for text in prompts + prompts[:2]])
    options = {"corpus": corpus, "generate": True, "answers": tmp_path / "answers", "max_new_tokens": 6}
    result, whole = build(**options)
    (file,) = (tmp_path / "answers").iterdir()
    lines = file.read_text().splitlines(keepends=True)
    answers, model = [json.loads(line) for line in lines], stock(saved())
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = tiny.tokenizer().apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        expected = model.generate(torch.tensor([ids["input_ids"]]), max_new_tokens=6, do_sample=False)
        assert answer["context_token_ids"] + answer["target_token_ids"] == expected[0].tolist()
    assert result.sources[0].tokens == sum(len(answer["target_token_ids"]) for answer in answers)

    file.write_text("".join(lines[:5]) + lines[5][:20])  # as a kill would leave it
    assert build(**options)[1] == whole and file.read_text() == "".join(lines)
    file.write_text(json.dumps({**answers[0], "target_token_ids": [999]}) + "\n" + "".join(lines[1:]))
    assert 999 in build(**options)[1]["keep_ids"]  # a saved answer is not asked for again


def test_a_limit_or_a_shard_hides_no_empty_source_and_no_misspelt_field(build, texts, tmp_path):
    (tmp_path / "empty.txt").touch()
    with pytest.raises(logitsurgery.SurgeryError, match="gave no tokens"):
        build(corpus=[texts.seen, tmp_path / "empty.txt"], max_tokens=100)
    for options in ({"max_tokens": 100}, {"shard": "1/2", "save_counts": tmp_path / "counts"}):
        with pytest.raises(logitsurgery.SurgeryError, match="--field txet"):
            build(fields=["txet"], **options)
    assert build(corpus=[texts.seen, texts.russian], max_tokens=1)[0].sources[1].tokens == 0


def test_generate_takes_each_line_of_a_text_file(build, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(tiny.sentences(5)))
    result, _ = build(corpus=tmp_path / "prompts.txt", generate=True, answers=tmp_path / "answers", max_new_tokens=2)
    assert result.sources[0].documents == 5


def test_ids_are_never_pinned_as_text(build, tmp_path):
    (tmp_path / "ids.txt").write_text("700, 701, 702\n")
    (tmp_path / "ids.json.gz").write_bytes(gzip.compress(b'{"keep_ids": [700, 701, 702]}'))
    for name in ("ids.txt", "ids.json.gz"):
        assert build(keep=[tmp_path / name])[1]["pinned"]["user"] == [700, 701, 702]
    (tmp_path / "table.csv").write_text("id,token\n700,foo\n701,bar\n")
    for keep, message in ((tmp_path / "table.csv", "is a table"), ("700,701", "ids or text")):
        with pytest.raises(logitsurgery.SurgeryError, match=message):
            build(keep=[keep])


def test_saved_answers_do_not_outlive_the_weights(build, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(tiny.sentences(3)))
    options = {"corpus": tmp_path / "prompts.txt", "generate": True, "max_new_tokens": 4}
    first = build(tiny.save(tmp_path / "model"), answers=tmp_path / "answers", **options)[0]
    second = build(tiny.save(tmp_path / "model", seed=1), answers=tmp_path / "answers", **options)[0]
    fresh = build(tmp_path / "model", answers=tmp_path / "fresh", **options)[0]
    assert first.sources[0].first_text != second.sources[0].first_text == fresh.sources[0].first_text


def test_tekken_json_does_not_displace_tokenizer_json(build, saved, tmp_path, monkeypatch):
    model = copy_of(saved("mistral"), tmp_path / "model")
    expected = build(model)[1]["keep_ids"]
    (model / "tekken.json").write_text("{}")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    assert build(model)[1]["keep_ids"] == expected


@pytest.mark.filterwarnings("ignore:Glyph")
def test_a_file_name_stays_text_in_a_plot(cli, saved, texts, tmp_path):
    name = os.fsdecode(b"caf\xe9\x1b[31m.jsonl")
    (tmp_path / name).write_bytes(texts.seen.read_bytes())
    output = cli("build-keepset", saved(), "--corpus", name, "--size", 400, "--plot", "plot.svg").output
    assert "\x1b" not in output and ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")


def test_counts_are_added_to_in_place(cli, saved, texts, tmp_path):
    cli("build-keepset", saved(), "--corpus", texts.seen, "--save-counts", "counts")
    more = ("build-keepset", saved(), "--counts", "counts", "--corpus")
    cli(*more, texts.russian, "--save-counts", "apart")
    before = (tmp_path / "counts").read_bytes()
    cli(*more, "absent.jsonl", "--save-counts", "counts", code=2)
    assert (tmp_path / "counts").read_bytes() == before
    cli(*more, texts.russian, "--save-counts", "counts")
    merged, apart = (load_file(tmp_path / name) for name in ("counts", "apart"))
    assert "1.tokens" in merged and all((merged[name] == apart[name]).all() for name in apart)
