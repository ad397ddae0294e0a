"""Decoding in a stock llama-server against the same server under `logitsurgery run`. The two take turns.

    tests/llama_engine/install.sh .venv-llama 1.0
    pip install sentencepiece    # llama.cpp's converter imports it
    python -m benchmarks.llama_cpp [--model HUB_ID] [--type Q4_K_M]

The model is converted and quantized once, with the release's own tools.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.hub import downloaded
from tests.llama_engine.server import CHECKOUT, LAUNCHER, Server, counts_in, serve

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
    "Greedy": {"temperature": 0},
    "A repetition penalty of 1.1": {"repeat_penalty": 1.1},
    "A JSON schema": {"json_schema": SCHEMA},
    "Four slots": {},
    "No cut-off, which is always dense": {"top_k": 0},
}
TOKENS = 64


def gguf_of(model: str, kind: str) -> Path:
    whole, quantized = (RELEASE.parent / f"{model.rpartition('/')[2]}-{name}.gguf" for name in ("bf16", kind))
    if not whole.exists():
        folder = downloaded(model)
        convert = [sys.executable, RELEASE / "source/convert_hf_to_gguf.py", folder, "--outtype", "bf16"]
        subprocess.run([*convert, "--outfile", whole], check=True, capture_output=True)
    if not quantized.exists():
        subprocess.run([RELEASE / "bin/llama-quantize", whole, quantized, kind], check=True, capture_output=True)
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
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--only", help="Run the requests whose name holds this text.", default="")
    options = parser.parse_args()
    model, program = gguf_of(options.model, options.type), RELEASE / "bin/llama-server"
    print(f"The launcher adds {launcher_seconds(model):.2f} s.\n")
    print("| Request | Stock | Speed-up | Same answers | Screened steps |\n|---|---|---|---|---|")
    for name in (name for name in REQUESTS if options.only in name):
        flags = ("-m", model, "--threads", len(os.sched_getaffinity(0)), "--ctx-size", 2048, "--cache-ram", 0)
        flags += ("--parallel", 4 if name == "Four slots" else 1)
        with serve([program], *flags) as stock, serve([*LAUNCHER, program], *flags) as launched:
            pairs = []
            for turn in range(options.turns + 1):  # The first warms both up.
                order = (stock, launched) if turn % 2 else (launched, stock)
                results = {server: decode(server, name, turn) for server in order}
                pairs.append((results[stock], results[launched]))
        speed = statistics.median(theirs[0] for theirs, _ in pairs[1:])
        ratio = statistics.median(ours[0] / theirs[0] for theirs, ours in pairs[1:])
        same = [one == other for theirs, ours in pairs for one, other in zip(theirs[1], ours[1], strict=True)]
        counts = counts_in(launched.log, fold_ties=False)[-1]
        share = counts["screened"] / counts.total()
        print(f"| {name} | {speed:.0f} tok/s | {ratio:.2f}x | {sum(same)} of {len(same)} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
