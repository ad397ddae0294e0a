"""Reads what an SGLang request will do with its logits. One that sets a field unknown here takes the dense product."""

from typing import Any

from logitsurgery.runtime_patch.engines.common.requests import changed_fields
from logitsurgery.runtime_patch.heads.demand import Sampling
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason

_EDITS = ("frequency_penalty", "presence_penalty", "repetition_penalty", "min_new_tokens", "logit_bias")
_GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag", "ebnf_full_assistant")
_READ = ("temperature", "top_k", "top_p")
# Settings that do not bear on which logits must be exact.
_HARMLESS = """
    max_new_tokens stop stop_token_ids stop_regex min_p n ignore_eos skip_special_tokens spaces_between_special_tokens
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
        "token_ids_logprob": request.return_logprob and request.logprob.token_ids_logprob,
    }
    for name, is_set in readers.items():
        if is_set:
            return Dense(Reason.REQUEST, f"it sets {name}")
    return Sampling(
        temperature=params.temperature,
        top_k=params.top_k if 0 < params.top_k < vocab else None,
        top_p_of_all=params.top_p < 1,
        logprobs=request.logprob.top_logprobs_num if request.return_logprob else None,
        edits=request.grammar is not None or not changed.isdisjoint((*_EDITS, *_GRAMMARS)),
    )
