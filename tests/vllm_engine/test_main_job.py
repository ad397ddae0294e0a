"""The README's commands on trained models: rescued and pruned servers give the right tokens, and pass `verify`."""

import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from transformers import AutoTokenizer

import logitsurgery
from tests.hub import downloaded
from tests.vllm_engine import oracle
from tests.vllm_engine.server import serve

TEXTS = Path(logitsurgery.__file__).parent / "surgery/verify/built_in"
STEPS = 16
FLAGS = ("--dtype", "float32", "--max-model-len", 1024)
SMALL = ("--corpus", TEXTS / "chat.jsonl", "--max-tokens", 128, "--prompts", 2, "--new-tokens", 8)


def run(*arguments):
    command = [Path(sys.executable).with_name("logitsurgery"), *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def check_tokens(url, source, kept=None):
    chat = [{"role": "user", "content": "Name the capital of Kazakhstan, and say where it lies."}]
    prompt = AutoTokenizer.from_pretrained(source).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
    body = {"prompt": prompt, "temperature": 0, "max_tokens": STEPS, "ignore_eos": True, "return_token_ids": True}
    reply = httpx.post(f"{url}/v1/completions", json=body, timeout=600, trust_env=False).raise_for_status().json()
    found = reply["choices"][0]["token_ids"]
    logits = oracle.limited(oracle.logits_after(source, prompt, found), "pruned" if kept else "rescued", kept)
    assert len(found) == STEPS and found == logits.argmax(1).tolist()


@pytest.mark.extended
def test_rescued():
    source = downloaded("ibm-granite/granite-4.0-350m")
    with serve(source, *FLAGS, LOGITSURGERY_RESCUE="1", LOGITSURGERY_AUDIT="1") as url:
        check_tokens(url, source)
        assert run("verify", url, "--rescue", "--reference", source, *SMALL, "--listed-only")["top1_agreement"] == 1
        log = url.log.read_text()
    assert "Resolved architecture: GraniteMoeHybridForCausalLM" in log and "64 steps checked, 0 mismatches" in log


def test_pruned(tmp_path):
    source = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    keepset, pruned = tmp_path / "keepset.json", tmp_path / "pruned"
    run("build-keepset", source, "--corpus", TEXTS / "chat.jsonl", "--size", 48_128, "-o", keepset)
    run("prune", source, "--keepset", keepset, "-o", pruned)
    assert run("verify", pruned, *SMALL, "--min-positions", 100, "--max-copy-misses", 0.2)["passed"]
    kept = json.loads(keepset.read_text())["keep_ids"]
    with serve(pruned, *FLAGS) as url:
        check_tokens(url, source, kept)
        body = {
            "prompt": [kept[900], max(set(range(49_152)) - set(kept))],
            "max_tokens": 1,
            "echo": True,
            "logprobs": 0,
        }
        reply = httpx.post(f"{url}/v1/completions", json=body, timeout=600, trust_env=False).raise_for_status().json()
        assert reply["choices"][0]["logprobs"]["token_logprobs"][1] <= -9999
