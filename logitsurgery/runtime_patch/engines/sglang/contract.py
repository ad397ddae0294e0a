"""Everything in SGLang that this package wraps, calls or reads. Each group is checked before it is first relied on."""

from logitsurgery.runtime_patch.engines.common.contract import Attributes, Engine, Function, Terms

SGLANG = Engine(
    "SGLang",
    "sglang",
    tested=((1, 0),),
    libraries=("sgl_kernel", "sgl_kernel_npu", "torch_npu", "flashinfer", "aiter", "xgrammar", "msgspec"),
)

_LOADERS = "sglang.srt.model_loader.loader"
_EMBEDDINGS = "sglang.srt.layers.vocab_parallel_embedding"
_HEAD = f"{_EMBEDDINGS}:ParallelLMHead"
_PROCESSORS = "sglang.srt.layers.logits_processor"
_PROCESSOR = f"{_PROCESSORS}:LogitsProcessor"
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_UPDATERS = "sglang.srt.model_executor.model_runner_components.weight_updater"
_CONFIG = "sglang.srt.configs.model_config:ModelConfig"
_CONTEXT = "sglang.srt.runtime_context"

# Used to load any model, and by the layers that compute its logits.

CHECK_CONFIG = Function(_CONFIG, "__init__", "")  # Wrapped only if `LOADING` fails its check.
LOAD_MODEL = Function(f"{_LOADERS}:DefaultModelLoader", "load_model", "self, *, model_config, device_config")
LOAD_DUMMY_MODEL = Function(f"{_LOADERS}:DummyModelLoader", "load_model", "self, *, model_config, device_config")
INITIALIZE_MODEL = Function(_LOADERS, "_initialize_model", "model_config, load_config, quant_config")
LOAD_RUNNERS_MODEL = Function(_RUNNER, "load_model", "self")
BUILD_HEAD = Function(
    _HEAD,
    "__init__",
    "self, num_embeddings, embedding_dim, *, bias, params_dtype, org_num_embeddings, padding_size, quant_config, "
    "prefix, enable_tp, use_attn_tp_group, use_presharded_weights, tp_group",
)
UPDATE_OBSTACLE = Function(_UPDATERS, "_unsupported_derived_weight_cache_error", "model")
GET_LOGITS = Function(
    _PROCESSOR, "_get_logits", "self, hidden_states, lm_head, logits_metadata, embedding_bias, use_logits_buffer"
)
COMPUTE_LM_HEAD = Function(_PROCESSOR, "_compute_lm_head", "self, hidden_states, lm_head, embedding_bias, *, out")
LOADING: Terms = (
    *(LOAD_MODEL, LOAD_DUMMY_MODEL, INITIALIZE_MODEL, LOAD_RUNNERS_MODEL, BUILD_HEAD, UPDATE_OBSTACLE),
    *(GET_LOGITS, COMPUTE_LM_HEAD),
    Function("sglang.srt.plugins.hook_registry:HookRegistry", "register", "target, hook, hook_type, *, source"),
    Attributes("sglang.srt.plugins.hook_registry:HookType", "AROUND"),
    Attributes(f"{_LOADERS}:BaseModelLoader", "load_config"),
    Attributes("sglang.srt.configs.load_config:LoadConfig", "download_dir load_format"),
    Attributes(_CONFIG, "model_path revision hf_config vocab_size is_generation"),
    Attributes(_RUNNER, "model model_config is_draft_worker"),
    Attributes(_HEAD, "weight_loader quant_method quant_config shard_indices org_vocab_size num_embeddings"),
    Attributes(f"{_EMBEDDINGS}:VocabParallelEmbeddingShardIndices", "org_vocab_start_index org_vocab_end_index"),
    Attributes(_PROCESSOR, "vocab_size valid_vocab_size"),
    Attributes(f"{_PROCESSORS}:LogitsMetadata", "next_token_logits_buffer"),
)

# The server's settings exist only once a scheduler has published them, so these groups are checked as a model loads.

