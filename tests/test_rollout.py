"""The off switch, the log lines that a rollout rests on, and `--version`."""

import logging
import re

import pytest
import torch

import logitsurgery
from logitsurgery.runtime_patch.heads import tuning
from logitsurgery.runtime_patch.heads.stopwatch import Times
from logitsurgery.surgery.replay.log import read_log
from tests import tiny
from tests.checks import IDS, copy_of, edit_json, screen_of, stock


@pytest.mark.parametrize("value", ["0", "false", " OFF "])
def test_the_switch_wins_over_everything(saved, tmp_path, monkeypatch, caplog, value):
    monkeypatch.setenv("LOGITSURGERY_MAX_STATES", "8")
    marked = logitsurgery.prune(saved(), rescue=True, output=tmp_path / "marked")
    overridden = copy_of(saved(), tmp_path / "overridden")
    edit_json(overridden / "config.json", lambda config: config.update(logitsurgery_rescue={"max_states": 5}))

    def screens():
        models = [logitsurgery.load_model(marked), logitsurgery.load_model(overridden), stock(saved())]
        logitsurgery.rescue(models[-1])
        return [screen_of(model) is not None for model in (*models, logitsurgery.load_model(saved(), rescue=True))]

    assert screens() == [True] * 4
    monkeypatch.setenv("LOGITSURGERY_RESCUE", value)
    assert screens() == [False] * 4 and caplog.text.count(f"because LOGITSURGERY_RESCUE is {value.strip()}.") == 4
    assert logitsurgery.prepare_run(["vllm", "serve"]).variables == {"LOGITSURGERY_RESCUE": "0"}


def test_a_value_that_is_not_understood_is_named_and_turns_nothing_on(saved, monkeypatch, caplog):
    monkeypatch.setenv("LOGITSURGERY_RESCUE", "disable")
    assert screen_of(logitsurgery.load_model(saved(), rescue=True)) is None and "'disable'" in caplog.text
    assert "'disable'" in logitsurgery.prepare_run(["vllm", "serve"]).warnings[0]


def test_the_logged_settings_pin_the_choices(saved, monkeypatch, caplog):
    def wins_up_to_4(jobs, *_):
        batch = len(jobs["dense"].args[0])
        return {name: Times(1.0 if name == "dense" else 0.1 if batch <= 4 else 2.0, None) for name in jobs}

    with monkeypatch.context() as patch, caplog.at_level(logging.INFO, "logitsurgery"):
        patch.setattr(tuning, "best_times", wins_up_to_4)
        timed = screen_of(logitsurgery.load_model(saved(), rescue=True))
    for name, value in re.findall(r"(LOGITSURGERY_\w+)=(\S+)", caplog.text):
        monkeypatch.setenv(name, value)
    pinned = screen_of(logitsurgery.load_model(saved(), rescue=True))
    assert (pinned.kernel_names, pinned.largest_batches) == (timed.kernel_names, (4, 4))


def test_the_kind_of_request_that_keeps_most_steps_dense_is_named_once(saved, monkeypatch, caplog):
    monkeypatch.setenv("LOGITSURGERY_MAX_STATES", "8")
    model = logitsurgery.load_model(saved(), rescue=True)
    torch.manual_seed(0)
    model.generate(
        IDS, do_sample=True, output_scores=True, return_dict_in_generate=True, min_new_tokens=210, max_new_tokens=210
    )
    (line,) = caplog.messages
    assert "keeps most steps" in line and "output_scores" in line


def test_the_version_has_what_a_bug_report_needs(cli, monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_API_KEY", "a secret")
    lines = cli("--version").stdout.splitlines()
    assert lines[0] == "logitsurgery 0.4.0" and f"torch {torch.__version__}" in lines and "secret" not in str(lines)
    assert "Kernel cpu-int4 can run" in lines and any(line.startswith("vllm ") for line in lines)
    assert (
        torch.cuda.is_available() or "Kernel cuda-2bit can't run, because it needs Triton and an NVIDIA card" in lines
    )


def test_a_log_gives_only_the_bodies_of_its_requests(tmp_path):
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}
    records = [
        {**chat, "stream": True, "api_key": "secret", "Authorization": "secret", "metadata": {"key": "secret"}},
        {"messages": chat["messages"], "url": "http://elsewhere.invalid/v1/chat/completions", "body": chat},
        {"request": '{"prompt": "hi"}', "response": "ho"},
        {"text": "no request"},
    ]
    *requests, problem = read_log(tiny.write_jsonl(tmp_path / "log.jsonl", records), None)
    assert [request.body for request in requests] == [chat, chat, {"prompt": "hi"}] and "line 4" in problem
    assert [request.path for request in requests] == ["/v1/chat/completions"] * 2 + ["/v1/completions"]


def test_a_slow_run_that_could_only_fail_is_refused_before_it_starts(cli):
    assert "--listed-only" in cli("verify", "http://127.0.0.1:9", "--rescue", code=2).stderr
