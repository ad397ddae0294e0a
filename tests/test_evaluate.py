"""`evaluate`, with the real lm-evaluation-harness on tasks that are written here."""

import json
import math

import pytest
import torch

import logitsurgery
from logitsurgery.surgery.evaluate.paired import compare_metric
from tests import tiny
from tests.checks import stock

PROMPTS = [text[:24].strip() for text in tiny.sentences(24, 7)]
NEW_TOKENS = 4


def answers(model):
    """Greedy answers from transformers alone, one prompt at a time."""
    tokenizer, found = tiny.tokenizer(), []
    for prompt in PROMPTS:
        ids = torch.tensor([tokenizer.encode(prompt)])
        output = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)
        found.append(tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True))
    return found


def write_task(folder, name, records, **settings):
    data = {"data_files": {"test": str(tiny.write_jsonl(folder / f"{name}.jsonl", records))}, "cache_dir": str(folder)}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", **settings}
    (folder / f"{name}.yaml").write_text(json.dumps({"doc_to_text": "prompt", "doc_to_target": "answer", **task}))
    return folder / f"{name}.yaml"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_peaked(tmp_path_factory.mktemp("peaked") / "model")


@pytest.fixture(scope="module")
def tasks(model, tmp_path_factory):
    """The right answers of `writing` are the original model's own."""
    folder = tmp_path_factory.mktemp("tasks")
    writing = write_task(
        folder,
        "writing",
        [{"prompt": prompt, "answer": answer} for prompt, answer in zip(PROMPTS, answers(stock(model)), strict=True)],
        output_type="generate_until",
        generation_kwargs={"until": ["<never>"], "max_gen_toks": NEW_TOKENS, "do_sample": False},
        metric_list=[{"metric": "exact_match"}],
    )
    scoring = write_task(
        folder,
        "scoring",
        [{"prompt": prompt, "answer": text} for prompt, text in zip(PROMPTS[:6], tiny.sentences(6), strict=True)],
        output_type="loglikelihood",
        metric_list=[{"metric": "perplexity"}],
    )
    choosing = write_task(
        folder,
        "choosing",
        [{"prompt": prompt, "answer": 0, "choices": ["e", "t"]} for prompt in PROMPTS[:6]],
        output_type="multiple_choice",
        doc_to_choice="choices",
        metric_list=[{"metric": "acc"}],
    )
    return {"writing": writing, "scoring": scoring, "choosing": choosing}


def test_a_rescued_model_gives_the_same_answers_through_its_screen(cli, model, tasks):
    result = cli("evaluate", model, "--rescue", "--tasks", ",".join(map(str, tasks.values())), "--json")
    found = {task["name"]: task for task in result["tasks"]}
    (metric,) = found["writing"]["metrics"]
    assert (metric["reference"], metric["candidate"], metric["difference"]) == (1, 1, 0)
    assert metric["interval"][0] < 0 < metric["interval"][1]
    assert [found[name]["changed_answers"] for name in tasks] == [0, None, 0]
    assert [found[name]["exercises_head"] for name in tasks] == [True, False, False]
    assert "never reaches rescue's screen" in found["scoring"]["note"]
    # There are three batches, and the first token of each comes from the prompt's own pass.
    assert result["screened_steps"] == 3 * (NEW_TOKENS - 1)


def test_scoring_alone_never_reaches_the_screen(model, tasks):
    result = logitsurgery.evaluate(model, rescue=True, tasks=tasks["choosing"])
    assert result.screened_steps == 0 and "None of these tasks" in result.warnings[0]
    assert not result.passed and "None of these tasks" in result.inconclusive


def test_too_few_problems_are_inconclusive_and_the_number_named_is_enough(cli, model, tasks):
    command = ("evaluate", model, "--rescue", "--tasks", tasks["writing"], "--limit")
    assert "INCONCLUSIVE" in cli(*command, 2, code=1).stdout
    (task,) = cli(*command, 2, "--json", code=1)["tasks"]
    assert cli(*command, task["metrics"][0]["problems_needed"], "--json")["passed"]


