"""Everything in vLLM that this package wraps, calls or reads. Each group is checked before it is first relied on."""

from logitsurgery.runtime_patch.engines.common.contract import Attributes, Engine, Function, Terms

VLLM = Engine("vLLM", "vllm", tested=((0, 32), (0, 36)), libraries=("flashinfer", "aiter", "xgrammar", "cachetools"))
_NEW, _OLD = (0, 35), (0, 32)

_LAYERS = "vllm.model_executor.layers"
_HEAD = f"{_LAYERS}.vocab_parallel_embedding:ParallelLMHead"
_PROCESSOR = f"{_LAYERS}.logits_processor:LogitsProcessor"
_LOADERS = "vllm.model_executor.model_loader"
_LOADER = f"{_LOADERS}.base_loader:BaseModelLoader"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_PARAMS = "vllm.sampling_params:SamplingParams"

# Used to load any model, and by the layers that compute its logits.

CHECK_CONFIG = Function("vllm.config:ModelConfig", "__post_init__", "")  # Wrapped only if `LOADING` fails.
# The hook reads only this function's result, so any parameters will do.
CREATE_ENGINE_CONFIG = Function("vllm.engine.arg_utils:EngineArgs", "create_engine_config", "")
LOAD_MODEL = Function(_LOADER, "load_model", "self, vllm_config, model_config, prefix")
CREATE_MODEL = Function(_LOADER, "create_model", "self, vllm_config, model_config, prefix")
_HEAD_PARAMETERS = (
    "self, num_embeddings, embedding_dim, bias, params_dtype, org_num_embeddings, padding_size, quant_config, prefix, "
    "*, disable_tp"
)
BUILD_HEAD = Function(_HEAD, "__init__", f"{_HEAD_PARAMETERS} | {_HEAD_PARAMETERS}, quant_method")
TIE_WEIGHTS = Function(_HEAD, "tie_weights", "self, embed_tokens")
APPLY_HEAD = Function(_PROCESSOR, "_apply_head", "self, lm_head, hidden_states, embedding_bias")
FORWARD = Function(_PROCESSOR, "forward", "self, lm_head, hidden_states, embedding_bias, skip_gather")
GET_LOGITS = Function(_PROCESSOR, "_get_logits", "self, hidden_states, lm_head, embedding_bias, skip_gather")
GET_TOP_TOKENS = Function(_PROCESSOR, "get_top_tokens", "self, lm_head, hidden_states, embedding_bias")
GET_TOP_K_TOKENS = Function(
    _PROCESSOR, "get_top_k_tokens", "self, lm_head, hidden_states, k, embedding_bias, *, return_log_probs"
)
VERIFY_REQUEST = Function(
    _PARAMS, "verify", "self, model_config, speculative_config, structured_outputs_config, tokenizer"
)
LOADING: Terms = (
    *(LOAD_MODEL, CREATE_MODEL, BUILD_HEAD, TIE_WEIGHTS, VERIFY_REQUEST),
    *(APPLY_HEAD, FORWARD, GET_LOGITS, GET_TOP_TOKENS, GET_TOP_K_TOKENS),
    Attributes(_LOADER, "load_config"),
    Attributes("vllm.engine.arg_utils:EngineArgs", "create_engine_config"),
    Attributes(_HEAD, "weight_loader quant_method shard_indices embedding_dim num_embeddings_per_partition"),
    Attributes(
        f"{_LAYERS}.vocab_parallel_embedding:VocabParallelEmbeddingShardIndices",
        "org_vocab_start_index org_vocab_end_index",
    ),
    Attributes(_PROCESSOR, "logits_as_input org_vocab_size scale soft_cap"),
    Attributes(_PARAMS, "allowed_token_ids"),
    Attributes("vllm.model_executor.models.interfaces_base:VllmModelForTextGeneration", "compute_logits"),
    Attributes("vllm.config", "get_current_vllm_config_or_none"),
    Attributes("vllm.config:VllmConfig", "model_config quant_config load_config speculative_config"),
    Attributes("vllm.config:ModelConfig", "model revision hf_token hf_config dtype runner_type"),
    Attributes("vllm.config:ModelConfig", "get_vocab_size get_hidden_size"),
    Attributes("vllm.config:LoadConfig", "download_dir load_format"),
    Attributes("vllm.config:SpeculativeConfig", "method"),
    Attributes("vllm.distributed", "get_pp_group"),
    Attributes("vllm.distributed.parallel_state:GroupCoordinator", "is_last_rank"),
)

# Used for a checkpoint that stores K rows.

