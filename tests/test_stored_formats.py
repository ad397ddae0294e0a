"""Files written by each format version open, whole, in this release. Never regenerate a sample: add a new folder."""

from pathlib import Path

import pytest
import torch

import logitsurgery
from tests.checks import logits_of, read, stock, used_screen

V1 = Path(__file__).parent / "stored" / "v1"
IDS = torch.tensor([[5, 260, 20, 290, 9]])
SHORT = {"max_new_tokens": 4, "min_new_tokens": 4}


def test_keepset_and_counts(tmp_path):
    logitsurgery.prune(V1 / "model", keepset=V1 / "keepset.json", output=tmp_path / "out")
    copied, stored = (read(folder / "keepset.json") for folder in (tmp_path / "out", V1))
    assert copied.pop("origin")["ranking"] == stored.pop("origin")["ranking"] and copied == stored
    result = logitsurgery.build_keepset(V1 / "model", counts=V1 / "counts.safetensors", size=280, output=tmp_path / "k")
    assert result.sources[0].documents == 30
    assert (
        result.sources[0].tokens - result.sources[0].held_out_tokens
        == read(V1 / "keepset.json")["origin"]["sources"][0]["tokens"]
    )


def test_checkpoints():
    expected, kept = logits_of(stock(V1 / "model"), IDS), read(V1 / "keepset.json")["keep_ids"]
    pruned, rescued = (logits_of(logitsurgery.load_model(V1 / name), IDS) for name in ("pruned", "rescued"))
    assert pruned[0].isfinite().nonzero()[:, 0].tolist() == kept
    torch.testing.assert_close(pruned[:, kept], expected[:, kept], rtol=0, atol=0.02)
    torch.testing.assert_close(rescued, expected, rtol=0, atol=0.2)


@pytest.mark.parametrize("folder", [V1, V1.with_name("reference-v2")], ids=["v1", "v2"])
def test_reference(folder):
    result = logitsurgery.verify(V1 / "rescued", reference=folder / "reference.safetensors")
    assert result.passed and result.positions == 20 and result.greedy[0].why is None


def test_a_rescued_checkpoint_of_format_1_gets_the_new_head(monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_MAX_STATES", "8")
    model, original = logitsurgery.load_model(V1 / "rescued"), stock(V1 / "model")
    assert model.generate(IDS, **SHORT).equal(original.generate(IDS, **SHORT)) and used_screen(model)
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_a_rescued_checkpoint_of_format_1_can_be_written_anew(tmp_path):
    logitsurgery.prune(V1 / "rescued", rescue=True, output=tmp_path / "out")
    assert logits_of(stock(tmp_path / "out"), IDS).equal(logits_of(stock(V1 / "model"), IDS))
    assert not (tmp_path / "out/logitsurgery").exists()


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_rescued_checkpoint_of_a_later_format(monkeypatch, version):
    monkeypatch.setenv("LOGITSURGERY_MAX_STATES", "8")
    model = logitsurgery.load_model(V1.with_name(version) / "rescued")
    assert model.generate(IDS, **SHORT).equal(stock(V1 / "model").generate(IDS, **SHORT)) and used_screen(model)
    assert logits_of(model, IDS).equal(logits_of(stock(V1 / "model"), IDS))


def test_a_trimmed_checkpoint_and_its_map():
    trimmed = V1.with_name("trim-v1") / "trimmed"
    old_ids = read(trimmed / "trim_map.json")["source_ids"]
    new_ids = torch.tensor([[5, len(old_ids) - 1, 20, 9]])
    expected = logits_of(stock(V1 / "model"), torch.tensor(old_ids)[new_ids])[:, old_ids]
    torch.testing.assert_close(logits_of(stock(trimmed), new_ids), expected)
    result = logitsurgery.verify(trimmed, max_tokens=20, prompts=0)
    assert (result.problems, result.kept) == ([], len(old_ids))
