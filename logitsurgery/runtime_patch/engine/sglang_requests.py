"""Reads an SGLang request. One that sets a sampling field unknown to this file takes the dense product."""

from functools import cache
from typing import Any

from logitsurgery.runtime_patch.heads.demand import Sampling

_EDITS = ("frequency_penalty", "presence_penalty", "repetition_penalty", "min_new_tokens", "logit_bias")
_GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag", "ebnf_full_assistant")
_READ = ("temperature", "top_k", "top_p")
# These do not bear on which logits must be exact.
_HARMLESS = """
    max_new_tokens stop stop_token_ids stop_regex min_p n ignore_eos skip_special_tokens spaces_between_special_tokens
    no_stop_trim stream_interval sampling_seed custom_params stop_strs stop_regex_strs stop_str_max_len
    stop_regex_max_len is_normalized
"""
_KNOWN = frozenset((*_EDITS, *_GRAMMARS, *_READ, *_HARMLESS.split()))


@cache
def _defaults() -> Any:
    from sglang.srt.sampling.sampling_params import SamplingParams

    return SamplingParams()


def sampling_of(request: Any, vocab: int) -> Sampling | None:
    """It is remembered on the request, since it is asked for at every step."""
    params, sampling = getattr(request, "logitsurgery_sampling", (None, None))
    if params is not request.sampling_params:
        sampling = _read(request, vocab)
        request.logitsurgery_sampling = (request.sampling_params, sampling)
    return sampling


def _read(request: Any, vocab: int) -> Sampling | None:
    params, defaults = request.sampling_params, _defaults()
    changed = {
        name for name in type(params).__struct_fields__ if getattr(params, name) != getattr(defaults, name, None)
    }
    if not changed <= _KNOWN or request.custom_logit_processor or request.return_sampling_mask:
        return None
    if request.beam_group is not None:  # A beam's own settings are neutral, and do not show what it reads.
        return None
    if request.return_logprob and request.logprob.token_ids_logprob:
        return None
    return Sampling(
        temperature=params.temperature,
        top_k=params.top_k if 0 < params.top_k < vocab else None,
        top_p_of_all=params.top_p < 1,
        logprobs=request.logprob.top_logprobs_num if request.return_logprob else None,
        edits=request.grammar is not None or not changed.isdisjoint((*_EDITS, *_GRAMMARS)),
    )