RELOAD_WEIGHTS = Function(
    _WORKER, "reload_weights", "self, weights_iterator, weights_path, is_checkpoint_format | self, *args, **kwargs"
)
START_WEIGHT_UPDATE = Function(_WORKER, "start_weight_update", "self")
_RISKY_SETTINGS: Terms = (
    Attributes("vllm.config:VllmConfig", "parallel_config kernel_config lora_config"),
    Attributes("vllm.config:ParallelConfig", "enable_batch_sharded_sampling"),
    Attributes("vllm.config:KernelConfig", "monokernel", since=_NEW),
)
PRUNED: Terms = (
    *(RELOAD_WEIGHTS, START_WEIGHT_UPDATE, *_RISKY_SETTINGS),
    Attributes(_WORKER, "get_model model_config"),
    Attributes("vllm.config:ModelConfig", "convert_type logits_processors"),
    Attributes("vllm.config:SpeculativeConfig", "draft_lm_head_quantization", since=_NEW),
    Attributes("vllm.config:LoRAConfig", "target_modules"),
    Attributes("vllm.config:LoRAConfig", "enable_embedding_modules", since=_NEW),
    Attributes("vllm.model_executor.models.interfaces:SupportsLoRA", "embedding_modules"),
    Attributes("vllm.exceptions", "VLLMValidationError"),
)

# The routes by which weights can change.

RUN_METHOD = Function("vllm.v1.serial_utils", "run_method", "obj, method, args, kwargs")
EXECUTE_RPC = Function("vllm.v1.executor.multiproc_executor:WorkerProc", "_execute_worker_rpc", "self, rpc_request")
ADD_REQUEST_IN_PROCESS = Function("vllm.v1.engine.core_client:InprocClient", "add_request", "self, request")
WORKER_STEP = Function(_WORKER, "execute_model", "self, scheduler_output")
WRITERS = (
    RELOAD_WEIGHTS,
    Function(_WORKER, "update_weights", "self, update_info"),
    Function(_WORKER, "finish_weight_update", "self"),
    Function(_WORKER, "reset_weights", "self"),
    Function(_WORKER, "apply_model", "self, fn"),
    Function(_WORKER, "wake_up", "self, tags"),
)
UPDATES: Terms = (
    *(RUN_METHOD, EXECUTE_RPC, ADD_REQUEST_IN_PROCESS, WORKER_STEP, *WRITERS),
    Attributes("vllm.v1.core.sched.output:SchedulerOutput", "total_num_scheduled_tokens"),
    Attributes("vllm.v1.engine.core_client:InprocClient", "engine_core"),
    Attributes("vllm.v1.engine.core:EngineCore", "scheduler"),
    Attributes("vllm.v1.core.sched.interface:SchedulerInterface", "has_unfinished_requests"),
)

# Used for a rescued head, with either model runner.

RESCUE: Terms = (
    *UPDATES,
    *_RISKY_SETTINGS,
    Attributes("vllm.envs", "VLLM_BATCH_INVARIANT VLLM_COMPUTE_NANS_IN_LOGITS"),
    Attributes("vllm.config:VllmConfig", "use_v2_model_runner", until=_OLD),
    Attributes("vllm.config:ParallelConfig", "worker_cls tensor_parallel_size"),
    Attributes("vllm.config:ModelConfig", "logits_processors return_sampling_mask"),
    Attributes("vllm.config:SpeculativeConfig", "rejection_sample_method"),
    Attributes("vllm.platforms.interface:Platform", "uses_standalone_cpu_model_runner", since=_NEW),
    Attributes("vllm.model_executor.models.transformers.causal:CausalMixin", "opaque_head", since=_NEW),
    Attributes(_PARAMS, "temperature top_k top_p min_p logprobs logit_bias"),
    Attributes("vllm.lora.worker_manager:WorkerLoRAManager", "_adapter_manager"),
    Attributes("vllm.lora.model_manager:LoRAModelManager", "get_adapter lora_index_to_id"),
    Attributes("vllm.lora.lora_model:LoRAModel", "loras"),
    Attributes("vllm.v1.core.sched.output:GrammarOutput", "structured_output_request_ids grammar_bitmask"),
)

