"""Every kind of request that a screen must know of, and how a rescued engine's answers are held to the stock one's."""

import json

import pytest
from vllm import SamplingParams
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.sampling_params import StructuredOutputsParams

from tests.vllm_engine import elsewhere, oracle
from tests.vllm_engine.engine import PROMPTS, start

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Тверь", "Quito", "Zug"]},
        "code": {"type": "string", "pattern": "^[QXZJ]{6}$"},
    },
    "required": ["city", "code"],
    "additionalProperties": False,
}
# These are served through the screen, and each goes wrong if the head is not told about it.
GUARDED = ("allowed_token_ids", "bad words", "logit_bias", "penalties", "min_tokens", "regex", "top_k", "no cut-off")
GUARDED += ("top_p", "min_p", "every cut-off", "sampled penalties")
SCREENED = (*GUARDED, "greedy", "json", "prompt logprobs")
DENSE = ("logprobs", "mask with logprobs", "sampled logprobs", "named logprobs")


TINY_PROMPTS = [[*prompt, *range(600 + 30 * index, 630 + 30 * index)] for index, prompt in enumerate(PROMPTS)]
RESCUE = {"hf_overrides": {"logitsurgery_rescue": True}, "logprobs_mode": "raw_logprobs"}
MOST_BANNED = 125  # The V2 runner takes 128 bad words or stop tokens, and adds the model's own stop token.


def kinds(source, prompts=TINY_PROMPTS, unlikely=range(700, 724)):
    """Each is the options of a request, or a list of those with one for each prompt."""
    few = list(unlikely)
    likely = [oracle.logits_after(source, prompt, [0])[0].topk(MOST_BANNED).indices.tolist() for prompt in prompts]
    return {
        "greedy": {},
        "allowed_token_ids": {"allowed_token_ids": few},
        "bad words": [{"bad_words": tokens, "max_tokens": 2} for tokens in likely],
        "logit_bias": {"logit_bias": dict.fromkeys(few, 60)},
        "penalties": {"repetition_penalty": 0.05, "presence_penalty": -2, "frequency_penalty": 2},
        "min_tokens": [{"min_tokens": 12, "stop_token_ids": tokens} for tokens in likely],
        "regex": {"structured_outputs": StructuredOutputsParams(regex="[QXZJ#@~^|]{30}")},
        "json": {"structured_outputs": StructuredOutputsParams(json=json.dumps(SCHEMA))},
        "top_k": {"temperature": 2, "top_k": 200},
        "no cut-off": {"temperature": 2},
        "top_p": {"temperature": 2, "top_p": 0.8},
        "min_p": {"temperature": 2, "min_p": 0.05},
        "every cut-off": {"temperature": 2, "top_k": 20, "top_p": 0.8, "min_p": 0.1},
        "sampled penalties": {"temperature": 2, "presence_penalty": -2, "logit_bias": dict.fromkeys(few, 12)},
        "logprobs": {"logprobs": 100},
        "prompt logprobs": {"prompt_logprobs": 3},
        "mask with logprobs": {"allowed_token_ids": few, "logprobs": 5},
        "sampled logprobs": {"temperature": 2, "logprobs": 0},
        "named logprobs": {"logprob_token_ids": few[:5]},
    }


def params_of(options, steps=12):
    if isinstance(options, list):
        return [params_of(one, steps) for one in options]
    options = {"temperature": 0, "max_tokens": steps, "seed": 0, "detokenize": False, **options}
    banned = options.pop("bad_words", None)
    options["min_tokens"] = min(steps, options.get("min_tokens", 0))
    params = SamplingParams(**options, ignore_eos="structured_outputs" not in options)
    if banned:  # As text, they could not name single tokens exactly.
        params._bad_words_token_ids = [[token] for token in banned]
    return params


def ask(llm, prompts, params):
    """For each prompt: its tokens, and every logprob and rank that came with them."""
    answers = []
    for result in llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False):
        output = result.outputs[0]
        steps = [*(result.prompt_logprobs or ())[1:], *(output.logprobs or ())]
        logprobs = {(at, token): entry.logprob for at, step in enumerate(steps) for token, entry in step.items()}
        answers.append((list(output.token_ids), logprobs))
    return answers


def ask_mixed(llm, prompts, requests, steps=12):
    """One batch, in which requests with and without masks take turns."""
    names = [name for name in ("greedy", "allowed_token_ids", "regex", "top_k", "penalties") if name in requests]
    return ask(llm, prompts[:1] * len(names), [params_of(requests[name], steps) for name in names])


def ask_each(llm, prompts, requests, steps=12):
    answers = {name: ask(llm, prompts, params_of(options, steps)) for name, options in requests.items()}
    return {**answers, "mixed": ask_mixed(llm, prompts, requests, steps)}


def _answers_of(model, prompts, requests, steps, settings):
    with start(model, logprobs_mode="raw_logprobs", **settings) as llm:
        assert not hasattr(LogitsProcessor._apply_head, "__wrapped__")
        return ask_each(llm, prompts, requests, steps)


def stock_answers(model, prompts, requests, steps=12, **settings):
    """From an engine without the plugin."""
    return elsewhere.without_plugin(_answers_of, model, prompts, requests, steps, settings)


def differing(found, expected):
    return [name for name in found if not agree(found[name], expected[name])]


def agree(found, expected):
    return all(
        tokens == their_tokens and logprobs == pytest.approx(their_logprobs, abs=1e-4)
        for (tokens, logprobs), (their_tokens, their_logprobs) in zip(found, expected, strict=True)
    )
