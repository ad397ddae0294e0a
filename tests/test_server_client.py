"""How the client takes failures, on a scripted HTTP server. Real vLLM is in `vllm_engine`."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from logitsurgery import SurgeryError
from logitsurgery.surgery.inference import server as client

MODELS = {"data": [{"id": "served"}]}


@pytest.fixture
def scripted(monkeypatch):
    """Answers each request with the next (status, body), and notes its key."""
    monkeypatch.setattr(client, "_PAUSES", (0, 0, 0))
    for name in client.KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            http.keys.append(self.headers.get("Authorization"))
            status, body = http.script.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_POST = do_GET

    http = HTTPServer(("127.0.0.1", 0), Handler)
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


def test_openais_key_goes_only_to_a_server_that_asks(scripted, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    scripted.script = [(401, {}), (200, MODELS)]
    client.Server(scripted.url)
    assert scripted.keys == [None, "Bearer secret"]
