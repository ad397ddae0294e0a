"""Everything in transformers that this package overrides, calls or reads. Each group is checked at load."""

from logitsurgery.runtime_patch.engines.common.contract import Attributes, Engine, Function, Terms

TRANSFORMERS = Engine("transformers", "transformers", tested=((5, 19), (5, 27)))

_MODEL = "transformers:PreTrainedModel"
_ANY_MODEL: Terms = (
    Function(_MODEL, "get_output_embeddings", "self"),
    Function(_MODEL, "get_input_embeddings", "self"),
    Attributes(_MODEL, "config from_pretrained can_generate base_model get_decoder name_or_path"),
    Attributes("transformers:PreTrainedConfig", "architectures model_type get_text_config to_dict"),
    Attributes("transformers.modeling_outputs:CausalLMOutputWithPast", "logits"),
    Attributes("transformers", "AutoConfig MODEL_FOR_CAUSAL_LM_MAPPING MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING"),
    Attributes("transformers.dynamic_module_utils", "get_class_from_dynamic_module"),
)

# Used for a checkpoint that stores K rows. The model's subclass passes on every argument of these methods.
PRUNED: Terms = (
    *_ANY_MODEL,
    Attributes(_MODEL, "resize_token_embeddings save_pretrained"),
    Attributes("transformers:GenerationMixin", "_get_logits_processor"),
    Attributes("transformers:LlamaConfig", "tie_word_embeddings hidden_size"),
    Attributes("transformers.modeling_outputs:MoeCausalLMOutputWithPast", "aux_loss"),
    Attributes("transformers.loss.loss_utils", "ForCausalLMLoss"),
)

# Used for a pruned head that accelerate has offloaded. Only such a model needs accelerate.
OFFLOADED: Terms = (
    Attributes("accelerate.hooks:AlignDevicesHook", "offload weights_map"),
    Attributes("accelerate.utils:PrefixedDataset", "dataset prefix"),
)

RESCUE: Terms = (
    *_ANY_MODEL,
    Attributes("transformers:PreTrainedConfig", "is_encoder_decoder"),
    Attributes("transformers.modeling_outputs", "BaseModelOutput"),
)

_MIXIN = "transformers:GenerationMixin"
GENERATE_CALL = Function(_MIXIN, "generate", "")  # Every argument is passed on unread.
SAMPLE = Function(
    _MIXIN,
    "_sample",
    "self, input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, **model_kwargs",
)
GENERATE: Terms = (
    SAMPLE,
    Attributes(_MIXIN, "generate prepare_inputs_for_generation _update_model_kwargs_for_generation"),
    Attributes("transformers", "LogitsProcessorList StoppingCriteriaList"),
    Attributes("transformers:GenerationConfig", "output_scores output_logits do_sample is_assistant"),
    Attributes("transformers:TemperatureLogitsWarper", "temperature"),
    Attributes("transformers:TopKLogitsWarper", "top_k filter_value"),
    Attributes("transformers:TopPLogitsWarper", "top_p filter_value min_tokens_to_keep"),
    Attributes("transformers:MinPLogitsWarper", "min_p filter_value min_tokens_to_keep"),
    Attributes("transformers:SequenceBiasLogitsProcessor", "sequence_bias"),
    Attributes("transformers:EncoderRepetitionPenaltyLogitsProcessor", "encoder_input_ids"),
    Attributes("transformers:SuppressTokensLogitsProcessor", "suppress_tokens"),
    Attributes("transformers:SuppressTokensAtBeginLogitsProcessor", "begin_index begin_suppress_tokens"),
    Attributes("transformers:MinLengthLogitsProcessor", "eos_token_id min_length"),
    Attributes("transformers:MinNewTokensLengthLogitsProcessor", "eos_token_id prompt_length_to_skip min_new_tokens"),
    Attributes("transformers:WhisperTimeStampLogitsProcessor", "timestamp_begin _detect_timestamp_from_logprob"),
)
