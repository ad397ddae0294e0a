"""EAGLE-3 and DFlash drafters in `prune`, `inspect` and `verify`, and the estimates that help to choose their K."""

import pytest
import torch

import logitsurgery
from tests import tiny
from tests.checks import copy_of, edit_json, edit_tensors, read, same_bytes, tensors_of

KEPT, TRAINED = tiny.keep_ids(512), tiny.keep_ids(600, seed=1)
SHARED = sorted(set(KEPT) & set(TRAINED))
LAYOUTS = pytest.mark.parametrize("speculators", [False, True], ids=["plain", "speculators"])


def assert_drafts(source, output, ids, rows):
    """The head, both maps and the config agree on `ids`, and no other tensor has changed."""
    before, after = tensors_of(source), tensors_of(output)
    assert after["lm_head.weight"].equal(rows[ids])
    assert after["d2t"].dtype == torch.int64 and (after["d2t"] + torch.arange(len(ids))).tolist() == ids
    assert after["t2d"].tolist() == [token in ids for token in range(tiny.VOCAB)]
    config = read(output / "config.json")
    assert config["draft_vocab_size"] == len(ids) and "logitsurgery" not in config
    body = before.keys() - {"lm_head.weight", "d2t", "t2d"}
    assert len(after) == len(body) + 3 and all(same_bytes(before[name], after[name]) for name in body)


@LAYOUTS
def test_an_eagle3_head_keeps_the_ids_that_it_has_rows_for(cli, keepset, tmp_path, speculators):
    source = tiny.save_drafter(tmp_path / "drafter", "eagle3", TRAINED, speculators)
    result = cli("prune", source, "--keepset", keepset, "-o", "out", "--json")
    assert (result["kind"], result["kept"], result["left_out"]) == ("drafter", len(SHARED), 512 - len(SHARED))
    assert any(f"Left out {512 - len(SHARED)} " in line for line in result["warnings"])
    assert_drafts(source, tmp_path / "out", SHARED, tiny.drafter_head(source, TRAINED))
    found = cli("verify", "out", "--reference", source, "--json")
    assert (found["tested"]["kind"], found["kept"], found["gates"]) == ("drafter", len(SHARED), [])
    assert "agree with that" in cli("verify", "out", "--report", "report.html").stdout
    assert "a drafter" in (tmp_path / "report.html").read_text()


@LAYOUTS
def test_a_dflash_drafter_takes_its_targets_rows(cli, saved, keepset, tmp_path, speculators):
    source = tiny.save_drafter(tmp_path / "drafter", "dflash", speculators=speculators)
    if not speculators:  # That layout names its target.
        assert "--target" in cli("prune", source, "--keepset", keepset, code=2).stderr
    cli("prune", source, "--keepset", keepset, "--target", saved(), "-o", "out")
    assert_drafts(source, tmp_path / "out", KEPT, tensors_of(saved())["lm_head.weight"])
    cli("verify", "out", "--reference", saved())
    assert "differs" in cli("verify", "out", "--reference", saved(seed=1), code=1).stdout


