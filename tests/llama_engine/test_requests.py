"""Each kind of request gets the stock server's tokens and probabilities, and goes wrong without its guard."""

import itertools
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.llama_engine.kinds import DENSE, GUARDED, PLAIN, REQUESTS, SHOWN, STEPS, ask, ask_after_default
from tests.llama_engine.release import PROMPT, build_library

# With these changes every chain is taken for a plain top-k 1, and gets a low logit for all other tokens.
WITHOUT_GUARDS = [
    (
        "rescue.c",
        "read_sampling(chain, &request);\n    context->has_met",
        "true; request = (SamplerChain){.top_k = 1};\n    context->has_met",
    ),
    ("requests.c", "has_probe = is_masked || sampling->has_edits", "has_probe = false"),
    ("rescue.c", "    note_reader(context, CALLER);\n    int state", "    int state"),
    (
        "rescue.c",
        "return memcpy(row, dense_logits(",
        "write_top_k(&context->postponed, state, 40, row); return row; memcpy(row, dense_logits(",
    ),
    ("requests.c", "in_place = sampling->has_bias || postponed", "in_place = true || postponed"),
    ("requests.c", "{token, -INFINITY}", "{token, all->data[token].logit < 0 ? -INFINITY : -99 - token / 1e3f}"),
]


@pytest.fixture(scope="module")
def expected(llama):
    with llama.stock(llama.model()) as server:
        answers = {name: ask(server, name) for name in REQUESTS}
    assert all(len(tokens) == STEPS for tokens, _ in answers.values()) and not server.lines
    assert {1} < set(answers["a reasoning budget"][0])  # Only the budget can overrule this request's bias.
    return answers


@pytest.mark.parametrize("name", REQUESTS)
def test_each_kind_of_request(llama, expected, name):
    with llama.launched(llama.model()) as server:
        assert ask_after_default(server, name) == expected[name]
    dense = {DENSE[name][1]: STEPS} if name in DENSE else {}
    counts = {reason: count for reason, count in server.counts.items() if reason != "first step"}
    assert counts == {"screened": 2 * STEPS - 1 - sum(dense.values()), **dense}


@pytest.fixture(scope="module")
def unguarded(llama, tmp_path_factory):
    library = build_library(tmp_path_factory.mktemp("unguarded"), "-w", changes=WITHOUT_GUARDS)
    with llama.preloaded(library, llama.model()) as server:
        yield server


@pytest.mark.parametrize("name", [*GUARDED, *DENSE])
def test_each_goes_wrong_without_its_guard(unguarded, expected, name):
    assert ask_after_default(unguarded, "greedy") == expected["greedy"]
    assert ask_after_default(unguarded, name) != expected[name]


def test_min_p_rescores_fewer_rows_for_the_same_tokens(llama):
    """A top-p before it counts the mass of tokens that min-p cuts, which `is_settled` must allow for."""
    requests = [
        {"min_p": min_p, "top_p": top_p, "seed": seed, "prompt": PROMPT, "n_predict": STEPS, **SHOWN}
        for seed, (min_p, top_p) in enumerate(itertools.product((0.05, 0.3, 0.7), (0.5, 0.8, 1)))
    ]
    with llama.stock(llama.model()) as stock:
        expected = [stock.complete(**request) for request in requests]
    with llama.launched(llama.model()) as server:
        assert [server.complete(**request) for request in requests] == expected
    assert server.counts["screened"] == len(requests) * STEPS - 1
    rescored = []
    for min_p in (0, 0.3):
        with llama.launched(llama.model(), LOGITSURGERY_AUDIT="1") as server:
            server.complete(prompt=PROMPT, n_predict=STEPS, min_p=min_p, top_p=1)
        rescored.append(int(server.lines[-1].split("a mean of ")[1].split()[0]))
    assert rescored[1] < 40 < rescored[0]


def test_an_audit_of_every_state(llama, expected):
    with llama.launched(llama.model(), "--threads", 2, LOGITSURGERY_AUDIT="1") as server:
        assert all(ask(server, name) == expected[name] for name in ("default", "a grammar", "a bias"))
    checked = int(server.lines[-1].split(": ")[1].split()[0])
    assert checked >= 3 * STEPS - 1 and " 0 mismatches" in server.lines[-1]


def test_slots_with_different_requests(llama):
    """Which requests share a step depends on timing, and a batch changes stock's last bits. So the audit judges."""
    names = [*PLAIN, *GUARDED, "n_probs", "mirostat"]
    flags = ("--parallel", 4, "--ctx-size", 2048)
    with llama.launched(llama.model(), *flags, LOGITSURGERY_AUDIT="1") as server, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda name: ask(server, name), names))
    assert all(len(tokens) == STEPS for tokens, _ in answers) and " 0 mismatches" in server.lines[-1]
    assert server.counts["screened"] >= STEPS


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_one_batch_of_several_prompts(llama, architecture):
    """A hybrid model splits a batch by sequence, and reorders the rows afterwards."""
    body = {"prompt": [PROMPT[:length] for length in (12, 5, 9, 7)], "n_predict": 20, "seed": 0, "return_tokens": True}
    body |= {"cache_prompt": False, "repeat_penalty": 1.2}
    answers = []
    for start in (llama.stock, llama.launched):
        with start(llama.model(architecture), "--parallel", 4) as server:
            replies = [server.post("/completion", body | extra) for extra in ({}, {}, {"n_probs": 2})]
        answers.append([(one["tokens"], one.get("completion_probabilities")) for reply in replies for one in reply])
    assert answers[0] == answers[1] and 38 <= server.counts["screened"] < 80


def test_under_the_sanitizers(llama, expected, tmp_path):
    library = build_library(tmp_path, "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    # The C++ library is loaded early, or ASan can't pass on the exceptions that llama.cpp throws.
    preload = f"{runtime}:{library}:libstdc++.so.6"
    settings = {"ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0", "LOGITSURGERY_AUDIT": "0.1"}
    with llama.preloaded(preload, llama.model(), **settings) as server:
        assert [name for name in REQUESTS if ask_after_default(server, name) != expected[name]] == []
    assert server.counts["screened"] > 10 * STEPS
    with llama.preloaded(
        preload, llama.model("qwen35"), "--spec-type", "draft-mtp", "--parallel", 2, **settings
    ) as server:
        server.post("/completion", {"prompt": [PROMPT, PROMPT[:5]], "n_predict": 10})
    assert server.counts["screened"] > 10
