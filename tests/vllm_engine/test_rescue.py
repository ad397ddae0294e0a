"""`LOGITSURGERY_RESCUE=1` in a real engine: each kind of request gets the answer of the engine without the plugin."""

import cProfile
import pstats
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer
from vllm import SamplingParams

from logitsurgery.runtime_patch.heads import rescued
from logitsurgery.runtime_patch.heads.plan import Edits
from logitsurgery.runtime_patch.kernels import cpu
from tests import tiny
from tests.hub import downloaded
from tests.real_requests import MODELS, SAMPLED, chats
from tests.vllm_engine import IS_OLD, oracle
from tests.vllm_engine.engine import PROMPTS, counting, generate, start, unguarded
from tests.vllm_engine.kinds import (
    DENSE,
    GUARDED,
    RESCUE,
    SCREENED,
    TINY_PROMPTS,
    agree,
    ask,
    ask_each,
    ask_mixed,
    differing,
    kinds,
    params_of,
    stock_answers,
)

extended = pytest.mark.extended
tiny_kinds = cache(kinds)
SLOW = (
    "min_p",
    "every cut-off",
    "sampled penalties",
    "bad words",
    "json",
    "sampled logprobs",
)  # Under Triton's interpreter. Others read the same logits.

# Each cuts out a part of the method, as arguments of `setattr`.
FAULTS = [(cpu, "SIGMAS", 0.0), (rescued, "_checked", lambda noise, _: replace(noise, values=noise.values + 1))]


@cache
def stock(source):
    return stock_answers(source, TINY_PROMPTS, tiny_kinds(source))


def answer(llm, source, name):
    return ask(llm, TINY_PROMPTS, params_of(tiny_kinds(source)[name]))


class TestOneEngine:
    """0.36 serves Llama through its Transformers backend, and Qwen3 in a class of its own."""

    @pytest.fixture(scope="class", params=["llama", pytest.param("qwen3_untied", marks=pytest.mark.also_on_0_32)])
    @classmethod
    def source(cls, zoo, request):
        return zoo.peaked(request.param)

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, source):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LOGITSURGERY_RESCUE", "1")
            with start(source, logprobs_mode="raw_logprobs") as llm:
                yield llm

    @pytest.mark.parametrize("name", [*SCREENED, *DENSE])
    def test_each_kind_of_request(self, llm, source, name):
        with counting(llm) as counts:
            assert agree(answer(llm, source, name), stock(source)[name])
        paths = {"screened", "CALLER"} if name == "prompt logprobs" else {"screened" if name in SCREENED else "REQUEST"}
        assert counts.keys() == paths

    @pytest.mark.parametrize("name", [*GUARDED, *DENSE])
    def test_each_goes_wrong_without_its_guard(self, llm, source, name):
        with unguarded(llm):
            assert not agree(answer(llm, source, name), stock(source)[name])

    @extended
    @pytest.mark.skipif(IS_OLD, reason="0.32 runs here without Triton")
    @pytest.mark.parametrize("name", ["top_k", "every cut-off"])
    def test_with_vllms_triton_kernel_for_top_k(self, llm, source, name, monkeypatch):
        monkeypatch.setattr("vllm.v1.sample.ops.topk_topp_sampler.HAS_TRITON", True)
        with counting(llm) as counts:
            assert agree(answer(llm, source, name), stock(source)[name])
        assert counts.keys() == {"screened"}

    def test_only_the_requests_with_a_mask_are_probed(self, llm, source, monkeypatch):
        probed, new_probe = [], Edits.new_probe
        monkeypatch.setattr(Edits, "new_probe", lambda edits, device: probed.append(edits) or new_probe(edits, device))
        with counting(llm) as counts:
            assert agree(ask_mixed(llm, TINY_PROMPTS, tiny_kinds(source)), stock(source)["mixed"])
        assert counts.keys() == {"screened"}
        assert max(len(edits.states) for edits in probed) == (5 if IS_OLD else 3)

    def test_a_screened_step_runs_each_edit_once_and_no_pass_of_the_sampler(self, llm, source):
        options = {**tiny_kinds(source)["every cut-off"], "repetition_penalty": 1.3, **tiny_kinds(source)["regex"]}
        with cProfile.Profile() as profile, counting(llm) as counts:
            ask(llm, TINY_PROMPTS[:1], params_of(options, steps=3))
        calls = Counter()
        for (path, _, name), (count, *_) in pstats.Stats(profile).stats.items():
            calls[name] += count * ("/vllm/v1/" in path)
        assert counts == {"screened": 3} and calls["apply_all_penalties" if IS_OLD else "apply_penalties"] == 3
        assert calls["apply_top_k_top_p"] == calls["gumbel_sample"] == calls["forward_cpu"] == 0
        # The V2 runner's own method would compile a kernel for the probe, and take a buffer that may be in use.
        assert calls["apply_grammar_bitmask"] == (3 if IS_OLD else 0)

    def test_with_other_noise_or_no_bound_the_tokens_go_wrong(self, llm, source, monkeypatch):
        for fault in FAULTS:
            with monkeypatch.context() as patch:
                patch.setattr(*fault)
                assert not agree(answer(llm, source, "no cut-off"), stock(source)["no cut-off"])


@pytest.mark.also_on_0_32
def test_a_penalty_on_a_prompt_of_embeddings(zoo):
    """The prompt has no tokens. The V1 runner penalizes those that the request before it left in its table."""
    source, answers = zoo.peaked("qwen3_untied"), []
    embedded = {"prompt_embeds": load_file(source / "model.safetensors")["model.embed_tokens.weight"][TINY_PROMPTS[0]]}
    with start(source, **RESCUE, enable_prompt_embeds=True) as llm, counting(llm) as counts:
        for logprobs in (0, None):
            settings = SamplingParams(temperature=0, max_tokens=4, repetition_penalty=1e-3, logprobs=logprobs)
            generate(llm, [list(range(600, 620))], max_tokens=1, logprobs=0)
            answers.append(llm.generate(embedded, settings)[0].outputs[0].token_ids)
    assert answers[0] == answers[1] and counts["screened"] == 4


