"""The OpenAI-compatible server."""

import json

import httpx
import pytest

from tests import tiny
from tests.vllm_engine import oracle
from tests.vllm_engine.server import serve
from tests.vllm_engine.zoo import DROPPED, KEPT

pytestmark = pytest.mark.extended

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Тверь"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
CHAT = {"messages": [{"role": "user", "content": "weather"}], "temperature": 0, "max_tokens": 200}


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture(scope="module")
def post(zoo, kind):
    options = ["--dtype", "float32", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    options += ["--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}']
    with serve(zoo.get(kind), *options) as url, httpx.Client(base_url=url, timeout=120, trust_env=False) as client:

        def post(path, status=200, **body):
            response = client.post(f"/v1/{path}", json=body)
            assert response.status_code == status, response.text
            return strict(response.text)

        yield post


def test_echoed_logprobs(zoo, kind, post):
    prompt = [1, KEPT[-1], DROPPED[0], KEPT[-2]]
    reply = post("completions", prompt=prompt, max_tokens=1, echo=True, logprobs=1, prompt_logprobs=1)["choices"][0]
    logits = oracle.limited(oracle.logits_after(zoo.source(), prompt[:1], prompt[1:]), kind)
    expected = logits.log_softmax(-1)[range(3), prompt[1:]].clamp(min=-9999).tolist()
    close = pytest.approx(expected, abs=1e-3)
    assert reply["logprobs"]["token_logprobs"][1:4] == close
    steps = zip(reply["prompt_logprobs"][1:], prompt[1:], strict=True)
    assert [step[str(token)]["logprob"] for step, token in steps] == close


def test_more_logprobs_than_allowed_tokens(post):
    request = {**CHAT, "max_tokens": 2, "logprobs": True, "top_logprobs": 20, "allowed_token_ids": KEPT[-2:]}
    steps = post("chat/completions", **request)["choices"][0]["logprobs"]["content"]
    assert [len(step["top_logprobs"]) for step in steps] == [20, 20]


def check_schema(text):
    value = strict(text)
    assert value.keys() == {"city", "metric"} and value["city"] in ("Oslo", "Тверь")


def test_json_schema(post):
    response_format = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
    check_schema(post("chat/completions", **CHAT, response_format=response_format)["choices"][0]["message"]["content"])


def test_tool_call(post):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]
    choice = {"type": "function", "function": {"name": "weather"}}
    # The grammar allows any amount of white space, which a random model never leaves.
    bias = {tiny.tokenizer().encode(space)[0]: -50 for space in " \t\r\n"}
    reply = post("chat/completions", **CHAT, tools=tools, tool_choice=choice, logit_bias=bias)
    message = reply["choices"][0]["message"]
    assert [call["function"]["name"] for call in message.get("tool_calls", ())] == ["weather"], reply
    check_schema(message["tool_calls"][0]["function"]["arguments"])


def test_only_dropped_tokens_allowed(kind, post):
    reply = post("completions", 400 if kind == "pruned" else 200, prompt="a", allowed_token_ids=DROPPED[:3])
    assert kind == "rescued" or "was pruned" in reply["error"]["message"]
