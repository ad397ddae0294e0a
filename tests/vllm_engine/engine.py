"""Starts a real engine, and reads whole rows of logits out of it. One engine runs at a time."""

import gc
from contextlib import contextmanager

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.model_executor.models import registry

from tests.vllm_engine import oracle

# vLLM inspects each model class in a new interpreter to keep CUDA uninitialised, at 15 s a class. There is no CUDA.
registry._run_in_subprocess = lambda inspect: inspect()

PROMPTS = [[1, 300, 301, 302], [1, 700, 40, 41, 999, 512], [1, 77]]
SETTINGS = {"dtype": "float32", "enforce_eager": True, "max_model_len": 128, "max_num_seqs": 8}
TRACED = {"enforce_eager": False, "compilation_config": {"mode": 2, "backend": "eager"}}  # Dynamo, without Inductor


@contextmanager
def start(model, **settings):
    llm = None
    try:
        # The CPU build fails on a seeded request whose prompt is split over steps, so a whole batch must fit in one.
        defaults = {"max_num_batched_tokens": 256, "max_logprobs": -1, "logprobs_mode": "raw_logits"}
        llm = LLM(str(model), **{**SETTINGS, **defaults, **settings})
        yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
            vars(llm).clear()  # collected later, it would take the next engine's process groups with it
        gc.unfreeze()
        gc.collect()
        leave_groups()


def leave_groups():
    destroy_model_parallel()
    destroy_distributed_environment()


def generate(llm, prompts=PROMPTS, lora_request=None, **sampling):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 8, "ignore_eos": True, "detokenize": False, **sampling})
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(inputs, params, lora_request=lora_request, use_tqdm=False)


def tokens(results):
    return [list(result.outputs[0].token_ids) for result in results]


def rows(steps):
    """vLLM's `logprobs=-1` as [steps, V]."""
    return torch.tensor([[step[token].logprob for token in range(len(step))] for step in steps])


def check_generation(llm, source, kind, **options):
    """Every logit of every greedy step, against the original model."""
    for result in generate(llm, logprobs=-1, **options):
        output = result.outputs[0]
        expected = oracle.logits_after(source, result.prompt_token_ids, output.token_ids)
        oracle.check_logits(rows(output.logprobs), expected, kind)
        assert list(output.token_ids) == oracle.limited(expected, kind).argmax(-1).tolist()
