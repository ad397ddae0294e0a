"""SGLang's real loader, head and logits processor in this process, with no scheduler round them."""

import os
from unittest.mock import patch

from sglang.srt import runtime_context as context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.logits_processor import LogitsMetadata
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_loader import get_model
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from logitsurgery.runtime_patch.engines.common.state import state_of
from logitsurgery.runtime_patch.engines.sglang.load import attach


def start_runtime(model, meeting_file, rank=0, ranks=1):
    with patch.dict(os.environ, SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{meeting_file}"):
        load_plugins()
        arguments = ServerArgs(model_path=str(model), device="cpu", attention_backend="torch_native", tp_size=ranks)
        context.publish(arguments, role="scheduler", ranks=context.SpawnRanks(world_rank=rank, gpu_id=rank))
        bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=0)


def load(path, load_format="auto", dtype="float32", is_drafter=False, **settings):
    """As a model runner loads it."""
    config = ModelConfig(str(path), dtype=dtype, **settings)
    model = get_model(
        model_config=config, load_config=LoadConfig(load_format=load_format), device_config=DeviceConfig("cpu")
    )
    attach(model, config, is_drafter)
    return model


def rescue_of(model):
    """None unless the model has a screen."""
    state = state_of(model)
    return state.rescue if state and state.rescue and state.rescue.head else None


def head_of(model):
    return model.lm_head if hasattr(model, "lm_head") else model.model.embed_tokens


def decode(model, hidden, mode=ForwardMode.DECODE, **metadata):
    return model.logits_processor(None, hidden, head_of(model), LogitsMetadata(mode, **metadata)).next_token_logits