_RISKY_SETTINGS: Terms = (
    Attributes(f"{_CONTEXT}:get_spec()", "speculative_algorithm"),
    Attributes(f"{_CONTEXT}:get_model()", "is_startup_weight_load_overlap"),
    Attributes(f"{_CONTEXT}:get_parallel()", "pp_group tp_group attn_dp_size enable_dp_lm_head lm_head_vp_size"),
    Attributes(f"{_CONTEXT}:get_parallel().pp_group", "is_last_rank"),
    Attributes(f"{_CONTEXT}:get_exec().kernel", "enable_nvidia_megakernel enable_amd_monokernel"),
    Attributes(f"{_CONTEXT}:get_exec().dllm", "dllm_algorithm"),
    Attributes("sglang.srt.beam_search.trie_config", "TRIE_OUTPUT_HEAD_CONFIG_KEY"),
)

# Used for a checkpoint that stores K rows.

PRUNED: Terms = (
    *_RISKY_SETTINGS,
    Attributes(f"{_CONTEXT}:get_lora()", "enable_lora lora_target_modules"),
    Attributes(f"{_CONTEXT}:get_exec().features", "enable_custom_logit_processor"),
    Attributes("sglang.srt.environ:envs", "SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION"),
)
NVFP4: Terms = (
    Attributes(
        "sglang.srt.layers.quantization.compressed_tensors.schemes.compressed_tensors_w4a16_nvfp4",
        "_Nvfp4MarlinQuantConfig",
    ),
)

# The routes by which weights can change.

DISPATCH = Function("sglang.srt.utils.common:TypeBasedDispatcher", "__call__", "self, obj")
FORWARD = Function(_RUNNER, "forward", "self, forward_batch, skip_attn_backend_init, pp_proxy_tensors")
_UPDATER = f"{_UPDATERS}:WeightUpdater"
WRITERS = (
    Function(
        _UPDATER, "update_weights_from_disk", "self, model_path, load_format, weight_name_filter, recapture_cuda_graph"
    ),
    Function(_UPDATER, "update_weights_from_tensor", "self, named_tensors, load_format"),
    Function(_UPDATER, "update_weights_from_ipc", "self, recv_req"),
    Function(_UPDATER, "load_weights_from_distributed", "self, named_tensors"),
    Function(_UPDATER, "end_weight_update", "self, *, run_post_load"),
)
UPDATES: Terms = (DISPATCH, FORWARD, *WRITERS)

# Used for a rescued head.

