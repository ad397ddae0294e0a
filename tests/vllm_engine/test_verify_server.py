"""`verify`, `record` and `build-keepset --generate` against a real server, held to the local figures."""

import json
import os
import shutil
from functools import partial

import pytest

import logitsurgery
from tests import tiny
from tests.vllm_engine.elsewhere import without_vllm
from tests.vllm_engine.server import serve
from tests.vllm_engine.zoo import KEPT

OPTIONS = {"max_tokens": 120, "prompts": 2, "new_tokens": 8}
FLAGS = ("--dtype", "float32", "--api-key", "secret")


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_API_KEY", "secret")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    records = [{"prompt": text[:30], "completion": text} for text in tiny.sentences(30, 5)]
    return tiny.write_jsonl(tmp_path_factory.mktemp("corpus") / "chats.jsonl", records)


@pytest.fixture(scope="module")
def url(zoo):
    with serve(zoo.get("pruned"), *FLAGS) as url:
        yield url


@without_vllm
def verify_apart(candidate, key="secret", **options):
    os.environ["LOGITSURGERY_API_KEY"] = key
    return logitsurgery.verify(candidate, **options)


def assert_agrees(served, local):
    """The tolerances that docs/verify.md states."""
    assert not served.problems
    assert served.top1_agreement == pytest.approx(local.top1_agreement, abs=0.005)
    assert served.lost_mass == pytest.approx(local.lost_mass, abs=1e-4)
    assert served.bounds["kl_kept"][0] <= local.kl_kept + 1e-4
    assert served.greedy == local.greedy


def test_served_figures_agree_with_local_ones(zoo, url, corpus):
    local = verify_apart(zoo.get("pruned"), corpus=corpus, **OPTIONS)
    verify = partial(verify_apart, url, corpus=corpus, keepset=zoo.get("pruned"), **OPTIONS)
    served = verify(min_agreement=0, max_lost_mass=1, max_copy_misses=1, min_positions=1)
    assert_agrees(served, local)
    assert served.served_head.kind == "pruned"
    assert served.target_miss_rate == local.target_miss_rate > 0
    assert served.perplexity == pytest.approx(local.perplexity, rel=1e-3)
    assert served.kl_kept is None and "kl_kept" in served.unavailable and not served.passed
    assert verify(min_agreement=0, max_lost_mass=1, max_copy_misses=1, min_positions=1, listed_only=True).passed

    blind = verify(keepset=None, reference=zoo.source())
    assert blind.bounds["lost_mass"][0] <= local.lost_mass <= blind.lost_mass and "lost_mass" in blind.unavailable


@pytest.mark.extended
def test_recording_from_a_server(zoo, url, corpus, tmp_path):
    stored = logitsurgery.record(url, corpus=corpus, output=tmp_path / "ref", **OPTIONS)
    assert stored.bytes_per_position < 1000 and "already pruned" in stored.warnings[0]
    for candidate, extra in ((zoo.get("pruned"), {}), (url, {"keepset": zoo.get("pruned")})):
        result = verify_apart(candidate, reference=stored.output, listed_only=True, min_positions=1, **extra)
        assert result.passed and result.top1_agreement == 1 and result.bounds["kl_kept"][0] < 1e-4


@pytest.mark.extended
def test_a_wrong_keepset_tokenizer_or_key_is_named(zoo, url, corpus, tmp_path):
    verify = partial(verify_apart, url, corpus=corpus, reference=zoo.source(), **OPTIONS)
    other = tiny.write_keepset(tmp_path / "other.json", tiny.keep_ids(len(KEPT), seed=9))
    assert verify(keepset=other).problems[0].cause == "served keepset"
    stranger = shutil.copytree(zoo.source(), tmp_path / "stranger")
    tiny.tokenizer(seed=1).save_pretrained(stranger)
    with pytest.raises(logitsurgery.SurgeryError, match="another tokenizer"):
        verify(reference=stranger)
    with pytest.raises(logitsurgery.SurgeryError, match="--max-logprobs"):
        verify(top=50)
    with pytest.raises(logitsurgery.SurgeryError, match="401"):
        verify(key="wrong")


def test_generating_answers(zoo, url, corpus, tmp_path):
    options = {"generate": True, "server": url, "answers": tmp_path / "answers", "max_new_tokens": 5}
    result = logitsurgery.build_keepset(zoo.source(), corpus=corpus, size=400, output=tmp_path / "k.json", **options)
    answers = [json.loads(line) for line in next((tmp_path / "answers").iterdir()).read_text().splitlines()]
    assert len(answers) == result.sources[0].documents == 30
    assert all(answer["messages"][-1]["role"] == "assistant" for answer in answers)
