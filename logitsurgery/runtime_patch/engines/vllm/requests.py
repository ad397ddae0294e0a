"""Reads a vLLM request's sampling settings. A request that sets an unknown field takes the dense product."""

from typing import Any

from logitsurgery.runtime_patch.engines.common.requests import changed_fields
from logitsurgery.runtime_patch.engines.common.steps import LOGPROBS
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.kernels.sampling import AFTER_MIN_P, AFTER_TOP_K, Sampling

_PENALTIES = frozenset(("presence_penalty", "frequency_penalty", "repetition_penalty"))
GRAMMAR = "structured_outputs"
_EDITS = _PENALTIES | {"min_tokens", "logit_bias", "allowed_token_ids", "bad_words", "_bad_words_token_ids", GRAMMAR}
_READ = ("temperature", "top_k", "top_p", "min_p", "logprobs")
# Settings that do not affect the token, or only through the sampler's noise. A prompt's logprobs come from a separate,
# dense call.
_HARMLESS = """
    n seed stop stop_token_ids ignore_eos max_tokens flat_logprobs detokenize skip_special_tokens
    spaces_between_special_tokens include_stop_str_in_output output_kind stream_interval skip_clone extra_args
    output_text_buffer_length skip_reading_prefix_cache repetition_detection routed_experts_prompt_start watermarking
    prompt_logprobs prompt_logprob_token_ids prompt_logprob_start _eos_token_id _all_stop_token_ids
    _stop_token_ids_set _watermarking_skipped _detokenize_logprobs
"""
_KNOWN = frozenset((*_EDITS, *_READ, *_HARMLESS.split()))
_LEAST_TEMPERATURE = 1e-5  # Below this temperature vLLM decodes greedily.
_ADAPTER = Dense(Reason.ADAPTER)


def sampling_of(vocab: int, params: Any) -> Sampling | Dense:
    from vllm import SamplingParams

    if params is None:
        return Dense(Reason.REQUEST, "it has no sampling parameters")
    changed = changed_fields(params, SamplingParams)
    if unknown := changed - _KNOWN:
        return Dense(Reason.REQUEST, f"it sets {min(unknown)}")
    if params.logprobs is not None:
        return LOGPROBS
    temperature = params.temperature if params.temperature >= _LEAST_TEMPERATURE else 0.0
    edits = tuple(sorted(changed & _EDITS))
    return Sampling(temperature, params.top_k, params.top_p, params.min_p, AFTER_TOP_K | AFTER_MIN_P, edits).simplified(
        vocab
    )


def has_penalty(sampling: Sampling) -> bool:
    """Whether the request has a penalty, which changes the logits of tokens in its answer or its prompt."""
    return not _PENALTIES.isdisjoint(sampling.edits)


def changes_logits(sampling: Sampling) -> bool:
    """Whether a request's edits do more than ban tokens."""
    return has_penalty(sampling) or "logit_bias" in sampling.edits


def adapter_on_head(runner: Any) -> Dense | None:
    """Find an active LoRA adapter on the head or on an embedding. Such an adapter changes logits after our hook."""
    if runner.lora_config is None:
        return None
    adapters = runner.lora_manager._adapter_manager
    active = (adapters.get_adapter(number) for number in adapters.lora_index_to_id if number is not None)
    changes_head = any("lm_head" in module or "embed" in module for adapter in active for module in adapter.loras)
    return _ADAPTER if changes_head else None