DAMAGE = {
    "draft_vocab_size is 5": lambda folder: edit_json(folder / "config.json", lambda c: c.update(draft_vocab_size=5)),
    "its d2t has 599": lambda folder: edit_tensors(folder, lambda t: t.update(d2t=t["d2t"][1:])),
    "d2t and t2d": lambda folder: edit_tensors(folder, lambda t: t.update(t2d=t["t2d"].roll(1))),
    "distinct tokens": lambda folder: edit_tensors(folder, lambda t: t.update(d2t=torch.tensor(TRAINED))),
    "has no d2t": lambda folder: edit_tensors(folder, lambda t: t.pop("d2t")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_parts_that_disagree_fail_verify_and_stop_prune(cli, keepset, tmp_path, message):
    source = tiny.save_drafter(tmp_path / "drafter", "eagle3", TRAINED)
    DAMAGE[message](source)
    assert message in cli("verify", source, code=1).stdout
    assert message in cli("prune", source, "--keepset", keepset, code=2).stderr


def test_what_does_not_apply_to_a_drafter_is_refused(cli, saved, keepset, texts, tmp_path):
    source = tiny.save_drafter(tmp_path / "drafter", "eagle3", TRAINED)
    for flags in (["--rescue"], ["--quantize", "w8a8"], ["--fill", "finite"]):
        assert "is a drafter (EAGLE-3)" in cli("prune", source, "--keepset", keepset, *flags, code=2).stderr
    assert "is neither" in cli("prune", saved(), "--keepset", keepset, "--target", saved(), "-o", "o", code=2).stderr
    assert (
        "its own target"
        in cli("prune", source, "--keepset", keepset, "--target", saved(vocab_size=1088), code=2).stderr
    )
    assert "was not used" in cli("verify", source, "--corpus", texts.unseen).stderr
    edit_tensors(source, lambda tensors: tensors["lm_head.weight"][7].fill_(torch.nan))
    assert "token 7 holds NaN" in cli("prune", source, "--keepset", keepset, code=2).stderr


@LAYOUTS
@pytest.mark.parametrize(("kind", "ids"), [("eagle3", TRAINED), ("dflash", None)], ids=["eagle3", "dflash"])
def test_inspect_names_a_drafter(cli, tmp_path, kind, ids, speculators):
    source = tiny.save_drafter(tmp_path / "drafter", kind, ids, speculators)
    result = cli("inspect", source, "--json")
    assert result["drafter"] == {"eagle3": "EAGLE-3", "dflash": "DFlash"}[kind]
    assert (result["rows"], result["full_vocab"]) == (len(ids) if ids else tiny.VOCAB, tiny.VOCAB)
    assert {one["scheme"] for one in result["estimates"]} == {"dense"}
    assert "This is a drafter" in cli("inspect", source).stdout


def test_inspect_counts_the_head_once_for_each_mtp_draft(cli, saved, tmp_path):
    assert logitsurgery.inspect(saved()).speculation is None
    model, tensors = copy_of(saved(), tmp_path / "model"), tensors_of(saved())
    layer = {name.replace("model.", "mtp."): tensor for name, tensor in tensors.items() if ".layers.0." in name}
    edit_tensors(model, lambda stored: stored.update(layer))
    edit_json(model / "config.json", lambda config: config.update(mtp_num_hidden_layers=1))
    head, mtp = tensors["lm_head.weight"].nbytes, sum(tensor.nbytes for tensor in layer.values())
    body = sum(tensor.nbytes for tensor in tensors.values()) - 2 * head  # The embedding is only looked up.

    speculation, step = logitsurgery.inspect(model).speculation, body + head + 3 * (mtp + head)
    assert (speculation.draft_tokens, speculation.head_share) == (3, pytest.approx(4 * head / step))
    half = next(one for one in speculation.estimates if one.kept == tiny.VOCAB // 2)
    assert half.speedup == pytest.approx(step / (step - 1.5 * head))
    assert "With 3 MTP drafts" in cli("inspect", model).stdout


def test_build_keepset_estimates_accepted_tokens_for_each_source(cli, saved, texts, tmp_path):
    russian = tiny.write_jsonl(tmp_path / "ru.jsonl", [{"text": text} for text in tiny.sentences(99, 3, "russian")])
    command = ("build-keepset", saved(), "--corpus", texts.seen, "--corpus", russian, "--weight", "ru.jsonl=0.01")
    command += ("--size", 512, "--draft-tokens", 2, "--acceptance", 0.8)
    result = cli(*command, "--json")
    coverage = next(at for at in result["coverage_by_size"] if at["size"] == 512)["by_source"]
    english, other = result["acceptance"]
    for one in (english, other):
        chance = 0.8 * coverage[one["source"]]
        assert (one["with_full_head"], one["with_keepset"]) == pytest.approx((2.44, 1 + chance + chance**2))
    assert other["with_keepset"] < english["with_keepset"] - 0.5
    output = cli(*command)
    assert "Estimate, not a measurement" in output.stdout and "bound to fail" not in output.stderr
    assert "--draft-tokens" in cli(*command[:4], "--size", 512, "--acceptance", 0.5, code=2).stderr
    assert "too small" in cli(*command, "--holdout", 0, code=2).stderr
