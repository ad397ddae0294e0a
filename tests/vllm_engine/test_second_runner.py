"""vLLM's second model runner, which is the one on a GPU. Its sampler is written in Triton, so here it is interpreted."""

from tests import tiny
from tests.vllm_engine import elsewhere

NAMES = ("greedy", "allowed_token_ids", "bad words", "logit_bias", "penalties", "min_tokens", "logprobs", "named logprobs")
PROMPTS = [[1, *range(600, 612)], [1, *range(630, 640)]]


def run(folder):
    """For each kind of request: whether the screen gave the dense head's answer, was used, and needed its guard."""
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
        for name in NAMES:
            answers = []
            for demand_of in (lambda *_: None, lambda *_: Demand((Need(1),)), guard):
                vllm_steps._demand_of_second = demand_of
                answers.append(ask(llm, PROMPTS, params_of(requests[name], 5)))
            dense, unguarded, guarded = answers
            results[name] = (agree(guarded, dense), head.rescored is not None, not agree(unguarded, dense))
    return results


def test_each_kind_of_request(zoo):
    variables = {"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1", "LOGITSURGERY_RESCUE": "1"}
    results = elsewhere.call(run, zoo.peaked(), **variables)
    assert [name for name, (is_right, _, _) in results.items() if not is_right] == []
    assert [name for name, (_, used_screen, _) in results.items() if not used_screen] == ["named logprobs"]
    assert all(results[name][2] for name in ("allowed_token_ids", "logit_bias", "logprobs", "named logprobs"))
