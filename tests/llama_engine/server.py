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


class Server:
    def __init__(self, client, log_path):
        self.client, self.log_path, self.log = client, log_path, ""

    def complete(self, **body):
        """The tokens of an answer, and whatever probabilities came with them."""
        reply = self.post("/completion", {"seed": 0, "return_tokens": True, "cache_prompt": False, **body})
        self.timings = reply["timings"]
        return reply["tokens"], reply.get("completion_probabilities")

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


@contextmanager
def serve(command, *flags, **variables):
    """`command` ends with the server's program. Its log is in `server.log` after the block."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [str(word) for word in (*command, "--host", "127.0.0.1", "--port", port, "--offline", *flags)]
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        process = subprocess.Popen(words, env=os.environ | variables, stdout=log, stderr=log, cwd=CHECKOUT)
        server = Server(client, Path(log.name))
        try:
            assert _comes_up(process, client), server.log_path.read_text(errors="replace")[-5000:]
            yield server
        finally:
            client.close()
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
            server.log = server.log_path.read_text(errors="replace")
            process.wait()
        assert process.returncode == 0, server.log[-5000:]


def _comes_up(process, client):
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return True
        time.sleep(0.02)
    return False
