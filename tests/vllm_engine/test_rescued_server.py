"""`LOGITSURGERY_RESCUE=1 vllm serve`, over HTTP, against a server without the plugin."""

import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import pytest

import logitsurgery
from tests import tiny
from tests.bare_install import bare_python
from tests.served_metrics import check_rescue_series, samples_of, total
from tests.vllm_engine.engine import class_for
from tests.vllm_engine.server import serve
from tests.vllm_engine.test_verify_server import OPTIONS, assert_agrees, verify_apart

FLAGS = ["--dtype", "float32", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
FLAGS += ["--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}']
SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "pattern": "^[QXZJ#@~^|]{24}$"}},
    "required": ["code"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "unlock", "parameters": SCHEMA, "strict": True}}
# A tool's grammar allows any amount of white space, which a random model never leaves.
NO_SPACE = {"logit_bias": {tiny.tokenizer().encode(space)[0]: -100 for space in " \t\r\n"}}
REQUESTS = {
    "json schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "code", "schema": SCHEMA}}},
    "grammar": {"structured_outputs": {"grammar": "root ::= [QXZJ#@~|]{24}"}},
    "tool call": {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "unlock"}}, **NO_SPACE},
    "penalties": {"repetition_penalty": 0.05, "presence_penalty": -2, "frequency_penalty": 2, "max_tokens": 24},
    "sampled": {"temperature": 2, "seed": 0, "max_tokens": 24},
}


@contextmanager
def client_of(source, **variables):
    with (
        serve(source, *FLAGS, VLLM_SERVER_DEV_MODE="1", **variables) as url,
        httpx.Client(base_url=url, timeout=300, trust_env=False) as client,
    ):
        assert rpc(client, "loaded_class") == class_for(source)
        yield client


def rpc(client, method):
    return client.post("/collective_rpc", json={"method": method}).raise_for_status().json()["results"][0]


def ask(client, name):
    """The tokens, and the arguments of each tool call."""
    messages = [{"role": "user", "content": tiny.sentences(1)[0]}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 100, "return_token_ids": True, **REQUESTS[name]}
    (choice,) = client.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]
    calls = [call["function"]["arguments"] for call in choice["message"].get("tool_calls") or ()]
    return choice["token_ids"], calls


@pytest.fixture(scope="module")
def expected(zoo):
    with client_of(zoo.peaked(), VLLM_PLUGINS="") as client:
        answers = {name: ask(client, name) for name in REQUESTS}
        answers["series"] = {sample.name for sample in samples_of(client)}
        answers["verdict"] = logitsurgery.verify(str(client.base_url), rescue=True, listed_only=True)
    assert len(answers["tool call"][1]) == 1
    return answers


@pytest.fixture(scope="module")
def client(zoo, expected, tmp_path_factory):
    """This server's environment has only vLLM, and logitsurgery without its requirements."""
    folder, requirements = (
        tmp_path_factory.mktemp("bare"),
        Path(sys.prefix, "requirements.txt").read_text().splitlines(),
    )
    for release in Path(sys.prefix).glob("vllm-*"):
        (folder / release.name).symlink_to(release)
    python = bare_python(
        folder, [*requirements, "torch", "torchvision", "meteorjson"], files=["tested_vllm.py", "tested_vllm.pth"]
    )
    with client_of(zoo.peaked(), python=python, LOGITSURGERY_RESCUE="1", LOGITSURGERY_AUDIT="1") as client:
        yield client


def check_metrics(client, ranks=1):
    def complete(**options):
        body = {"prompt": [1, 300], "max_tokens": 4, "ignore_eos": True, **options}
        client.post("/v1/completions", json=body).raise_for_status()

    check_rescue_series(client, lambda: complete(temperature=0), lambda: complete(logprobs=1), ranks)


@pytest.mark.extended
def test_each_rank_has_its_own_series(zoo):
    rescue = {"LOGITSURGERY_RESCUE": "1", "LOGITSURGERY_AUDIT": "1"}
    with serve(zoo.peaked(), "--dtype", "float32", "--tensor-parallel-size", 2, **rescue) as url:
        check_metrics(httpx.Client(base_url=url, timeout=300, trust_env=False), ranks=2)


def test_metrics_show_the_steps_and_leave_the_engines_own_series(client, expected):
    check_metrics(client)
    names = {sample.name for sample in samples_of(client)}
    assert {name for name in names if not name.startswith("logitsurgery_")} == expected["series"]


@pytest.mark.parametrize("name", REQUESTS)
def test_the_audit_finds_no_mismatch_but_without_the_guard(client, expected, name):
    """Every step here is audited, and so is answered by vLLM's own sampler."""

    def added_by_request():
        before = samples_of(client)
        assert ask(client, name) == expected[name]
        after = samples_of(client)
        series = [("steps_total", {"path": "dense"}), ("audit_mismatches_total", {})]
        return [
            total(after, series_name, **labels) - total(before, series_name, **labels) for series_name, labels in series
        ]

    assert added_by_request() == [0, 0]
    with changed_by(client, "drop_guard"):
        assert added_by_request()[1] > 0


@contextmanager
def changed_by(client, method):
    rpc(client, method)
    try:
        yield
    finally:
        rpc(client, "restore_guard")


def test_verify_passes_only_a_server_whose_screen_draws_the_dense_heads_tokens(zoo, client, expected, tmp_path):
    records = [{"prompt": text[:30], "completion": text} for text in tiny.sentences(30, 5)]
    options = {**OPTIONS, "max_tokens": 24, "corpus": tiny.write_jsonl(tmp_path / "chats.jsonl", records)}
    verify = partial(verify_apart, str(client.base_url), listed_only=True, **options)
    rpc(client, "stop_audit")
    served = verify()
    assert served.passed and served.top1_agreement == 1 and served.reference == str(zoo.peaked())
    assert served.served_head.kind == "rescue" and served.served_head.screened_steps >= 80
    assert served.positions == 24 and not served.built_in
    assert [problem.cause for problem in expected["verdict"].problems] == ["not rescued"]
    assert_agrees(served, verify_apart(zoo.peaked(), rescue=True, **options))
    for method, cause in (("drop_noise", "tokens"), ("screen_only_greedy_steps", "not screened")):
        with changed_by(client, method):
            assert [problem.cause for problem in verify(prompts=1).problems] == [cause]
