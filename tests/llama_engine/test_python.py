"""llama-cpp-python 0.3.38 and its server, on the llama.cpp 1.0 that it comes with."""

import os
import subprocess
import sys

import pytest

import logitsurgery
from tests.llama_engine.server import CHECKOUT, LAUNCHER, counts_in, python_variables, running

pytestmark = [pytest.mark.extended, pytest.mark.parametrize("llama", ["1.0"], indirect=True)]


def both(llama, program, head_type, *words):
    model = llama.model(head_type=head_type)
    logitsurgery.prepare_run(models=[model])
    command = [sys.executable, CHECKOUT / "tests/llama_engine" / program, model, *words]
    options = {"env": os.environ | python_variables(llama.folder), "capture_output": True, "text": True, "check": True}
    return [subprocess.run([*start, *command], **options) for start in ([], LAUNCHER)]


def counts_of(llama, head_type, *kinds):
    stock, launched = both(llama, "in_python.py", head_type, *kinds)
    assert stock.stdout == launched.stdout and len(set(stock.stdout.splitlines())) == len(set(kinds))
    return counts_in(launched.stderr)[-1]


@pytest.mark.parametrize("head_type", ["Q6_K", "Q4_0"])
def test_its_requests_are_screened(llama, head_type):
    counts = counts_of(llama, head_type, "default", "greedy", "penalty")
    assert counts["screened"] >= 0.95 * counts.total() > 100


def test_what_reads_logits_gets_stocks(llama):
    counts = counts_of(llama, "Q6_K", "default", "processor", "default", "grammar", "default", "mirostat")
    assert counts["request"] >= 60 and counts["screened"] >= 60
    assert "screened" not in counts_of(llama, "Q6_K", "logprobs", "default")


@pytest.mark.parametrize(
    "way", ["cancelled", "read_inside_a_sampler", "read_through_a_kept_pointer", "sampled_on_threads"]
)
def test_its_low_level_calls(llama, way):
    stock, launched = both(llama, "low_level.py", "Q4_0", way)
    assert stock.stdout == launched.stdout and "has a rescued head" in launched.stderr


def test_its_server(llama):
    flags = [
        "--model",
        llama.model(),
        "--n_threads",
        1,
        "--n_threads_batch",
        1,
        "--n_ctx",
        512,
        "--logits_all",
        "false",
    ]
    answers = []
    for start in ([], LAUNCHER):
        command = [*start, sys.executable, "-m", "llama_cpp.server", *flags]
        with running(command, "/v1/models", **python_variables(llama.folder)) as server:
            answers.append(server.post("/v1/completions", {"prompt": "abc", "max_tokens": 400, "seed": 1})["choices"])
            for _ in range(3 * bool(start)):  # The counts are logged from 1,024 steps on.
                server.post("/v1/completions", {"prompt": "abc", "max_tokens": 400, "seed": 1})
    assert answers[0] == answers[1] and server.counts["screened"] >= 0.95 * server.counts.total() > 900
