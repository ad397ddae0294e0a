"""`verify URL` and `record URL` against a real server, held to the local figures."""

from functools import partial

import pytest

import logitsurgery
from tests import tiny
from tests.sglang_engine.conftest import KEPT
from tests.sglang_engine.server import serve

OPTIONS = {"max_tokens": 300, "prompts": 2, "new_tokens": 8}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    records = [{"prompt": text[:30], "completion": text} for text in tiny.sentences(30, 5)]
    return tiny.write_jsonl(tmp_path_factory.mktemp("corpus") / "chats.jsonl", records)


def assert_agrees(served, local):
    """These are the tolerances that docs/verify.md states."""
    assert not served.problems
    assert served.top1_agreement == pytest.approx(local.top1_agreement, abs=0.005)
    assert served.lost_mass == pytest.approx(local.lost_mass, abs=1e-4)
    assert served.bounds["kl_kept"][0] <= local.kl_kept + 1e-4
    assert served.greedy == local.greedy and served.copy_miss_rate == local.copy_miss_rate


@pytest.fixture(scope="class")
def url(zoo):
    """The server stops with the class, before the next test starts its own."""
    with serve(zoo.path("llama", "pruned")) as client:
        assert "type=LlamaForCausalLM" in client.log.read_text()
        yield str(client.base_url)


class TestPruned:
    def test_served_figures_agree_with_local_ones(self, zoo, url, corpus):
        pruned = zoo.path("llama", "pruned")
        local = logitsurgery.verify(pruned, corpus=corpus, **OPTIONS)
        lenient = {
            "min_agreement": 0,
            "max_lost_mass": 1,
            "max_copy_misses": 1,
            "min_positions": 1,
            "listed_only": True,
        }
        served = logitsurgery.verify(url, corpus=corpus, keepset=pruned, **lenient, **OPTIONS)
        assert_agrees(served, local)
        assert served.passed and served.target_miss_rate == local.target_miss_rate > 0
        assert served.perplexity == pytest.approx(local.perplexity, rel=1e-3)

    def test_recording(self, zoo, url, corpus, tmp_path):
        stored = logitsurgery.record(url, corpus=corpus, output=tmp_path / "ref", **OPTIONS)
        assert "already pruned" in stored.warnings[0]
        result = logitsurgery.verify(zoo.path("llama", "pruned"), reference=stored, listed_only=True, min_positions=1)
        assert result.passed and result.top1_agreement == 1 and result.bounds["kl_kept"][0] < 1e-4

    def test_a_wrong_keepset_or_tokenizer_is_named(self, zoo, url, corpus, tmp_path):
        verify = partial(logitsurgery.verify, url, corpus=corpus, **OPTIONS)
        other = tiny.write_keepset(tmp_path / "other.json", tiny.keep_ids(len(KEPT), seed=9))
        assert verify(reference=zoo.path("llama"), keepset=other).problems[0].cause == "served keepset"
        stranger = tiny.save(tmp_path / "stranger")
        tiny.tokenizer(seed=1).save_pretrained(stranger)
        with pytest.raises(logitsurgery.SurgeryError, match="another tokenizer"):
            verify(reference=stranger)


@pytest.mark.extended
def test_a_rescued_server_has_its_draws_checked(zoo, corpus):
    model = zoo.path("llama-peaked")
    local = logitsurgery.verify(model, rescue=True, corpus=corpus, **OPTIONS)
    with serve(model, "--enable-metrics", LOGITSURGERY_RESCUE="1", LOGITSURGERY_AUDIT="1") as client:
        served = logitsurgery.verify(str(client.base_url), rescue=True, reference=model, corpus=corpus, **OPTIONS)
        assert " steps checked, 0 mismatches" in client.log.read_text()
    assert not served.problems and served.greedy == local.greedy and served.served_head.screened_steps > 10
    assert served.top1_agreement == 1