_V2 = "vllm.v1.worker.gpu"
_V2_RUNNER = f"{_V2}.model_runner:GPUModelRunner"
V2_SAMPLE = Function(_V2_RUNNER, "sample", "self, hidden_states, input_batch, grammar_output")
V2_ADD_REQUESTS = Function(_V2_RUNNER, "add_requests", "self, scheduler_output")
V2_APPLY_GRAMMAR = Function(
    f"{_V2}.structured_outputs:StructuredOutputsWorker",
    "apply_grammar_bitmask",
    "self, logits, input_batch, grammar_req_ids, grammar_bitmask",
)
V2_DRAW = Function(
    f"{_V2}.sample.sampler:Sampler",
    "sample",
    "self, logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, input_ids, expanded_local_pos, "
    "seq_lens_upper_bound_np, return_logprobs",
)
V2_RUNNER: Terms = (
    *(V2_SAMPLE, V2_ADD_REQUESTS, V2_APPLY_GRAMMAR, V2_DRAW),
    Function(f"{_V2}.sample.logits_processor.interface:LogitsProcessor", "apply", "self, logits, ctx"),
    Function(
        f"{_V2}.sample.sampler",
        "LogitsContext",
        "expanded_idx_mapping, idx_mapping, idx_mapping_np, expanded_local_pos, input_ids, pos, "
        "seq_lens_upper_bound_np",
    ),
    Attributes(_V2_RUNNER, "get_model model_state sampler rejection_sampler structured_outputs_worker req_states"),
    Attributes(_V2_RUNNER, "batch_sharder adaptive_verification lora_config lora_manager vocab_size device"),
    Attributes(_V2_RUNNER, "masked_token_ids", since=_NEW),
    Attributes(f"{_V2}.model_states.interface:ModelState", "compute_sample_logits", since=_NEW),
    Attributes(f"{_V2}.states:RequestState", "req_id_to_index all_token_ids prompt_len"),
    Attributes(f"{_V2}.buffer_utils:UvaBackedTensor", "np gpu"),
    Attributes(f"{_V2}.structured_outputs:StructuredOutputsWorker", "mask_stride"),
    Attributes(f"{_V2}.sample.states:SamplingStates", "seeds any_explicit_seed"),
    Attributes(f"{_V2}.sample.sampler:Sampler", "use_fp64_gumbel use_flashinfer"),
    Attributes(
        f"{_V2}.sample.sampler:Sampler", "logits_processors sampling_states thinking_budget_state return_sampling_mask"
    ),
    Attributes(
        f"{_V2}.input_batch:InputBatch",
        """num_reqs req_ids idx_mapping idx_mapping_np expanded_idx_mapping expanded_local_pos input_ids positions
        logits_indices cu_num_logits cu_num_logits_np seq_lens_cpu_upper_bound num_draft_tokens""",
    ),
    Attributes("vllm.v1.core.sched.output:SchedulerOutput", "scheduled_new_reqs"),
    Attributes("vllm.v1.core.sched.output:NewRequestData", "req_id sampling_params"),
)

_V1 = "vllm.v1.worker.gpu_model_runner"
V1_EXECUTE_MODEL = Function(f"{_V1}:GPUModelRunner", "execute_model", "self, scheduler_output, intermediate_tensors")
V1_SAMPLE_TOKENS = Function(f"{_V1}:GPUModelRunner", "sample_tokens", "self, grammar_output")
V1_SAMPLE = Function(f"{_V1}:GPUModelRunner", "_sample", "self, logits, spec_decode_metadata")
V1_RUNNER: Terms = (
    *(V1_EXECUTE_MODEL, V1_SAMPLE_TOKENS, V1_SAMPLE),
    Function("vllm.v1.outputs", "SamplerOutput", "sampled_token_ids, logprobs_tensors"),
    Function(_V1, "apply_grammar_bitmask", "scheduler_output, grammar_output, input_batch, logits"),
    Function(
        "vllm.v1.sample.sampler:Sampler",
        "apply_logits_processors",
        "self, logits, sampling_metadata, predict_bonus_token",
    ),
    Attributes(f"{_V1}:GPUModelRunner", "get_model model sampler rejection_sampler input_batch requests device"),
    Attributes(f"{_V1}:GPUModelRunner", "execute_model_state broadcast_pp_output lora_config lora_manager"),
    Attributes(f"{_V1}:ExecuteModelState", "logits sample_hidden_states spec_decode_metadata scheduler_output"),
    Attributes("vllm.v1.sample.sampler:Sampler", "topk_topp_sampler use_fp64_gumbel"),
    Attributes("vllm.v1.sample.metadata:SamplingMetadata", "generators prompt_token_ids"),
    Attributes("vllm.v1.outputs:SamplerOutput", "sampled_token_ids"),
    Attributes("vllm.v1.spec_decode.metadata:SpecDecodeMetadata", "num_draft_tokens"),
    Attributes("vllm.v1.sample.logits_processor:LogitsProcessors", "argmax_invariant non_argmax_invariant"),
    Attributes("vllm.v1.worker.gpu_input_batch:CachedRequestState", "sampling_params output_token_ids"),
    Attributes(
        "vllm.v1.worker.gpu_input_batch:InputBatch",
        "req_ids vocab_size logitsprocs sampling_metadata update_async_output_token_ids",
    ),
)

# Used for a drafter with a pruned or a rescued head.

DRAFTERS: Terms = (
    *UPDATES,
    Attributes("vllm.config:SpeculativeConfig", "draft_sample_method"),
    Attributes("vllm.config:SpeculativeConfig", "use_heterogeneous_vocab", until=_OLD),
    Attributes("vllm.config:ModelConfig", "tokenizer tokenizer_revision trust_remote_code"),
    Attributes(_HEAD, "org_vocab_size"),
    Attributes("vllm.model_executor.models.llama_eagle3:Eagle3LlamaForCausalLM", "draft_id_to_target_id"),
    Function(f"{_LAYERS}.vocab_parallel_embedding:UnquantizedEmbeddingMethod", "apply", "self, layer, x, bias"),
    Attributes(f"{_LAYERS}.utils", "dispatch_cpu_unquantized_gemm"),
)
