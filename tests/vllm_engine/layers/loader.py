"""vLLM's real config, loader and layers in this process, with no engine round them. Runs on both wheels."""

import gc
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model

from tests.vllm_engine import oracle
from tests.vllm_engine.engine import SETTINGS

# On a CPU with bf16 instructions, the official wheel would ask for CPU kernels that only a CPU build has.
_WITHOUT_BF16_KERNELS = patch("torch.cpu._is_avx512_bf16_supported", return_value=False)


def configure(model, **settings):
    arguments = EngineArgs(model=str(model), **{**SETTINGS, "language_model_only": True, **settings})
    with patch("vllm.triton_utils.HAS_TRITON", True):  # the official wheel insists on it, for kernels not used here
        return arguments.create_engine_config()


@contextmanager
def loading(config):
    gc.freeze()  # the loader collects twice, which takes longer than the loading
    with set_current_vllm_config(config), patch("torch.accelerator.empty_cache"), _WITHOUT_BF16_KERNELS:
        _join_groups()
        yield


def build(config):
    with loading(config):
        return get_model(vllm_config=config)


def _join_groups():
    if not distributed.model_parallel_is_initialized():
        distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        distributed.initialize_model_parallel()


def load(model, **settings):
    return build(configure(model, **settings))


def head_of(model):
    return next(module for name, module in model.named_modules() if name.endswith("lm_head"))


@torch.inference_mode()
def check_head(model, source, kind, **options):
    hidden, expected = oracle.head_io(source)
    if kind != "rescued":
        return oracle.check_logits(model.compute_logits(hidden), expected, kind, **options)
    oracle.check_contract(model.compute_logits(hidden), expected)
    assert screen_of(model).rescored is not None


def screen_of(model):
    return next(module for module in model.modules() if hasattr(module, "logitsurgery_rescue")).logitsurgery_rescue.head
