"""`verify`'s figures against a plain computation, and what it says around them."""

import html.parser
import json
from dataclasses import asdict

import pytest
import torch

import logitsurgery
from tests import tiny
from tests.checks import copy_of, edit_json, edit_tensors, logits_of, stock

KEPT = tiny.keep_ids(512)
QUICK = {"prompts": 2, "new_tokens": 6}


def by_hand(original, candidate, sentences):
    """The figures, from two whole forward passes over each text."""
    all_ids = [torch.tensor([tiny.tokenizer().encode(text)]) for text in sentences]
    p, q = (torch.cat([logits_of(m, ids)[:-1] for ids in all_ids]).double().softmax(1) for m in (original, candidate))
    targets, kept = torch.cat([ids[0, 1:] for ids in all_ids]), q[0] > 0
    within = p[:, kept] / p[:, kept].sum(1, keepdim=True)
    return {
        "positions": len(targets),
        "top1_agreement": (p.argmax(1) == q.argmax(1)).double().mean().item(),
        "lost_mass": p[:, ~kept].sum(1).mean().item(),
        "kl_kept": (within * (within / q[:, kept]).log()).sum(1).mean().item(),
        "target_miss_rate": (~kept[targets]).double().mean().item(),
        "perplexity": q[range(len(q)), targets][kept[targets]].log().mean().neg().exp().item(),
    }


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("phi", {"quantize": "w4a16"}),
        ("granite", {"quantize": "w8a8"}),
        ("gemma4_multimodal", {"quantize": "w4a16"}),
        ("gemma4", {"fill": "finite"}),
    ],
)
def test_figures(saved, keepset, texts, tmp_path, family, options):
    logitsurgery.prune(saved(family), keepset=keepset, output=tmp_path / "out", **options)
    result = logitsurgery.verify(tmp_path / "out", corpus=texts.unseen, **QUICK)
    expected = by_hand(stock(saved(family)), logitsurgery.load_model(tmp_path / "out"), tiny.sentences(40, 2))
    assert not result.problems
    assert {key: getattr(result, key) for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    low, high = result.intervals["top1_agreement"]
    assert low <= result.top1_agreement <= high


@pytest.mark.parametrize("pruned", [False, True])
@pytest.mark.parametrize("recorded", [False, True])
def test_a_model_against_itself(saved, keepset, texts, tmp_path, pruned, recorded):
    model = (
        logitsurgery.prune(saved("gemma4"), keepset=keepset, output=tmp_path / "p").output
        if pruned
        else saved("gemma4")
    )
    if recorded:
        reference = logitsurgery.record(model, corpus=texts.unseen, output=tmp_path / "ref", **QUICK).output
        result = logitsurgery.verify(model, reference=reference)
    else:
        result = logitsurgery.verify(model, reference=model, corpus=texts.unseen, **QUICK)
    assert (result.top1_agreement, result.kl_kept, result.bounds["lost_mass"][0]) == (1, 0, 0)
    assert result.lost_mass == 0 or (pruned and recorded)
    assert not result.problems and all(pair.why is None for pair in result.greedy)
    json.dumps(asdict(result), allow_nan=False)


@pytest.mark.parametrize("options", [{}, {"quantize": "w4a16"}, {"rescue": True}], ids=["pruned", "int4", "rescued"])
def test_a_recorded_reference_bounds_the_true_figures_closely(trained, keepset, texts, tmp_path, options):
    stored = logitsurgery.record(trained, corpus=texts.unseen, output=tmp_path / "ref.safetensors", **QUICK)
    assert stored.bytes_per_position <= 1000
    logitsurgery.prune(trained, keepset=keepset, output=tmp_path / "out", **options)
    live = logitsurgery.verify(tmp_path / "out", corpus=texts.unseen, **QUICK)
    replay = logitsurgery.verify(tmp_path / "out", reference=stored.output)
    assert (replay.top1_agreement, replay.target_miss_rate, replay.greedy) == (
        live.top1_agreement,
        live.target_miss_rate,
        live.greedy,
    )
    for name in ("lost_mass", "kl_kept"):
        low, high = replay.bounds[name]
        assert low - 1e-6 <= getattr(live, name) <= high + 1e-6 and high == getattr(replay, name)
        assert high - low <= 0.2 * high + 1e-6


def test_greedy_says_where_and_why(saved, keepset, texts, tmp_path):
    logitsurgery.prune(saved(), keepset=keepset, output=tmp_path / "out")
    pair = logitsurgery.verify(tmp_path / "out", corpus=texts.unseen, prompts=1, new_tokens=12).greedy[0]
    prompt = tiny.tokenizer().encode(pair.prompt)
    answer = (
        stock(saved()).generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :].tolist()
    )
    first_dropped = next(index for index, token in enumerate(answer) if token not in KEPT)
    assert pair.parted_at == first_dropped and f"(id {answer[first_dropped]}), which is dropped" in pair.why


