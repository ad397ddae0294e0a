"""A real OpenAI-compatible vLLM server on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.vllm_engine import WORKER_EXTENSION

START_SECONDS = 420
CHECKOUT = Path(__file__).parents[2]


class Url(str):
    log: Path


@contextmanager
def serve(model_dir, *extra_args, python=sys.executable, **variables):
    """Yield `http://127.0.0.1:PORT`. The model is served under the name `str(model_dir)`; later flags win."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [python, Path(sys.executable).with_name("vllm"), "serve", model_dir, "--enforce-eager"]
    command += ["--host", "127.0.0.1", "--port", port, "--max-num-seqs", 8, "--max-num-batched-tokens", 512]
    command += ["--worker-extension-cls", WORKER_EXTENSION]
    with tempfile.NamedTemporaryFile(suffix=".log") as log, tempfile.TemporaryDirectory() as links:
        arguments = [str(argument) for argument in (*command, *extra_args)]
        # The server finds `worker.py` through this link, and logitsurgery wherever its environment has that.
        Path(links, "tests").symlink_to(CHECKOUT / "tests")
        environment = {**os.environ, "PYTHONPATH": links, **variables}
        process = subprocess.Popen(
            arguments, env=environment, cwd=links, stdout=log, stderr=log, start_new_session=True
        )
        try:
            url = Url(f"http://127.0.0.1:{port}")
            url.log = Path(log.name)
            if not _comes_up(process, url):
                raise RuntimeError(f"The server did not start:\n{Path(log.name).read_text(errors='replace')[-12000:]}")
            yield url
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its engine, if that outlived it
            process.wait()


def _comes_up(process, url):
    deadline = time.monotonic() + START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(f"{url}/health").is_success:
                    return True
            time.sleep(0.5)
    return False
