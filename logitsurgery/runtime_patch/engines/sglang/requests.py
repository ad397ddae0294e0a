"""Reads an SGLang request's sampling settings. A request that sets an unknown field takes the dense product."""

from typing import Any

from logitsurgery.runtime_patch.engines.common.requests import changed_fields
from logitsurgery.runtime_patch.engines.common.steps import LOGPROBS
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.kernels.sampling import Sampling

_EDITS = ("frequency_penalty", "presence_penalty", "repetition_penalty", "min_new_tokens", "logit_bias")
_GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag", "ebnf_full_assistant")
_READ = ("temperature", "top_k", "top_p", "min_p")
# Settings that do not affect the token, or that affect it only through the sampler's noise.
_HARMLESS = """
    max_new_tokens stop stop_token_ids stop_regex n ignore_eos skip_special_tokens spaces_between_special_tokens
    no_stop_trim stream_interval sampling_seed custom_params stop_strs stop_regex_strs stop_str_max_len
    stop_regex_max_len is_normalized
"""
_KNOWN = frozenset((*_EDITS, *_GRAMMARS, *_READ, *_HARMLESS.split()))


def sampling_of(vocab: int, request: Any) -> Sampling | Dense:
    from sglang.srt.sampling.sampling_params import SamplingParams

    params = request.sampling_params
    changed = changed_fields(params, SamplingParams)
    readers = {
        **dict.fromkeys(sorted(changed - _KNOWN), True),
        "custom_logit_processor": request.custom_logit_processor,
        "return_sampling_mask": request.return_sampling_mask,
        "beam_width": request.beam_group is not None,  # A beam's own sampling parameters are neutral.
    }
    for name, is_set in readers.items():
        if is_set:
            return Dense(Reason.REQUEST, f"it sets {name}")
    if request.return_logprob:
        return LOGPROBS
    has_grammar = request.grammar is not None or not changed.isdisjoint(_GRAMMARS)
    edits = (*sorted(changed.intersection(_EDITS)), *(["grammar"] if has_grammar else []))
    # SGLang writes a greedy request as a top_k of 1. SGLang's top-p is a share of the whole distribution.
    temperature = 0.0 if params.top_k == 1 else params.temperature
    return Sampling(temperature, params.top_k, params.top_p, params.min_p, top_p_order=0, edits=edits).simplified(vocab)