def test_held_out_documents_seen_text_and_advice_that_works(trained, texts, tmp_path):
    def run(name, size, corpus=(), keep=()):
        built = logitsurgery.build_keepset(trained, corpus=texts.seen, size=size, keep=keep, output=tmp_path / "k.json")
        logitsurgery.prune(trained, keepset=built.output, output=tmp_path / name)
        gates = {"min_agreement": 0.99, "max_lost_mass": 0.05, "max_copy_misses": 1, "min_positions": 1}
        return built, logitsurgery.verify(
            tmp_path / name, corpus=corpus, save_missed=tmp_path / f"{name}.json", **gates, **QUICK
        )

    built, small = run("small", 300)
    assert not small.passed and small.positions == built.sources[0].held_out_tokens - small.documents
    assert set(small.built_in) == {"chat", "code", "json", "languages", "math", "names"}
    assert not any("used to build" in line for line in small.warnings) and "--rescue" in small.advice[0]
    assert run("larger", small.passing_size)[1].passed
    missed = tmp_path / "small.json"
    assert run("pinned", 300 + len(json.loads(missed.read_text())), keep=[missed])[1].passed

    copy = tiny.write_jsonl(tmp_path / "copy.jsonl", [{"text": text} for text in tiny.sentences(600, 1)[100:110]])
    assert any("used to build" in line for line in run("seen", 400, corpus=copy)[1].warnings)


def test_the_report_and_the_terminal_keep_text_as_text(cli, saved, keepset, tmp_path):
    hostile = '<script>alert(1)</script> \x1b[31m [bold] "><img src=x>'
    corpus = tiny.write_jsonl(
        tmp_path / "<b>.jsonl", [{"prompt": hostile, "completion": text} for text in tiny.sentences(4)]
    )
    cli("prune", saved(), "--keepset", keepset, "-o", "out")
    output = cli("verify", "out", "--corpus", corpus, "--report", "report.html", code=1).output
    assert "\x1b" not in output and "[bold]" in output

    tags, page = set(), (tmp_path / "report.html").read_text()
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *(name for name, _ in attributes)])
    parser.feed(page)
    assert {"svg", "table", "mark"} <= tags and not {"script", "img", "link", "src", "href"} & tags
    assert "&lt;script&gt;" in page and "&lt;b&gt;.jsonl" in page and "\x1b" not in page


def test_when_transformers_cannot_run_it_the_server_commands_are_given(saved, keepset, texts, tmp_path):
    source = copy_of(saved(), tmp_path / "source")
    edit_json(source / "config.json", lambda config: config.update(model_type="unheard_of"))
    logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out")
    with pytest.raises(logitsurgery.SurgeryError, match=r"(?s)record http.*unseen\.jsonl.*verify http.*--keepset"):
        logitsurgery.verify(tmp_path / "out", corpus=texts.unseen)


def test_references_that_do_not_fit(saved, texts, tmp_path):
    other = copy_of(saved(), tmp_path / "other")
    tiny.tokenizer(seed=1).save_pretrained(other)
    stored = logitsurgery.record(other, corpus=texts.unseen, output=tmp_path / "ref", max_tokens=50, prompts=0).output
    (tmp_path / "cut").write_bytes((tmp_path / "ref").read_bytes()[:-50])
    cases = {
        other: "different tokenizers",
        stored: "different tokenizers",
        tmp_path / "cut": "Can't read",
        None: "--reference",
    }
    for reference, message in cases.items():
        with pytest.raises(logitsurgery.SurgeryError, match=message):
            logitsurgery.verify(saved(), reference=reference)


def test_an_excerpt_of_a_large_corpus_counts_as_seen(saved, tmp_path):
    records = [{"text": f"eta {number}"} for number in range(20_000)]
    large = tiny.write_jsonl(tmp_path / "large.jsonl", records)
    logitsurgery.build_keepset(saved(), corpus=large, size=400, output=tmp_path / "k.json")
    logitsurgery.prune(saved(), keepset=tmp_path / "k.json", output=tmp_path / "out")

    def warnings(excerpt):
        corpus = tiny.write_jsonl(tmp_path / "excerpt.jsonl", excerpt)
        return " ".join(logitsurgery.verify(tmp_path / "out", corpus=corpus, prompts=0).warnings)

    assert "used to build" in warnings(records[9000:9002])
    assert "keepset" not in warnings([{"text": "eta oin"}, {"text": "eta shr"}])
    large.unlink()
    assert "Can't tell" in warnings([{"text": "eta oin"}, {"text": "eta shr"}])


def test_a_model_that_overflows_is_refused(saved, texts, tmp_path):
    model = copy_of(saved(), tmp_path / "model")
    edit_tensors(model, lambda tensors: tensors["model.embed_tokens.weight"][1:].fill_(1e9))
    with pytest.raises(logitsurgery.SurgeryError, match="--dtype float32"):
        logitsurgery.record(model, corpus=texts.unseen, output=tmp_path / "ref", dtype="float16")


def test_outputs_never_land_in_the_source(saved, keepset, tmp_path):
    logitsurgery.prune(saved(), keepset=keepset, output=tmp_path / "out")
    with pytest.raises(logitsurgery.SurgeryError, match="never written to"):
        logitsurgery.verify(tmp_path / "out", save_missed=saved() / "generation_config.json")


def test_long_prompts_still_fit_a_kilobyte(saved, tmp_path):
    records = [{"context_token_ids": [5] * 150, "target_token_ids": [token, 7]} for token in range(40)]
    stored = logitsurgery.record(
        saved(), corpus=tiny.write_jsonl(tmp_path / "a.jsonl", records), output=tmp_path / "ref"
    )
    assert stored.positions == 80 and stored.bytes_per_position <= 1000
