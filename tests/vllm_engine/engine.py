"""Starts a real engine, and reads whole rows of logits out of it. One engine runs at a time."""

import gc
import json
from contextlib import contextmanager
from pathlib import Path

import torch
import vllm
from vllm import LLM, SamplingParams
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.model_executor.models import registry

from tests.vllm_engine import IS_OLD, RELEASE, WORKER_EXTENSION, oracle

assert vllm.__version__.startswith(RELEASE), "Run install.sh first."

# vLLM inspects each model class in a new interpreter to keep CUDA uninitialised, at 15 s a class. There is no CUDA.
registry._run_in_subprocess = lambda inspect: inspect()

PROMPTS = [[1, 300, 301, 302], [1, 700, 40, 41, 999, 512], [1, 77]]
SETTINGS = {"dtype": "float32", "enforce_eager": True, "max_model_len": 128, "max_num_seqs": 8}
TRACED = {"enforce_eager": False, "compilation_config": {"mode": 2, "backend": "eager"}}  # Dynamo, without Inductor

RUNNER = "vllm.v1.worker.gpu_model_runner" if IS_OLD else "vllm.v1.worker.gpu.model_runner"
_BACKEND = "TransformersForCausalLM"
# The architectures that vLLM serves in a class of another name.
_SERVED_BY = {"MuseGlimmerForConditionalGeneration": "MuseGlimmerForCausalLM"}
if not IS_OLD:
    _SERVED_BY |= dict.fromkeys(["LlamaForCausalLM", "PhiForCausalLM", "GPTNeoXForCausalLM"], _BACKEND)


def class_for(folder, model_impl=None, runner=None, **_):
    """The class in which vLLM should serve a checkpoint."""
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    name = _BACKEND if model_impl == "transformers" else _SERVED_BY.get(name, name)
    return name.replace("ForCausalLM", "ForEmbedding") if runner == "pooling" else name


@contextmanager
def start(model, served_by=None, **settings):
    """Asserts the model's class, which is `class_for` the folder unless `served_by` names another, and the runner."""
    llm = None
    try:
        # The CPU build fails on a seeded request whose prompt is split over steps, so a whole batch must fit in one.
        defaults = {"max_num_batched_tokens": 256, "max_logprobs": -1, "logprobs_mode": "raw_logits"}
        llm = LLM(str(model), worker_extension_cls=WORKER_EXTENSION, **{**SETTINGS, **defaults, **settings})
        assert set(llm.collective_rpc("loaded_class")) == {served_by or class_for(model, **settings)}
        assert RUNNER in llm.collective_rpc("runner_modules")[0]
        yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
            vars(llm).clear()  # collected later, it would take the next engine's process groups with it
        gc.unfreeze()
        gc.collect()
        leave_groups()


@contextmanager
def counting(llm):
    """Yields a dict that afterwards holds the last rank's screened steps, and its dense ones by reason."""
    counts, before = {}, llm.collective_rpc("step_counts")[-1]
    yield counts
    after = llm.collective_rpc("step_counts")[-1]
    counts.update({key: after[key] - before.get(key, 0) for key in after if after[key] > before.get(key, 0)})


@contextmanager
def unguarded(llm):
    llm.collective_rpc("drop_guard")
    try:
        yield
    finally:
        llm.collective_rpc("restore_guard")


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
