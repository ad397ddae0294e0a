"""A Qwen3 whose embedding is whole on each rank, as `VLLM_REPLICATE_EMBED=1` makes DeepSeek V3.2's on a GPU."""

from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM


class WholeEmbeddingQwen(Qwen3ForCausalLM):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.model.embed_tokens = VocabParallelEmbedding(
            self.config.vocab_size, self.config.hidden_size, disable_tp=True
        )
