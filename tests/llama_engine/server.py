"""A real llama-server on loopback, and the counts that the preloaded library logs when it stops."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

CHECKOUT = Path(__file__).parents[2]
LAUNCHER = [sys.executable, "-m", "logitsurgery", "run", "--"]
START_SECONDS = 300
FEW_TIES = 8
OLLAMA_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0, "repeat_penalty": 1, "typical_p": 1}


class Server:
    def __init__(self, client, log_path):
        self.client, self.log_path, self.log = client, log_path, ""

    def complete(self, **body):
        """The tokens of an answer, and whatever probabilities came with them."""
        reply = self.post("/completion", {"seed": 0, "return_tokens": True, "cache_prompt": False, **body})
        self.timings = reply["timings"]
        return reply["tokens"], reply.get("completion_probabilities")

    def await_screen(self, ask):
        """Call `ask` until the library has taken up a screen that is being built."""
        deadline = time.monotonic() + START_SECONDS
        while "has a rescued head" not in (log := self.log_path.read_text(errors="replace")):
            assert time.monotonic() < deadline and "no screen was built" not in log, lines_in(log)
            time.sleep(1)
            ask()

    def post(self, route, body):
        reply = self.client.post(route, json=body)
        assert reply.is_success, reply.text
        return reply.json()

    @property
    def lines(self):
        return lines_in(self.log)

    @property
    def counts(self):
        return sum(counts_in(self.log), Counter())


def lines_in(log):
    return re.findall(r"logitsurgery(?::| audit) .*", log)


def counts_in(log, fold_ties=True):
    """For each context: its screened steps, and its dense ones by reason."""
    contexts = []
    for screened, reasons in re.findall(r"took (\d+) screened and \d+ dense steps(.*)", log):
        counts = Counter({word: int(count) for word, count in re.findall(r"(\w[\w ]*): (\d+)", reasons)})
        # Two logits tie in about one step in a thousand, and in which one depends on the processor.
        counts["screened"] = int(screened) + (counts.pop("tie", 0) if fold_ties and counts["tie"] <= FEW_TIES else 0)
        contexts.append(+counts)
    return contexts


def python_variables(release):
    """With these, Python imports llama-cpp-python and runs it on a release's own libraries."""
    return {"PYTHONPATH": str(release / "python"), "LLAMA_CPP_LIB_PATH": str(release / "bin")}


@contextmanager
def serve(command, *flags, **variables):
    """`command` ends with llama-server. Its log is in `server.log` after the block."""
    with running([*command, "--offline", *flags], "/health", **variables) as server:
        yield server
    assert server.status == 0, server.log[-5000:]


@contextmanager
def running(command, route, **variables):
    """Any server that takes a host and a port, and answers at `route` once it is up."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [str(word) for word in (*command, "--host", "127.0.0.1", "--port", port)]
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        process = subprocess.Popen(words, env=os.environ | variables, stdout=log, stderr=log, cwd=CHECKOUT)
        server = Server(client, Path(log.name))
        try:
            assert _comes_up(process, client, route), server.log_path.read_text(errors="replace")[-5000:]
            yield server
        finally:
            client.close()
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
            server.log = server.log_path.read_text(errors="replace")
            server.status = process.wait()


def _comes_up(process, client, route):
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get(route).is_success:
                return True
        time.sleep(0.02)
    return False
