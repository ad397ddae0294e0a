"""End to end: `python -m sglang.launch_server`, which finds the plugin through its entry point."""

import json
import secrets

import pytest
import torch

import logitsurgery
from tests import tiny, tiny_trim
from tests.sglang_engine.conftest import DROPPED, KEPT, assert_right
from tests.sglang_engine.server import StartError, serve

extended = pytest.mark.extended
PROMPT = [5, KEPT[300], DROPPED[10], KEPT[-1], 77, DROPPED[200], KEPT[400]]
EVERY_TOKEN = list(range(tiny.VOCAB))
ADMIN_KEY = secrets.token_hex()


def _reject(constant):
    raise AssertionError(f"{constant} is not JSON")


def post(client, path, **body):
    return json.loads(client.post(path, json=body).raise_for_status().text, parse_constant=_reject)


def generate(client, steps=12, temperature=0, sampling=None, **body):
    sampling = {"max_new_tokens": steps, "temperature": temperature, "ignore_eos": True, **(sampling or {})}
    return post(client, "/generate", **{"input_ids": PROMPT, "sampling_params": sampling, **body})


def table(positions):
    """SGLang sends -inf as null for a prompt, and as the lowest float32 for an answer."""
    logprobs = torch.tensor([[-torch.inf if entry[0] is None else entry[0] for entry in row] for row in positions])
    return logprobs.masked_fill(logprobs < -3e38, -torch.inf)


def check_every_logprob(client, zoo, family, head):
    """Greedy decoding, with the logprob of every token at every position of the prompt and the answer."""
    answer = generate(client, return_logprob=True, logprob_start_len=0, token_ids_logprob=EVERY_TOKEN)
    info, output = answer["meta_info"], answer["output_ids"]
    expected = zoo.run(family, PROMPT + output[:-1], head)[1].log_softmax(-1)
    assert_right(table(info["input_token_ids_logprobs"][1:] + info["output_token_ids_logprobs"]), expected)
    assert output == expected[len(PROMPT) - 1 :].argmax(-1).tolist()
    if head:
        assert set(output).isdisjoint(DROPPED) == (head != "rescued")


@pytest.fixture(scope="class", params=[("llama", "pruned")], ids="-".join)
def served(request, zoo):
    flags = ("--constrained-json-disable-any-whitespace", "--admin-api-key", ADMIN_KEY)
    with serve(zoo.path(*request.param), *flags) as client:
        yield client, *request.param


class TestServer:
    def test_every_logprob(self, served, zoo):
        client, family, head = served
        check_every_logprob(client, zoo, family, head)

    def test_sampling(self, served):
        client, _, head = served
        sampling = {"top_p": 0.99, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "min_new_tokens": 4, "n": 4}
        answers = generate(client, 30, 2.0, sampling | {"logit_bias": {str(DROPPED[0]): 5}})
        tokens = {token for answer in answers for token in answer["output_ids"]}
        assert len(tokens) > 30
        assert tokens.isdisjoint(DROPPED) == (head == "pruned")

    def test_json_schema(self, served):
        schema = {"type": "object", "properties": {"ñ": {"enum": ["a", "b"]}}, "required": ["ñ"]}
        sampling = {"json_schema": json.dumps(schema | {"additionalProperties": False}), "ignore_eos": False}
        assert json.loads(generate(served[0], 40, 0, sampling)["text"])["ñ"] in "ab"

    def test_echoed_logprobs_are_strict_json(self, served):
        client, _, head = served
        answer = post(client, "/v1/completions", model="tiny", prompt=PROMPT, echo=True, logprobs=2, max_tokens=2)
        logprobs = answer["choices"][0]["logprobs"]["token_logprobs"]
        assert logprobs[1] > -30
        assert (logprobs[2] is None or logprobs[2] <= -9999) == (head == "pruned")

    def test_score(self, served, zoo):
        client, family, head = served
        labels, items = [KEPT[270], DROPPED[3], KEPT[-2]], [[9, 10], [KEPT[333]]]
        scores = post(client, "/v1/score", model="tiny", query=PROMPT, items=items, label_token_ids=labels)["scores"]
        expected = torch.stack([zoo.run(family, PROMPT + item, head)[1][-1].softmax(-1)[labels] for item in items])
        torch.testing.assert_close(torch.tensor(scores), expected, atol=0, rtol=1e-3)

    def test_weight_update_is_declined(self, served, zoo):
        client, family, head = served
        other = zoo.path(family, "finite")  # the same shapes, so that SGLang itself would take it
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        answer = client.post("/update_weights_from_disk", json={"model_path": str(other)}, headers=headers).json()
        assert answer.get("success") is False, answer
        assert "Restart the server" in answer["message"]
        check_every_logprob(client, zoo, family, head)


@extended
@pytest.mark.parametrize(("family", "head"), [("llama", "pruned"), ("qwen3", "rescued")])
def test_tensor_parallel(zoo, family, head):
    with serve(zoo.path(family, head), "--tp-size", 2, SGLANG_CPU_OMP_THREADS_BIND="0|1") as client:
        check_every_logprob(client, zoo, family, head)


@extended
@pytest.mark.parametrize("head", ["pruned", "rescued"])
def test_pipeline_parallel(zoo, head):
    with serve(zoo.path("qwen3", head), "--pp-size", 2, SGLANG_CPU_OMP_THREADS_BIND="0|1") as client:
        check_every_logprob(client, zoo, "qwen3", head)


@extended
@pytest.mark.parametrize("head", ["pruned", "rescued"])
def test_transformers_backend(zoo, head):
    with serve(zoo.path("llama", head), "--model-impl", "transformers") as client:
        check_every_logprob(client, zoo, "llama", head)


@extended
def test_a_refusal_stops_the_server(zoo):
    with pytest.raises(StartError, match="did not load the stored head"), serve(zoo.path("gemma3", "pruned")):
        pass


@extended
def test_without_the_plugin_the_server_fails(zoo):
    error = r"AssertionError: self.org_vocab_size=1024 .*loaded_weight.shape\[output_dim\]=500"
    with pytest.raises(StartError, match=error), serve(zoo.path("llama", "pruned"), SGLANG_PLUGINS="none"):
        pass


def test_a_trimmed_model_needs_no_plugin(tmp_path):
    source, keepset = tiny_trim.save(tmp_path / "model", "qwen3"), tiny_trim.write_keepset(tmp_path / "keepset.json")
    small, prompt = logitsurgery.prune(source, trim=True, keepset=keepset, size=637).output, [5, 300, 20, 400]
    with serve(small, SGLANG_PLUGINS="none") as client:
        answer = generate(client, input_ids=prompt, return_logprob=True, token_ids_logprob=list(range(637)))
        chat = {"model": "tiny", "messages": [{"role": "user", "content": "Größe?"}], "regex": "Größe: [a-z]{9}"}
        (choice,) = post(client, "/v1/chat/completions", **chat, max_tokens=60)["choices"]
    expected = tiny_trim.expected_logits(source, small, prompt + answer["output_ids"][:-1])[len(prompt) - 1 :]
    assert_right(table(answer["meta_info"]["output_token_ids_logprobs"]), expected.log_softmax(-1))
    assert choice["message"]["content"].startswith("Größe: ") and choice["finish_reason"] == "stop"


@extended
def test_without_the_plugin_gemma3_scores_with_its_embedding(zoo):
    with serve(zoo.path("gemma3", "pruned"), SGLANG_PLUGINS="none") as client:
        check_every_logprob(client, zoo, "gemma3", None)
