"""Decoding in a stock llama-server against the same server under `logitsurgery run`. The two take turns.

    tests/llama_engine/install.sh .venv-llama 1.0
    pip install sentencepiece    # llama.cpp's converter imports it
    python -m benchmarks.llama_cpp [--model HUB_ID] [--type Q4_K_M] [--head Q4_0]

The model is converted and quantized once, with the release's own tools.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tests.hub import downloaded
from tests.llama_engine.server import CHECKOUT, LAUNCHER, OLLAMA_SAMPLING, Server, counts_in, python_variables, serve

RELEASE = CHECKOUT / ".venv-llama/1.0"
QUESTIONS = (
    "Explain how a refrigerator works.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell me a story about a lighthouse keeper.",
    "A train covers 120 km in 90 minutes. How long does it take for 300 km? Show your steps.",
)
_STEP = {"type": "object", "properties": {"title": {"type": "string"}, "text": {"type": "string"}}}
SCHEMA = {"type": "array", "minItems": 8, "items": {**_STEP, "required": ["title", "text"]}}
REQUESTS = {
    "Default sampling": {},
    "Ollama's default sampling": OLLAMA_SAMPLING,
    "In llama-cpp-python": {},
    "Greedy": {"temperature": 0},
    "A repetition penalty of 1.1": {"repeat_penalty": 1.1},
    "A JSON schema": {"json_schema": SCHEMA},
    "Four slots": {},
    "No cut-off, which is always dense": {"top_k": 0},
}
TOKENS, THREADS = 64, len(os.sched_getaffinity(0))


def gguf_of(model: str, kind: str, head: str = "") -> Path:
    whole, quantized = (RELEASE.parent / f"{model.rpartition('/')[2]}-{name}.gguf" for name in ("bf16", kind + head))
    if not whole.exists():
        folder = downloaded(model)
        convert = [sys.executable, RELEASE / "source/convert_hf_to_gguf.py", folder, "--outtype", "bf16"]
        subprocess.run([*convert, "--outfile", whole], check=True, capture_output=True)
    if not quantized.exists():
        types = ["--output-tensor-type", head, "--token-embedding-type", head] if head else []
        subprocess.run(
            [RELEASE / "bin/llama-quantize", *types, whole, quantized, kind], check=True, capture_output=True
        )
    return quantized


def decode(server: Server, name: str, turn: int) -> tuple[float, list[list[int]]]:
    """Tokens a second over all slots, by the server's own clock and without the prompt, and the answers."""
    questions = QUESTIONS if name == "Four slots" else [QUESTIONS[turn % len(QUESTIONS)]]
    manner = " Answer as a JSON list of steps, each with a title and a text." if "JSON" in name else ""
    chats = [{"messages": [{"role": "user", "content": question + manner}]} for question in questions]
    body = {"prompt": [server.post("/apply-template", chat)["prompt"] for chat in chats], "seed": turn}
    body |= {"n_predict": TOKENS, "return_tokens": True, "cache_prompt": False, **REQUESTS[name]}
    replies = server.post("/completion", body)
    replies = replies if isinstance(replies, list) else [replies]
    return sum(reply["timings"]["predicted_per_second"] for reply in replies), [reply["tokens"] for reply in replies]


# For each line of input, it prints the tokens a second after the first token, and the answer.
IN_PYTHON = f"""
import json, sys, time
from llama_cpp import Llama
llama = Llama(sys.argv[1], n_threads={THREADS}, n_threads_batch={THREADS}, verbose=False)
for line in sys.stdin:
    question, seed = json.loads(line)
    chat, times, pieces = [dict(role="user", content=question)], [], []
    for chunk in llama.create_chat_completion(chat, max_tokens={TOKENS}, seed=seed, stream=True):
        times.append(time.perf_counter())
        pieces.append(chunk["choices"][0]["delta"].get("content"))
    print(json.dumps([(len(times) - 3) / (times[-2] - times[1]), [pieces]]), flush=True)
llama.close()
"""


@contextmanager
def in_server(start: list[str], model: Path, name: str) -> Iterator[Any]:
    """Yields an object that decodes a turn, and has the program's log after the block."""
    flags = ("-m", model, "--threads", THREADS, "--ctx-size", 2048, "--cache-ram", 0)
    with serve(
        [*start, RELEASE / "bin/llama-server"], *flags, "--parallel", 4 if name == "Four slots" else 1
    ) as server:
        server.decode = partial(decode, server, name)
        yield server


@contextmanager
def in_python(start: list[str], model: Path, _name: str) -> Iterator[Any]:
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*start, sys.executable, "-c", IN_PYTHON, model]
    with subprocess.Popen(command, env=os.environ | python_variables(RELEASE), text=True, **pipes) as process:

        def decode_turn(turn: int) -> Any:
            print(json.dumps([QUESTIONS[turn % len(QUESTIONS)], turn]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        program = SimpleNamespace(decode=decode_turn)
        yield program
        program.log = process.communicate()[1]


def launcher_seconds(model: Path) -> float:
    times = []
    for _ in range(6):  # The first builds the screen.
        start = time.perf_counter()
        subprocess.run([*LAUNCHER, "true", "-m", model], check=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--type", default="Q4_K_M")
    parser.add_argument("--head", default="", help="The head's type, if not the one that llama-quantize chooses.")
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--only", help="Run the requests whose name matches this pattern.", default="")
    options = parser.parse_args()
    model = gguf_of(options.model, options.type, options.head)
    print(f"The launcher adds {launcher_seconds(model):.2f} s.\n")
    print("| Request | Stock | Speed-up | Same answers | Screened steps |\n|---|---|---|---|---|")
    for name in (name for name in REQUESTS if re.search(options.only, name)):
        started = in_python if "python" in name else in_server
        with started([], model, name) as stock, started(LAUNCHER, model, name) as launched:
            pairs = []
            for turn in range(options.turns + 1):  # The first warms both up.
                order = (stock, launched) if turn % 2 else (launched, stock)
                results = [program.decode(turn) for program in order]
                pairs.append(results if turn % 2 else results[::-1])
        speed = statistics.median(theirs[0] for theirs, _ in pairs[1:])
        ratio = statistics.median(ours[0] / theirs[0] for theirs, ours in pairs[1:])
        same = [one == other for theirs, ours in pairs for one, other in zip(theirs[1], ours[1], strict=True)]
        counts = counts_in(launched.log, fold_ties=False)[-1]
        share = counts["screened"] / counts.total()
        print(f"| {name} | {speed:.0f} tok/s | {ratio:.2f}x | {sum(same)} of {len(same)} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
