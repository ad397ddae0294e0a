"""`build-keepset --generate --server`, on a stand-in for a chat server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from signal import SIGINT, default_int_handler, pthread_kill, signal

import pytest

import logitsurgery
from tests import tiny


@pytest.fixture
def server():
    """`reply` turns a prompt into a message, or into None for a 400."""

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.send(200, {"data": [{"id": http.model}]})

        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
            http.asked.append(prompt)
            message = http.reply(prompt)
            self.send(200 if message else 400, {"choices": [{"message": message}]} if message else "too long")

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 32

    http = Server(("127.0.0.1", 0), Handler)
    http.model, http.asked, http.reply = "model", [], lambda prompt: {"content": prompt.upper()}
    http.url = f"http://127.0.0.1:{http.server_port}"
    threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
    yield http
    http.shutdown()
    http.server_close()


@pytest.fixture
def generate(saved, server, tmp_path):
    def run(prompts=None, counts="counts", **options):
        if prompts:
            tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
        return logitsurgery.build_keepset(
            saved(),
            corpus=tmp_path / "prompts.jsonl",
            generate=True,
            server=server.url,
            answers=tmp_path / "answers",
            save_counts=tmp_path / counts,
            **options,
        )

    return run


def test_answers_belong_to_a_model(generate, server):
    assert not generate(["a"]).warnings
    server.model, server.reply = "other", lambda _: {"content": [{"type": "text", "text": "in parts"}]}
    with pytest.raises(logitsurgery.SurgeryError, match=r"does not look like .* --served-model other"):
        generate()
    assert server.asked == ["a"]
    result = generate(served_model="other")
    assert result.sources[0].first_text == "in parts<|im_end|>" and "serves other" in result.warnings[0]


def test_answers_belong_to_a_prompt(cli, saved, server):
    command = ("build-keepset", saved(), "--corpus", "-", "--generate", "--server", server.url, "--size", 400, "--json")
    cli(*command, stdin="a\nb\n")
    (source,) = cli(*command, "--max-tokens", 2, stdin="c\nb\n")["sources"]
    assert source["first_text"] != "A<|im_end|>" and sorted(server.asked) == ["a", "b", "c"]


def test_only_the_models_own_turn_counts(generate):
    turns = [{"role": role, "content": text} for role, text in (("user", "q"), ("assistant", "old"), ("user", "b"))]
    assert generate([turns]).sources[0].first_text == "B<|im_end|>"


def test_two_runs_at_once_ask_once(generate, server, tmp_path):
    prompts = tiny.sentences(20)
    generate(prompts[:1])
    tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda name: generate(counts=name), "xy"))
    assert sorted(server.asked) == sorted(prompts) and [one.sources[0].documents for one in results] == [20, 20]


def test_a_refused_prompt_is_named_or_skipped(generate, server):
    server.reply = lambda prompt: None if prompt == "long" else {"content": "A"}
    with pytest.raises(logitsurgery.SurgeryError, match=r"prompts.jsonl, line 2: .*400.*too long"):
        generate(["a", "long", "b"])
    result = generate(skip_bad_records=True)
    assert result.sources[0].documents == 2 and "Skipped 1" in result.warnings[0] and server.asked.count("b") == 1


def test_a_prompt_that_cannot_be_sent_is_named(generate):
    with pytest.raises(logitsurgery.SurgeryError, match=r"line 2: .*surrogate"):
        generate(["a", "\ud83d"])


@pytest.mark.parametrize("skip", [False, True])
def test_empty_replies_are_an_error(generate, server, skip):
    server.reply = lambda _: {"content": None}
    with pytest.raises(logitsurgery.SurgeryError, match="is empty"):
        generate(["a", "b"], skip_bad_records=skip)


def test_the_limit_holds_for_reasoning(generate, server):
    server.reply = lambda _: {"content": None, "reasoning_content": "hm " * 100}
    assert generate(tiny.sentences(48), max_tokens=50).sources[0].tokens == 50 and len(server.asked) == 8


@pytest.fixture
def interruptible():
    """A process that starts in the background inherits SIGINT as ignored."""
    before = signal(SIGINT, default_int_handler)
    yield
    signal(SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_does_not_wait_for_the_server(generate, server):
    released, answered = threading.Event(), threading.Event()

    def interrupt_and_hang(_prompt):
        pthread_kill(threading.main_thread().ident, SIGINT)
        released.wait(30)
        answered.set()
        return {"content": "A"}

    server.reply = interrupt_and_hang
    with pytest.raises(KeyboardInterrupt):
        generate(["a"])
    assert not answered.is_set()
    released.set()
