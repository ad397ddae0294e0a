"""The command line's contract: exit codes, JSON, recipes, and its match with the library."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

import logitsurgery
from logitsurgery.cli import app
from tests import tiny
from tests.checks import SHORT_AND_NO_COPIES, copy_of, read, tensors_of

RECIPES = Path(__file__).parents[1] / "configs"
STAND_INS = {"smollm2": "llama_tied", "qwen3-draft": "qwen3", "gemma-4-e4b-pck04": "gemma4_multimodal"}
# These two make no pruned or rescued checkpoint, so each has a test of its own.
DRAFT_RECIPE, TRIM_RECIPE = RECIPES / "qwen3.5-mtp.yaml", RECIPES / "granite-trimmed.yaml"


def test_the_main_job_with_no_flags_to_spare(cli, trained, texts, tmp_path):
    copy_of(trained, tmp_path / "model")
    assert (
        "held-out"
        in cli("build-keepset", "model/", "--corpus", "-", "--size", 1000, stdin=texts.seen.read_text()).stdout
    )
    cli("prune", "model/")
    result = cli("verify", "model-pruned/", "--corpus", texts.unseen, "--json")
    assert {"passed", "positions", "top1_agreement", "lost_mass", "kl_kept", "target_miss_rate"} <= result.keys()
    assert "FAILED" in cli("verify", "model-pruned/", "--corpus", texts.unseen, "--max-lost-mass", 0, code=1).stdout
    assert cli("export", "model-pruned", "--format", "sglang", "-o", "map.pt", "--json")["kept"] == 1000


def test_prune_says_what_untying_costs(cli, saved, keepset):
    assert (
        "Untying adds its 512 rows" in cli("prune", saved("qwen3"), "--keepset", keepset, "-o", "x", "--dry-run").stdout
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("inspect", "./nowhere"), "nowhere"),
        (("prune", "MODEL", "-o", "out"), "build-keepset"),
        (("build-keepset", "MODEL", "--corpus", "gone.jsonl", "--size", 400), "gone.jsonl"),
        (("build-keepset", "MODEL", "--corpus", "gone.jsonl"), "--size"),
        (("verify", "MODEL", "--min-agreement", 99), "fraction"),
        (("export", "gone.json", "--format", "gguf", "-o", "x"), "sglang"),
        (("bench", "--shape", "big"), "262144x2560"),
    ],
)
def test_bad_input_exits_2_with_one_line(cli, saved, arguments, message, monkeypatch):
    monkeypatch.setattr("logitsurgery.surgery.io.progress._SLOW_SECONDS", 600)
    arguments = [saved() if word == "MODEL" else word for word in arguments]
    result = cli(*arguments, code=2)
    assert message in result.stderr and result.stderr.count("\n") == 1 and not result.stdout
    assert message in cli(*arguments, "--json", code=2)["error"]


def test_bench(cli, saved):
    result = cli("bench", saved(), "--batch", 1, "--batch", 64, "--seconds", 0, "--new-tokens", 2, "--json")
    kinds = {"full", "pruned", "int4", "pruned int4", "rescue"}
    assert {one["kind"] for one in result["decode"]} == kinds
    assert {(kind, batch) for kind in kinds for batch in (1, 64)} <= {
        (one["kind"], one["batch"]) for one in result["head"]
    }
    assert {one["speedup_limit"] for one in result["head"] if one["kind"] == "pruned"} == {8}
    assert "bytes allow" in cli("bench", "--shape", "1000x100", "--size", 77, "--seconds", 0).stdout


@pytest.mark.parametrize(
    "recipe", sorted(set(RECIPES.glob("*.yaml")) - {DRAFT_RECIPE, TRIM_RECIPE}), ids=lambda path: path.stem
)
def test_recipes_run_with_flags_overriding_them(cli, saved, texts, tmp_path, recipe):
    model, settings = saved(STAND_INS[recipe.stem]), yaml.safe_load(recipe.read_text())
    cli("build-keepset", model, "--config", recipe, "--corpus", texts.seen, "--coverage", 0.9)
    output = cli("prune", model, "--config", recipe, "--json")["output"]
    marker = read(tmp_path / output / "config.json")["logitsurgery"]
    assert output == settings["prune"]["output"] and marker["quantization"] == settings["prune"].get("quantize")
    assert (marker["kind"] == "rescue") == settings["prune"].get("rescue", False)
    gates = ("--min-agreement", 0, "--max-lost-mass", 1, "--max-kl", 1, *SHORT_AND_NO_COPIES)
    assert cli("verify", output, "--config", recipe, "--max-tokens", 50, *gates, "--json")["gates"][0]["limit"] == 0
    assert cli("prune", model, "--config", recipe, "--rescue", "-o", "other", "--json")["kind"] == "rescue"


def test_the_rescue_recipe_prunes_as_its_comment_says(cli, saved, texts):
    model, recipe = saved("llama_tied"), ("--config", RECIPES / "smollm2.yaml")
    cli("build-keepset", model, *recipe, "--corpus", texts.seen, "--size", 512)
    flags = ("--no-rescue", "--keepset", "smollm2-keepset.json", "-o", "smollm2-pruned")
    result = cli("prune", model, *recipe, *flags, "--json")
    assert (result["kind"], result["kept"]) == ("pruned", 512)


def test_the_trimming_recipe(cli, trained, texts, tmp_path):
    recipe = ("--config", TRIM_RECIPE)
    cli("build-keepset", trained, *recipe, "--corpus", texts.seen, "--size", 900)
    assert cli("prune", trained, *recipe, "--json")["kind"] == "trimmed"
    assert read(tmp_path / "granite-small/config.json")["vocab_size"] == 900
    cli("verify", "granite-small", *recipe, "--corpus", texts.unseen)
    assert "PASSED" in (tmp_path / "granite-small/README.md").read_text()


def test_the_draft_recipe_counts_the_models_answers_and_estimates_acceptance(cli, saved, tmp_path):
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": text} for text in tiny.sentences(48)])
    flags = ("--corpus", prompts, "--size", 512, "--max-new-tokens", 4, "--holdout", 0.3)
    result = cli("build-keepset", saved("qwen3_5"), "--config", DRAFT_RECIPE, *flags, "--json")
    assert len(read(tmp_path / "qwen3.5-draft-keepset.json")["keep_ids"]) == 512
    (answers,) = (tmp_path / "answers").glob("*.jsonl")
    assert len(answers.read_text().splitlines()) == 48
    (estimate,) = result["acceptance"]
    assert estimate["with_full_head"] == pytest.approx(1 + 0.7 + 0.7**2 + 0.7**3)  # The recipe asks for three drafts.
    assert 1 <= estimate["with_keepset"] <= estimate["with_full_head"]


def test_a_recipe_gives_the_model_and_refuses_unknown_keys(cli, saved, texts, tmp_path):
    recipe = {"model": str(saved()), "build-keepset": {"corpus": str(texts.seen), "size": 400, "keep": [999, "no"]}}
    (tmp_path / "r.yaml").write_text(yaml.safe_dump(recipe).replace("'no'", "no"))
    cli("build-keepset", "--config", "r.yaml")
    assert read(tmp_path / "keepset.json")["pinned"]["user"] == sorted({999, *tiny.tokenizer().encode("no no")})
    (tmp_path / "r.yaml").write_text("prune:\n  quantize: w4a16\n  asymmetric: true\n  output: out\n")
    cli("prune", saved(), "--config", "r.yaml")
    assert "lm_head.weight_zero_point" in tensors_of(tmp_path / "out")
    (tmp_path / "r.yaml").write_text("prune:\n  quantise: w8a8\n")
    assert "quantise" in cli("prune", saved(), "--config", "r.yaml", code=2).stderr


@pytest.mark.parametrize("command", typer.main.get_command(app).commands.values(), ids=lambda command: command.name)
def test_each_command_has_its_functions_arguments_and_defaults(command):
    name = "prepare_run" if command.name == "run" else command.name.replace("-", "_")
    function = inspect.signature(getattr(logitsurgery, name)).parameters
    flags = {option.name: option for option in command.params if option.name not in ("config", "as_json", "print_env")}
    assert flags.keys() == function.keys()
    assert all(one.default == function[name].default for name, one in flags.items() if not one.required and one.default)


@pytest.mark.parametrize(
    ("modules", "forbidden"),
    [
        ("logitsurgery.cli", "torch transformers numpy"),
        ("benchmarks.gpu_head", "transformers typer rich safetensors"),
        (
            "logitsurgery.runtime_patch.vllm_adapter, logitsurgery.runtime_patch.sglang_adapter",
            "transformers typer logitsurgery.surgery",
        ),
    ],
)
def test_imports_stay_light(modules, forbidden):
    code = f"import sys; sys.modules.update(dict.fromkeys({forbidden.split()})); import {modules}"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