@extended
def test_draws_with_no_seed_have_the_exact_distribution(zoo):
    with start(zoo.peaked(), **RESCUE, max_num_seqs=32) as llm, counting(llm) as counts:
        outputs = generate(llm, PROMPTS[:1], temperature=2, n=800, max_tokens=1)[0].outputs
    chances = (oracle.logits_after(zoo.peaked(), PROMPTS[0], [0])[0] / 2).softmax(-1)
    assert oracle.fits(chances, [output.token_ids[0] for output in outputs]) and counts.keys() == {"screened"}


@pytest.mark.also_on_0_32
def test_the_timing_at_load_gives_right_answers_whoever_wins(zoo, lines, monkeypatch):
    monkeypatch.delenv("LOGITSURGERY_MAX_STATES")
    source = zoo.peaked("qwen3_untied")
    with start(source, **RESCUE) as llm, counting(llm) as counts:
        assert all(agree(answer(llm, source, name), stock(source)[name]) for name in ("greedy", "top_k", "regex"))
    has_won = any("has a rescued head" in line for line in lines())
    assert has_won != any("the screen was slower than the dense product" in line for line in lines())
    assert counts.keys() <= {"screened", "BATCH"} and bool(counts) == has_won


def test_tokens_that_the_engine_masks(zoo):
    if IS_OLD:
        pytest.skip("0.32 has no masked_token_ids")
    source, settings = zoo.peaked(), {"masked_token_ids": [token for token in range(3, tiny.VOCAB) if token % 40]}
    requests = {name: tiny_kinds(source)[name] for name in ("greedy", "penalties")}
    expected = stock_answers(source, TINY_PROMPTS, requests, **settings)
    with start(source, **RESCUE, **settings) as llm:
        with counting(llm) as counts:
            assert differing(ask_each(llm, TINY_PROMPTS, requests), expected) == []
        with unguarded(llm):
            assert not agree(answer(llm, source, "greedy"), expected["greedy"])
    assert counts.keys() == {"screened"}


@pytest.mark.parametrize("whole_embedding", [False, pytest.param(True, marks=extended)])
def test_two_ranks_equal_one(zoo, capfd, monkeypatch, whole_embedding):
    source, settings = zoo.peaked("qwen3_untied"), RESCUE
    if whole_embedding:
        settings = {
            **RESCUE,
            "hf_overrides": {**RESCUE["hf_overrides"], "architectures": ["WholeEmbeddingQwen"]},
            "model_class_overrides": {"WholeEmbeddingQwen": "tests.vllm_engine.whole_embedding:WholeEmbeddingQwen"},
            "served_by": "WholeEmbeddingQwen",
        }
    expected, half = stock(source), tiny.VOCAB // 2
    requests = {name: options for name, options in tiny_kinds(source).items() if name not in SLOW}
    monkeypatch.setenv("LOGITSURGERY_AUDIT", "0.25")
    with start(source, tensor_parallel_size=2, **settings) as llm:
        assert llm.collective_rpc("head_rows") == [(tiny.VOCAB if whole_embedding else half, half)] * 2
        with counting(llm) as counts:
            assert differing(ask_each(llm, TINY_PROMPTS, requests), expected) == []
        with unguarded(llm):
            assert not any(agree(answer(llm, source, name), expected[name]) for name in ("regex", "logit_bias"))

        # A call that reaches a worker process edits one of the second rank's rows.
        first = expected["greedy"][0][0][0]
        row = 2 * load_file(source / "model.safetensors")["lm_head.weight"][first]
        llm.collective_rpc("replace_row", args=(901, row.tolist()))
        assert answer(llm, source, "greedy")[0][0][0] == 901
        llm.collective_rpc("lose_screen", args=(0,))
        assert answer(llm, source, "greedy")[0][0][0] == 901
    # No rank can draw alone, so sampling with no top_k is dense.
    assert counts["screened"] > 100 and counts["REQUEST"] > 50
    audits = [line for line in "".join(capfd.readouterr()).splitlines() if "logitsurgery audit" in line]
    assert sum(": 16 steps checked" in line for line in audits) == 2 and all(" 0 mismatches" in line for line in audits)


@extended
@pytest.mark.parametrize("name", MODELS)
def test_every_seeded_answer_of_a_real_model_is_stocks(name, monkeypatch):
    source, steps = downloaded(name), 32 if IS_OLD else 6  # The stock V2 sampler is slow under the interpreter.
    prompts = AutoTokenizer.from_pretrained(source).apply_chat_template(chats(8), add_generation_prompt=True)[
        "input_ids"
    ]
    settings, expected = {"max_num_batched_tokens": 1024, "enable_prefix_caching": False}, {}
    requests = {
        batch: {kind: [{**options, "seed": seed} for seed in range(batch)] for kind, options in SAMPLED.items()}
        for batch in (1, 8)
    }
    for batch in requests:
        expected[batch] = stock_answers(source, prompts[:batch], requests[batch], steps, **settings)
    with start(source, **RESCUE, **settings) as llm:
        with counting(llm) as counts:
            for batch in requests:
                assert differing(ask_each(llm, prompts[:batch], requests[batch], steps), expected[batch]) == []
        assert counts == {"screened": 2 * len(SAMPLED) * steps}
        for fault in FAULTS:
            with monkeypatch.context() as patch:
                patch.setattr(*fault)
                assert differing(ask_each(llm, prompts, requests[8], steps), expected[8])
