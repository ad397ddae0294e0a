"""A whole SGLang server on the CPU, on loopback."""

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

START_SECONDS = 420
FLAGS = (
    "--host 127.0.0.1 --device cpu --dtype float32 --attention-backend torch_native --disable-overlap-schedule "
    "--max-total-tokens 2048 --max-running-requests 8 --skip-server-warmup"
)


class StartError(Exception):
    """Holds the server's log."""


@contextmanager
def serve(model, *flags, python=sys.executable, **variables):
    """Yield an HTTP client for the server."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    arguments = ["--model-path", model, "--port", port, *FLAGS.split(), *flags]
    with (
        tempfile.TemporaryDirectory() as folder,
        Path(folder, "log").open("wb") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client,
    ):
        # The ranks meet through a file, because torch's TCP store listens on every interface.
        environment = os.environ | {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/ranks"} | variables
        environment["TORCHDYNAMO_DISABLE"] = "1"  # the penalties would wait for a C++ compiler
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # each of its processes would compile every model class
        command = [python, "-m", "sglang.launch_server", *map(str, arguments)]
        process = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log, start_new_session=True)
        try:
            if not _comes_up(process, client):
                raise StartError(Path(log.name).read_text(errors="replace")[-12000:])
            try:
                client.log = Path(log.name)
                yield client
            except httpx.HTTPError as error:
                error.add_note(Path(log.name).read_text(errors="replace")[-6000:])
                raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _comes_up(process, client):
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/v1/models").is_success:
                return True
        time.sleep(0.3)
    return False
