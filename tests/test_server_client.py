"""How the client takes failures, on a scripted HTTP server. Real vLLM is in `vllm_engine`."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import logitsurgery
from logitsurgery import SurgeryError
from logitsurgery.surgery.inference import server as client
from logitsurgery.surgery.inference.served_head import ServedHead
from logitsurgery.surgery.verify.candidates.server import check_draws
from tests import tiny

MODELS = {"data": [{"id": "served"}]}


@pytest.fixture
def scripted(monkeypatch):
    """Answers each request with the next (status, body), and notes its key."""
    monkeypatch.setattr(client, "_PAUSES", (0, 0, 0))
    for name in client.KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            http.keys.append(self.headers.get("Authorization"))
            http.ports.append(self.client_address[1])
            status, body, *headers = http.script.pop(0)
            self.send_response(status)
            for header in (*headers, ("Content-Length", len(json.dumps(body)))):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_POST = do_GET

    http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    http.ports = []
    http.keys, http.url = [], f"http://127.0.0.1:{http.server_port}"
    threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
    yield http
    http.shutdown()
    http.server_close()


def test_retries_then_succeeds_with_the_key(scripted, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    scripted.script = [(503, {}), (429, {}), (200, MODELS)]
    assert client.Server(f"{scripted.url}/v1/").model == "served"
    assert scripted.keys == ["Bearer secret"] * 3


@pytest.mark.parametrize(
    ("script", "message"),
    [([(503, {})] * 4, "answered 503"), ([(401, {})], "LOGITSURGERY_API_KEY"), ([(200, "hello")], "as a vLLM server")],
)
def test_failures_are_named(scripted, script, message):
    scripted.script = list(script)
    with pytest.raises(SurgeryError, match=message):
        client.Server(scripted.url)
    assert len(scripted.keys) == len(script)


def test_a_server_that_is_down(scripted):
    scripted.shutdown()
    scripted.server_close()
    with pytest.raises(SurgeryError, match=r"Can't reach the server .* after 4 tries"):
        client.Server(scripted.url)


def test_openais_key_is_never_sent(scripted, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    scripted.script = [(401, {}), (200, MODELS)]
    with pytest.raises(SurgeryError, match="LOGITSURGERY_API_KEY"):
        client.Server(scripted.url)
    assert scripted.keys == [None]


def test_retry_after_is_obeyed_on_one_connection(scripted, monkeypatch):
    pauses, now = [], 1_800_000_000
    monkeypatch.setattr(time, "sleep", pauses.append)
    monkeypatch.setattr(time, "time", lambda: now)
    later = formatdate(now + 30, usegmt=True)
    scripted.script = [(429, {}, ("Retry-After", "7")), (503, {}, ("Retry-After", later)), (200, MODELS)]
    client.Server(scripted.url)
    assert pauses == [7, 30] and len(set(scripted.ports)) == 1


@pytest.mark.parametrize("values", [(3.5, 1.0), (-0.1, -0.2), (-90.0, -95.0)])
def test_logits_are_not_taken_for_logprobs(scripted, values):
    step = {token: {"logprob": value} for token, value in enumerate(values)}
    scripted.script = [(200, MODELS), (200, {"choices": [{"prompt_logprobs": [None, step]}]})]
    with pytest.raises(SurgeryError, match="without --logprobs-mode"):
        client.Server(scripted.url).prompt_logprobs([0, 1], 2)


def test_the_model_that_was_named_must_answer(scripted):
    replies = [
        (200, {"model": name, "choices": [{"message": {"content": "A"}}]}) for name in ("served-2025-01", "other")
    ]
    scripted.script = [(200, MODELS), *replies]
    server = client.Server(scripted.url)
    assert server.chat([], None, 1) == {"content": "A"}
    with pytest.raises(SurgeryError, match="but other answered"):
        server.chat([], None, 1)


@pytest.mark.parametrize(("second_time", "causes"), [(7, []), (8, ["tokens"])])
def test_a_token_that_differs_from_the_dense_heads_twice_is_a_problem(scripted, monkeypatch, second_time, causes):
    monkeypatch.setattr(client.Server, "head", lambda _: ServedHead("rescue"))
    screened, dense, again = [7, 7, 7, 8, 7], [7] * 5, [second_time, 7]
    replies = [{"choices": [{"index": 0, "token_ids": [token]}]} for token in (*screened, *dense, *again)]
    scripted.script = [(200, reply) for reply in (MODELS, *replies)]
    _, found = check_draws(client.Server(scripted.url), [[5, 6]], 1)
    assert [problem.cause for problem in found.problems] == causes
    assert all("(no cut-off)" in problem.message for problem in found.problems)


@pytest.mark.parametrize(("mismatches", "passed"), [(0, True), (3, False)])
def test_replay_fails_on_a_mismatch_of_the_audit(scripted, tmp_path, monkeypatch, mismatches, passed):
    heads = iter(
        [ServedHead("stock"), ServedHead("rescue"), ServedHead("stock"), ServedHead("rescue", 5, 0, mismatches)]
    )
    monkeypatch.setattr(client.Server, "head", lambda _: next(heads))
    scripted.script = [(200, MODELS)] * 2 + [(200, {"choices": [{"text": "same"}]})] * 2
    log = tiny.write_jsonl(tmp_path / "log.jsonl", [{"prompt": "hi", "temperature": 0}])
    result = logitsurgery.replay(log, stock=scripted.url, changed=scripted.url.replace("127.0.0.1", "localhost"))
    assert result.passed == passed and result.differences == []
