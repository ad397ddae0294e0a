"""Rescue from the outside: `prune --rescue`, `verify --rescue`, and `load_model`."""

import logging

import pytest
import torch

import logitsurgery
from tests import tiny
from tests.checks import IDS, copy_of, edit_json, edit_tensors, logits_of, read, screen_of, stock, used_screen
from tests.screens import top_is_exact

GREEDY = {"max_new_tokens": 16, "do_sample": False}
QUICK = {"prompts": 1, "new_tokens": 4}


@pytest.fixture(autouse=True)
def screen_always(monkeypatch, tmp_path):
    """On so small a head the screen would lose the timing at load."""
    monkeypatch.setenv("LOGITSURGERY_MAX_STATES", "8")
    monkeypatch.chdir(tmp_path)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def peaked(tmp_path_factory):
    return tiny.save_peaked(tmp_path_factory.mktemp("peaked") / "model")


def some_states(count=4):
    return 3 * torch.randn(count, tiny.HIDDEN, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi", "granite", "gpt2", "gemma2", "gemma4_multimodal"])
def test_a_rescued_checkpoint_is_the_source_with_a_marker(saved, tmp_path, family):
    source = saved(family, max_shard_size="600KB")
    result = logitsurgery.prune(source, rescue=True, output="out")
    assert (result.kind, result.kept, result.added_bytes, result.rewritten) == ("rescue", 0, 0, [])
    assert all(
        (tmp_path / "out" / file.name).read_bytes() == file.read_bytes() for file in source.glob("*.safetensors")
    )
    assert read(tmp_path / "out/config.json")["logitsurgery"]["format_version"] == 3
    original, model = stock(source), logitsurgery.load_model("out")
    assert logits_of(stock(tmp_path / "out")).equal(logits_of(original))
    assert model.generate(IDS, **GREEDY).equal(original.generate(IDS, **GREEDY)) and used_screen(model)
    head = model.get_output_embeddings()
    with logitsurgery.allow_estimates(top_k=20):
        assert top_is_exact(head(some_states()), some_states(), head.weight, head.bias) and used_screen(model)


def test_the_switch_the_override_and_saving(peaked, monkeypatch, caplog, tmp_path):
    assert screen_of(logitsurgery.load_model(peaked)) is None
    monkeypatch.setenv("LOGITSURGERY_RESCUE", "1")
    with caplog.at_level(logging.INFO, "logitsurgery"):
        model = logitsurgery.load_model(peaked)
    assert "rescued head, with kernel cpu-" in caplog.text and "up to 8" in caplog.text
    assert screen_of(logitsurgery.load_model(peaked, rescue=False)) is None
    model.save_pretrained("again")
    assert logits_of(stock(tmp_path / "again")).equal(logits_of(model))
    monkeypatch.setenv("LOGITSURGERY_RESCUE", "maybe")
    with pytest.raises(logitsurgery.SurgeryError, match="LOGITSURGERY_RESCUE is 'maybe'"):
        logitsurgery.load_model(peaked)


def test_a_quantized_head_is_refused_by_prune_and_verify_and_served_as_it_is(saved, caplog):
    logitsurgery.prune(saved(), keep_all=True, quantize="w8a8", output="int8")
    with pytest.raises(logitsurgery.SurgeryError, match=r"already quantized \(compressed-tensors int-quantized"):
        logitsurgery.prune("int8", rescue=True)
    with pytest.raises(logitsurgery.SurgeryError, match="quantized"):
        logitsurgery.verify("int8", rescue=True)
    assert screen_of(logitsurgery.load_model("int8", rescue=True)) is None
    assert "serves on its own head, because its head is already pruned or quantized" in caplog.text


def test_rescue_takes_no_keepset(saved):
    tiny.write_keepset("keepset.json", tiny.keep_ids(300))
    named = logitsurgery.prune(saved(), rescue=True, keepset="keepset.json", output="out")
    assert named.kept == 0 and "not used" in " ".join(named.warnings)
    assert logitsurgery.prune(saved(), rescue=True, output="plain").kept == 0


@pytest.mark.parametrize("options", [{}, {"rescue": True}], ids=["pruned", "rescued"])
def test_a_nan_is_refused_by_its_token(saved, keepset, tmp_path, options):
    source, token = copy_of(saved(), tmp_path / "source"), tiny.keep_ids(512)[400]
    edit_tensors(source, lambda tensors: tensors["lm_head.weight"][token, 3:4].fill_(torch.nan))
    with pytest.raises(logitsurgery.SurgeryError, match=f"row of token {token} holds NaN"):
        logitsurgery.prune(source, **options or {"keepset": keepset})


def test_verify_goes_through_the_screen_and_counts_inexact_positions(cli, peaked, texts, monkeypatch):
    arguments = ("verify", peaked, "--rescue", "--corpus", texts.unseen, "--prompts", 1, "--json")
    result = cli(*arguments)
    assert (result["top1_agreement"], result["inexact_positions"], result["lost_mass"]) == (1, 0, 0)
    assert result["kl_kept"] < 1e-6 and 1 <= result["rows_rescored"] < tiny.VOCAB / 2

    monkeypatch.setattr("logitsurgery.runtime_patch.heads.building.check_kernel", lambda *_: None)
    for module in ("cpu", "reference"):
        monkeypatch.setattr(f"logitsurgery.runtime_patch.kernels.{module}.SIGMAS", 0.0)
    failed = cli(*arguments, code=1)
    assert failed["inexact_positions"] > 0 and [gate["passed"] for gate in failed["gates"]] == [True] * 3 + [False]


def test_format_1_with_rows_of_its_own(saved, keepset, tmp_path):
    source = saved("phi")
    old = tiny.rescued_format_1(source, tmp_path / "old", tiny.keep_ids(512))
    model, original = logitsurgery.load_model(old), stock(source)
    assert model.generate(IDS, **GREEDY).equal(original.generate(IDS, **GREEDY)) and used_screen(model)
    assert logitsurgery.head_rows(old, [999]).equal(original.lm_head.weight[999:1000])
    assert logitsurgery.verify(old, **QUICK).passed

    file = "logitsurgery/rescue.safetensors"
    edit_tensors(
        old, lambda tensors: tensors.update({"original.weight": stock(saved("phi", seed=1)).lm_head.weight.data}), file
    )
    with pytest.raises(logitsurgery.SurgeryError, match="not the head that its kept rows come from"):
        logitsurgery.load_model(old)
    (old / file).unlink()
    with pytest.raises(logitsurgery.SurgeryError, match=r"rescue\.safetensors"):
        logitsurgery.load_model(old)


def test_a_head_that_is_normalised_over_all_rows_is_not_pruned(saved, keepset, tmp_path):
    source = copy_of(saved(), tmp_path / "source")
    edit_json(source / "config.json", lambda config: config.update(norm_head=True))
    with pytest.raises(logitsurgery.SurgeryError, match=r"norm_head.*--rescue"):
        logitsurgery.prune(source, keepset=keepset)