_WORKER = "sglang.srt.managers.tp_worker:TpModelWorker"
_BATCHES = "sglang.srt.model_executor.forward_batch_info"
_PIPELINE = "sglang.srt.sampling.sampling_pipeline"
GENERATE = Function(
    _WORKER,
    "forward_batch_generation",
    "self, batch, forward_batch, pp_proxy_tensors, is_verify, skip_attn_backend_init, *, capture_hidden_mode, "
    "pp_loras, return_iteration_ids, input_ids_from_graph",
)
SAMPLE = Function(_RUNNER, "sample", "self, logits_output, forward_batch, *, uncommitted_output_ids")
APPLY_EDITS = Function(_PIPELINE, "_adjust_before_watermark", "logits, sampling_info, *, observer, rows, grammar_mask")
DRAW = Function(
    "sglang.srt.layers.sampler:Sampler",
    "forward",
    "self, logits_output, sampling_info, return_logprob, top_logprobs_nums, token_ids_logprobs, positions, *, "
    "logprob_logits",
)
RESCUE: Terms = (
    *(GENERATE, SAMPLE, APPLY_EDITS, DRAW, *UPDATES, *_RISKY_SETTINGS),
    Attributes(f"{_CONTEXT}:get_exec().deterministic", "enable_deterministic_inference rl_on_policy_target"),
    Attributes(f"{_CONTEXT}:get_spec()", "speculative_token_map"),
    Attributes(f"{_CONTEXT}:get_parallel().tp_group", "world_size cpu_group"),
    Attributes(_WORKER, "model_runner"),
    Attributes(_RUNNER, "sampling_pipeline sampling_observer forward_observer"),
    Attributes("sglang.srt.model_executor.model_runner:ModelRunnerOutput", "logits_output can_run_graph"),
    Attributes(_PROCESSOR, "logit_scale final_logit_softcapping"),
    Attributes(f"{_PROCESSORS}:LogitsMetadata", "forward_mode logits_in_lm_head_dtype"),
    Attributes(f"{_PROCESSORS}:LogitsProcessorOutput", "next_token_logits"),
    Attributes(f"{_BATCHES}:ForwardMode", "DECODE is_decode is_target_verify"),
    Attributes(
        f"{_BATCHES}:ForwardBatch",
        "forward_mode return_logprob is_prefill_only token_indices_to_pool multi_item_delimiter_indices sampling_info",
    ),
    Attributes(f"{_BATCHES}:ForwardBatch", "positions"),
    Attributes("sglang.srt.managers.schedule_batch:ScheduleBatch", "reqs"),
    Attributes(
        "sglang.srt.managers.req:Req",
        "sampling_params custom_logit_processor return_sampling_mask beam_group return_logprob grammar",
    ),
    Attributes("sglang.srt.sampling.sampling_params:SamplingParams", "temperature top_k top_p min_p"),
    Attributes(f"{_PIPELINE}:SamplingPipeline", "sampler watermark"),
    Attributes("sglang.srt.sampling.sampling_batch_info:SamplingBatchInfo", "vocab_size penalties grammars logit_bias"),
    Attributes("sglang.srt.sampling.sampling_batch_info:SamplingBatchInfo", "sampling_seeds facts"),
    Attributes("sglang.srt.sampling.sampling_batch_info:SamplingFacts", "truncates"),
    Attributes("sglang.srt.sampling.penalties:PenaltyRows", "logit_penalties _logit_penalties"),
    Attributes("sglang.srt.sampling.logit_bias:LogitBiasRows", "rows token_ids"),
    Attributes("sglang.srt.lora.layers:ParallelLMHeadWithLoRA", "apply_lora"),
)

# Used for a drafter with a pruned or a rescued head.

DRAFTERS: Terms = (
    *UPDATES,
    Attributes(
        f"{_CONTEXT}:get_spec()",
        "speculative_algorithm speculative_eagle_topk speculative_use_rejection_sampling speculative_token_map",
    ),
    Attributes(f"{_CONTEXT}:get_model()", "trust_remote_code"),
    Attributes(f"{_CONTEXT}:get_serving()", "tokenizer_path"),
    Attributes("sglang.srt.models.llama_eagle3:LlamaForCausalLMEagle3", "hot_token_id"),
)

_DFLASH = "sglang.srt.speculative.dflash_worker_v2"
DFLASH_EAGER = Function(
    f"{_DFLASH}:DFlashWorkerV2",
    "_greedy_sample_from_vocab_parallel_head",
    "self, *, hidden_states, lm_head, chunk_size",
)
DFLASH_BUILD_SAMPLER = Function(f"{_DFLASH}:DFlashWorkerV2", "_maybe_build_draft_sampler", "self")
DFLASH_IN_GRAPH = Function(
    f"{_DFLASH}:_DflashDraftSampler", "__call__", "self, hidden_states, input_ids, req_pool_indices"
)
DFLASH: Terms = (
    *(DFLASH_EAGER, DFLASH_BUILD_SAMPLER, DFLASH_IN_GRAPH),
    Attributes(f"{_DFLASH}:DFlashWorkerV2", "draft_model _sampling_lm_head"),
    Attributes(f"{_DFLASH}:_DflashDraftSampler", "block_size out"),
    Attributes(_HEAD, "tp_size"),
    Attributes(f"{_EMBEDDINGS}:VocabParallelEmbeddingShardIndices", "num_added_elements"),
    Attributes(f"{_CONTEXT}:get_parallel().tp_group", "all_gather"),
)
