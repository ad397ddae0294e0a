"""Each fault exits 1 and is named."""

import pytest
import torch

import logitsurgery
from tests import tiny
from tests.checks import SHORT_AND_NO_COPIES, edit_json, edit_tensors, tensors_of

KEPT = torch.tensor(tiny.keep_ids(512))
LENIENT = (
    "--min-agreement",
    0,
    "--max-lost-mass",
    1,
    "--max-kl",
    "inf",
    "--max-copy-misses",
    1,
    "--prompts",
    0,
    "--max-tokens",
    100,
)


def change(name, how):
    return lambda folder, source: edit_tensors(folder, lambda t: t.update({name: how(t[name], tensors_of(source))}))


def change_json(name, how):
    return lambda folder, _: edit_json(folder / name, how)


INT8, INT4 = {"quantize": "w8a8"}, {"quantize": "w4a16", "group_size": 32}
ORDER = torch.randperm(512, generator=torch.Generator().manual_seed(0))
FAULTS = [
    ("shuffled", {}, change("lm_head.weight", lambda rows, _: rows[ORDER])),
    ("shuffled", {}, change("lm_head.weight", lambda rows, _: rows[[*range(510), 511, 510]])),
    ("off by one", {}, change("lm_head.weight", lambda _, source: source["lm_head.weight"][KEPT + 1])),
    ("off by one", {}, change("lm_head.weight", lambda rows, _: rows.roll(1, 0))),
    ("scales are wrong", INT8, change("lm_head.weight_scale", lambda scales, _: scales * 2)),
    ("scales are wrong", INT4, change("lm_head.weight_scale", lambda scales, _: scales * 0.8)),
    ("values differ", {}, change("lm_head.weight", lambda rows, _: rows.index_fill(0, torch.tensor(9), torch.nan))),
    ("bias differs", {}, change("lm_head.bias", lambda bias, _: bias * 0)),
    ("mlp.fc1.weight differs", {}, change("model.layers.1.mlp.fc1.weight", lambda weight, _: weight + 1e-6)),
    ("511 rows", {}, change("lm_head.weight", lambda rows, _: rows[1:])),
    ("keepset.json and the marker", {}, change_json("keepset.json", lambda keepset: keepset["keep_ids"].pop())),
    ("tie_word_embeddings", {}, change_json("config.json", lambda config: config.update(tie_word_embeddings=True))),
    ("config describes 1024", {}, change_json("config.json", lambda config: config.pop("logitsurgery"))),
    ("generation_config.json is missing", {}, lambda folder, _: (folder / "generation_config.json").unlink()),
    (
        "values differ",
        {"rescue": True},
        change("lm_head.weight", lambda rows, _: rows.index_fill(0, torch.tensor(999), 1)),
    ),
]


@pytest.mark.parametrize(("message", "options", "damage"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_damaged_checkpoint_fails_whatever_the_gates(cli, saved, keepset, texts, tmp_path, message, options, damage):
    logitsurgery.prune(saved("phi"), keepset=keepset, output=tmp_path / "out", **options)
    damage(tmp_path / "out", saved("phi"))
    result = cli("verify", "out", "--corpus", texts.unseen, *LENIENT, "--json", code=1)
    assert message in result["problems"][0]["message"]


def test_the_same_gates_pass_a_sound_checkpoint(cli, saved, keepset, texts):
    cli("prune", saved("phi"), "--keepset", keepset, "-o", "out", "--quantize", "w4a16", "--calibration", texts.unseen)
    assert cli("verify", "out", "--corpus", texts.unseen, *LENIENT, "--json")["passed"]


def test_a_changed_body_against_a_recorded_reference(cli, saved, keepset, texts, tmp_path):
    cli("record", saved(), "--corpus", texts.unseen, "--prompts", 0)
    cli("prune", saved(), "--keepset", keepset, "-o", "out")
    cli("verify", "out", "--reference", "reference.safetensors", *LENIENT)
    change("model.norm.weight", lambda weight, _: weight * 1.001)(tmp_path / "out", saved())
    assert "changed body" in cli("verify", "out", "--reference", "reference.safetensors", *LENIENT, code=1).output


def test_a_changed_config_is_not_hidden_by_sharing_the_body(cli, saved, keepset, texts, tmp_path):
    cli("prune", saved(), "--keepset", keepset, "-o", "out")
    edit_json(tmp_path / "out/config.json", lambda config: config["rope_parameters"].update(rope_theta=3.0))
    result = cli("verify", "out", "--corpus", texts.unseen, "--prompts", 0, "--json", code=1)
    assert result["kl_kept"] > 0.02 and any("rope_parameters" in line for line in result["warnings"])


def test_a_dropped_stop_token(cli, saved, texts, tmp_path):
    tiny.write_keepset(tmp_path / "keepset.json", [token for token in range(tiny.VOCAB) if token != tiny.STOP])
    assert "drops 1 stop tokens" in cli("prune", saved(), "-o", "out").stderr
    assert (
        "stop token 2 '<|im_end|>' is dropped"
        in cli("verify", "out", "--corpus", texts.unseen, *LENIENT, code=1).output
    )


def test_an_english_keepset_on_russian_text(cli, trained, texts):
    cli("build-keepset", trained, "--corpus", texts.seen, "--size", 640)
    cli("prune", trained, "-o", "out")
    cli("verify", "out", "--corpus", texts.unseen, "--max-lost-mass", 0.1, *SHORT_AND_NO_COPIES)
    output = cli("verify", "out", "--corpus", texts.russian, "--max-lost-mass", 0.1, "--prompts", 0, code=1).output
    assert "Dropped tokens hold" in output and "--keep-script Cyrillic" in output


def test_a_keepset_of_every_scored_token_and_little_else(cli, trained, tmp_path):
    sentences = tiny.sentences(4, 2)
    corpus = tiny.write_jsonl(tmp_path / "eval.jsonl", [{"text": text} for text in sentences])
    tiny.write_keepset(tmp_path / "keepset.json", sorted({tiny.STOP}.union(*map(tiny.tokenizer().encode, sentences))))
    cli("prune", trained, "-o", "out")
    result = cli("verify", "out", "--corpus", corpus, "--prompts", 0, "--json", code=1)
    assert result["target_miss_rate"] == 0 and result["perplexity"] < result["reference_perplexity"]
    assert result["perplexity_flattered"] and result["lost_mass"] > 0.1
    assert any("holds this text's own tokens" in line for line in result["advice"])


def test_wrong_rows_are_named_against_a_recorded_reference_too(cli, saved, keepset, texts, tmp_path):
    cli("record", saved(), "--corpus", texts.unseen, "--prompts", 0)
    cli("prune", saved(), "--keepset", keepset, "-o", "out")
    change("lm_head.weight", lambda rows, _: rows[ORDER])(tmp_path / "out", saved())
    assert "shuffled" in cli("verify", "out", "--reference", "reference.safetensors", *LENIENT, code=1).output
