"""The Python that rescue adds to a step of 1,024 requests which takes the dense product, in one real vLLM engine.

The model is tiny, since the decision does not depend on it. Our hooks are replayed on a real step's batch.
"""

import os
import statistics
import timeit
from pathlib import Path

import torch

from benchmarks.common import parser, scratch, table, target
from benchmarks.engine import module_for, replaced, start_engine
from logitsurgery.runtime_patch.engines.common.hooks import setting
from logitsurgery.runtime_patch.engines.common.rescue import PLAN
from logitsurgery.runtime_patch.engines.common.steps import or_dense
from logitsurgery.runtime_patch.engines.vllm import rescue
from logitsurgery.runtime_patch.heads.reasons import Dense
from tests import tiny

REQUESTS = 1024


def microseconds(job):
    return statistics.median(timeit.repeat(job, number=100, repeat=15)) * 1e4


def time_each_cause(plan_of, planner, runner, *step):
    """Runs inside a step, while its batch is still the runner's. Deciding and counting are both timed."""
    model, states, rows = runner.get_model(), torch.zeros(REQUESTS, tiny.HIDDEN), []

    def add_row(cause):
        assert isinstance(plan_of(planner, runner, *step), Dense)

        def decide():
            with setting(PLAN, or_dense(plan_of, planner, runner, *step)):
                rescue.apply_head(lambda *_: None, model.logits_processor, model.lm_head, states, None)

        rows.append([cause, plan_of(planner, runner, *step).reason.name, microseconds(decide)])

    with replaced(planner, "largest_batch", 64):
        add_row("The batch is too large")
    add_row("One request needs every logit")
    planner._dense_position = 0
    with model.logits_processor.register_forward_hook(lambda *_: None):
        add_row("A forward hook")
    return rows


def main():
    parser(__doc__).parse_args()
    os.environ["LOGITSURGERY_MAX_STATES"] = str(REQUESTS)
    with scratch() as folder:
        source = tiny.save_peaked(Path(folder, "model"), "qwen3")
        limits = {"max_num_seqs": REQUESTS, "max_num_batched_tokens": 2 * REQUESTS, "max_model_len": 16}
        llm, runner = start_engine(str(source), dtype="float32", **limits)
    from vllm import SamplingParams

    ours, rows = module_for(runner), []
    plan_of = ours.plan_of

    def timing(*arguments):
        rows.extend(time_each_cause(plan_of, *arguments))
        return plan_of(*arguments)

    requests = [SamplingParams(temperature=0, max_tokens=1) for _ in range(REQUESTS)]
    requests[700] = SamplingParams(logprobs=1, max_tokens=1)
    with replaced(ours, "plan_of", timing):
        llm.generate([{"prompt_token_ids": [300]}] * REQUESTS, requests, use_tqdm=False)
    assert len(rows) == 3, "all requests should have shared one step"
    table(["why the step is dense", "reason", "Python"], [[*row[:2], f"{row[2]:.1f} µs"] for row in rows])
    target("the slowest decision, in µs", max(row[2] for row in rows), 20, at_least=False)


if __name__ == "__main__":
    main()
