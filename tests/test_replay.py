"""`replay`'s verdict when servers misbehave. The servers are stand-ins on loopback. Real ones are in `llama_engine`."""

import json
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import logitsurgery
from logitsurgery.surgery.inference import server as client
from tests import tiny

PROMPTS = [{"prompt": f"q{line}", "temperature": 0} for line in range(1, 41)]


@pytest.fixture
def serve(monkeypatch):
    """Starts a server and returns its URL. `answer` takes a request's body, and gives a text or an error's status."""
    monkeypatch.setattr(client, "_PAUSES", (0, 0, 0))
    servers = []

    def start(answer=lambda body: body["prompt"], models=({"id": "served"},)):
        class Handler(BaseHTTPRequestHandler):
            def reply(self, status, content):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(content).encode())

            def do_GET(self):
                self.reply(200 if self.path == "/v1/models" else 404, {"data": models})

            def do_POST(self):
                text = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                status = text if isinstance(text, int) else 200
                self.reply(status, {"choices": [{"text": text}], "usage": {"completion_tokens": 1}})

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def replay(tmp_path):
    def run(stock, changed, requests=PROMPTS):
        log = tmp_path / "log.jsonl"
        log.write_text("".join(json.dumps(request) + "\n" for request in requests))
        return logitsurgery.replay(log, stock=stock, changed=changed)

    return run


def test_a_failed_request_is_named_and_the_rest_are_reported(serve, replay):
    result = replay(serve(), serve(lambda body: {"q4": "other", "q30": 500}.get(body["prompt"], body["prompt"])))
    assert [one.line for one in result.differences] == [4, 30] and "500" in result.differences[1].changed
    assert result.requests == 40 and not result.passed


def test_a_server_that_goes_down_ends_the_run_and_fails_it(serve, replay):
    def until_8(body):
        return body["prompt"] if int(body["prompt"][1:]) <= 8 else 503

    result = replay(serve(until_8), serve(until_8))
    assert (result.passed, result.greedy_requests, result.refused, result.differences) == (False, 8, 12, [])
    assert "line 9" in result.warnings[0] and "line 21" in result.warnings[1]


def test_a_turn_with_a_retry_is_not_timed(serve, replay):
    busy = {"q6": 429}
    result = replay(serve(), serve(lambda body: busy.pop(body["prompt"], body["prompt"])))
    assert result.passed and result.stock.tokens == result.changed.tokens == 36 and "retried" in result.warnings[0]


def test_half_an_emoji_arrives_as_it_was_logged(serve, replay):
    result = replay(serve(), serve(lambda _: "cut \ud83d"), [{"prompt": "cut \ud83d", "temperature": 0}])
    assert result.passed


@pytest.mark.parametrize(("logged", "sent"), [(None, 0), (-1, 0), (2**32 - 1, 0), (7, 7)])
def test_both_servers_get_a_fixed_seed(serve, replay, logged, sent):
    requests = [{"prompt": "q", "temperature": 0, "seed": logged}]
    assert replay(serve(lambda body: str(body["seed"])), serve(lambda _: str(sent)), requests).passed


@pytest.mark.parametrize(
    ("others", "logged", "sent"),
    [([], "gpt-4o", "base"), ([{"id": "tuned", "aliases": ["help"]}], "help", "help"), ([{"id": "tuned"}], "x", "x")],
)
def test_a_request_goes_to_the_first_model_only_if_there_is_no_other(serve, replay, others, logged, sent):
    stock = serve(lambda body: body["model"], [{"id": "base"}, *others])
    assert replay(stock, serve(lambda _: sent), [{"prompt": "q", "temperature": 0, "model": logged}]).passed


@pytest.mark.parametrize("engine", ["llamacpp", "vllm", "sglang"])
def test_no_request_is_served_from_the_prompt_cache(serve, replay, engine):
    salts = {None}

    def from_cache_or_not(body):
        is_hit = body.get("cache_prompt", True) if engine == "llamacpp" else body.get("cache_salt") in salts
        salts.add(body.get("cache_salt"))
        return "cached" if is_hit else body["prompt"]

    assert replay(serve(from_cache_or_not, [{"id": "served", "owned_by": engine}]), serve()).passed


def test_ctrl_c_does_not_wait_for_a_server_that_hangs(serve, tmp_path):
    has_hung, may_answer = threading.Event(), threading.Event()
    urls = ["--stock", serve(lambda _: has_hung.set() or may_answer.wait()), "--changed", serve()]
    command = [sys.executable, "-m", "logitsurgery", "replay", tiny.write_jsonl(tmp_path / "log.jsonl", PROMPTS), *urls]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        try:
            assert has_hung.wait(240)
            process.send_signal(signal.SIGINT)
            assert process.wait(240) == 130
        finally:
            process.kill()
            may_answer.set()