def test_the_harness_is_quiet_when_asked(model, tasks, capsys, caplog):
    with logitsurgery.quiet():
        logitsurgery.evaluate(model, rescue=True, tasks=tasks["choosing"])
    assert capsys.readouterr() == ("", "") and "pretrained" not in caplog.text
    logitsurgery.evaluate(model, rescue=True, tasks=tasks["choosing"])
    assert "Running loglikelihood requests" in capsys.readouterr().err


def test_a_pruned_head_loses_and_exits_1(cli, model, keepset, tasks):
    pruned = logitsurgery.prune(model, keepset=keepset, output="pruned")
    pairs = zip(answers(stock(model)), answers(logitsurgery.load_model(pruned)), strict=True)
    changed = sum(ours != theirs for ours, theirs in pairs)
    command = ("evaluate", "pruned", "--tasks", tasks["writing"], "--tasks", tasks["scoring"], "--cache", "answers")
    found = {task["name"]: task for task in cli(*command, "--json", code=1)["tasks"]}
    (metric,), (perplexity,) = found["writing"]["metrics"], found["scoring"]["metrics"]
    assert found["writing"]["changed_answers"] == changed > 10
    assert metric["difference"] == pytest.approx(-changed / len(PROMPTS)) and metric["significant_loss"]
    assert metric["interval"][0] <= metric["difference"] <= metric["interval"][1] < 0
    assert perplexity["reference"] > 1 and perplexity["candidate"] is None and "-inf" in found["scoring"]["note"]
    output = cli(*command, code=1).stdout  # The original's answers now come from the cache.
    assert f"{changed} of 24 answers changed" in output and "FAILED" in output


def test_bad_input(cli, model, tasks, tmp_path):
    (tmp_path / "damaged.yaml").write_text("task: [")
    no_field = write_task(tmp_path, "odd", [{"prompt": "a", "answer": "b"}], doc_to_text="{{ absent }}")
    for arguments, message in (
        (["--tasks", tasks["writing"]], "--reference"),
        (["--rescue", "--tasks", "absent.yaml"], "no task file absent.yaml"),
        (["--rescue", "--tasks", "damaged.yaml"], "damaged.yaml"),
        (["--rescue", "--tasks", no_field], "absent"),
        (["--rescue", "--tasks", tasks["writing"], "--max-new-tokens", 9999], "can't run"),
        (["--rescue", "--tasks", tasks["writing"], "--limit", 0], "1 or more"),
    ):
        assert message in cli("evaluate", model, *arguments, code=2).stderr


def test_the_paired_interval():
    """Agresti and Min (2005): of 100 problems 12 are lost and 2 gained, and half a problem is added to each cell."""
    ours, theirs = [1] * 12 + [0] * 2 + [1] * 86, [0] * 12 + [1] * 2 + [1] * 86

    def mean(values):
        return sum(values) / len(values)

    metric = compare_metric("acc", "none", ours, theirs, mean, higher_is_better=True)
    margin = 1.96 * math.sqrt((15 / 102 - (10 / 102) ** 2) / 102)
    assert metric.interval == pytest.approx((-10 / 102 - margin, -10 / 102 + margin)) and metric.significant_loss
    assert not compare_metric("acc", "none", ours[9:], theirs[9:], mean, higher_is_better=True).significant_loss

    assert compare_metric("acc", "none", [0] * 8, [0] * 8, mean, higher_is_better=True).problems_needed > 8

    errors = [index % 7 + 0.5 for index in range(50)]
    more = [value + 0.1 for value in errors]  # Only pairing shows so small a change.
    assert compare_metric("error", "none", errors, more, mean, higher_is_better=False).significant_loss
    assert not compare_metric("error", "none", more, errors, mean, higher_is_better=False).significant_loss
