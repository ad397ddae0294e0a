"""vLLM's second model runner, which is the one on a GPU. Its sampler is in Triton, so here it is interpreted."""

from tests import tiny
from tests.vllm_engine import elsewhere

GUARDED = ("allowed_token_ids", "logit_bias", "logprobs", "named logprobs")
NAMES = ("greedy", "bad words", "penalties", "min_tokens", *GUARDED)
PROMPTS = [[1, *range(600 + 30 * index, 610 + 30 * index)] for index in range(4)]


def run(folder):
    """For each kind of request: whether it got the dense head's answer with and without its guard, and how."""
    import triton.backends

    triton.backends.backends["cpu"] = triton.backends.backends["nvidia"]  # vLLM looks for this, and never uses it.
    from logitsurgery.runtime_patch.engine import vllm_steps
    from logitsurgery.runtime_patch.heads.demand import Demand, Need
    from tests.vllm_engine.engine import start
    from tests.vllm_engine.kinds import agree, ask, kinds, params_of

    requests = kinds(list(range(700, 724)), [token for token in range(3, tiny.VOCAB) if token % 9][:120])
    with start(folder, logprobs_mode="raw_logprobs") as llm:
        runner = llm.collective_rpc(lambda worker: worker.model_runner)[0]
        assert "vllm.v1.worker.gpu.model_runner" in [base.__module__ for base in type(runner).__mro__]
        head, guard, results = runner.get_model().logitsurgery_rescue.head, vllm_steps._demand_of_second, {}
        ways = {"dense": lambda *_: None, "unguarded": lambda *_: Demand((Need(1),)), "guarded": guard}
        for name in NAMES:
            answers = {}
            for way, demand_of in ways.items():
                if way != "unguarded" or name in GUARDED:
                    vllm_steps._demand_of_second = demand_of
                    answers[way] = ask(llm, PROMPTS, params_of(requests[name], 8 if name in GUARDED else 4))
            dense = answers.pop("dense")
            results[name] = {way: agree(found, dense) for way, found in answers.items()}
            results[name]["screened"] = head.rescored is not None
    return results


def test_each_kind_of_request(zoo):
    variables = {"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1", "LOGITSURGERY_RESCUE": "1"}
    results = elsewhere.call(run, zoo.peaked(), **variables)
    assert [name for name in NAMES if not results[name]["guarded"]] == []
    assert [name for name in NAMES if not results[name]["screened"]] == ["named logprobs"]
    assert [name for name in GUARDED if results[name]["unguarded"]] == []
