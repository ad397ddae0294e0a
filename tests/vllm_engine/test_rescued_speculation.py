"""Rescue with a draft model and with MTP: each kind of request gets the answer of the engine without the plugin."""

import pytest

from tests.vllm_engine import IS_OLD
from tests.vllm_engine.engine import counting, start, unguarded
from tests.vllm_engine.kinds import RESCUE, TINY_PROMPTS, ask_each, differing, kinds, stock_answers
from tests.vllm_engine.zoo import with_mtp

GUARDED = ["allowed_token_ids", "penalties", "regex"]
# The V1 runner rejects a bias under speculation, and on a CPU its rejection sampler loses a request's temperature.
GUARDED += [] if IS_OLD else ["logit_bias", "top_k"]


@pytest.mark.parametrize("method", [pytest.param("draft_model", marks=pytest.mark.extended), "mtp"])
def test_each_kind_of_request(zoo, tmp_path, method):
    speculation = {"method": method, "num_speculative_tokens": 2}
    if method == "mtp":
        source = with_mtp(zoo.peaked("qwen3_5_attention"), tmp_path / "mtp")
        settings = {"speculative_config": speculation, "language_model_only": True, "enable_prefix_caching": False}
    else:
        source = zoo.peaked()
        settings = {"speculative_config": {**speculation, "model": str(source)}}
    requests = {
        name: options
        for name, options in kinds(source).items()
        if name in ("greedy", "no cut-off", *GUARDED) and (name, IS_OLD) != ("no cut-off", True)
    }
    expected = stock_answers(source, TINY_PROMPTS, requests, **settings)
    with start(source, **RESCUE, **settings, disable_log_stats=False) as llm:
        with counting(llm) as counts:
            assert differing(ask_each(llm, TINY_PROMPTS, requests), expected) == []
        assert next(one for one in llm.get_metrics() if one.name == "vllm:spec_decode_num_draft_tokens").value > 50
        with unguarded(llm):
            wrong = set(differing(ask_each(llm, TINY_PROMPTS, requests), expected))
    # The MTP model is so sure of itself that its samples never reach an estimate.
    assert {*GUARDED, "mixed"} - wrong <= ({"top_k"} if method == "mtp" else set()) and "greedy" not in wrong
    assert counts.keys() == {"screened", "REQUEST"}  # Drafts are checked with the dense product for no cut-off.
