"""vLLM's real config, loader and layers in this process, with no engine round them."""

import gc
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model

from logitsurgery.runtime_patch.engines.common.hooks import setting
from logitsurgery.runtime_patch.engines.common.rescue import PLAN
from tests.screens import top_plan
from tests.vllm_engine import oracle
from tests.vllm_engine.engine import SETTINGS, class_for
from tests.vllm_engine.worker import rescue_of

# The experts never run here, and the CPU kernels repack them only in bf16.
_WITHOUT_REPACKED_EXPERTS = patch(
    "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method"
    ".UnquantizedFusedMoEMethod.process_weights_after_loading"
)


def configure(model, **settings):
    arguments = EngineArgs(model=str(model), **{**SETTINGS, "language_model_only": True, **settings})
    return arguments.create_engine_config()


@contextmanager
def loading(config):
    gc.freeze()  # the loader collects twice, which takes longer than the loading
    keeping_memory = patch("torch.accelerator.empty_cache")
    with set_current_vllm_config(config), keeping_memory, _WITHOUT_REPACKED_EXPERTS:
        _join_groups()
        yield


def build(config):
    with loading(config):
        return get_model(vllm_config=config)


def _join_groups():
    if not distributed.model_parallel_is_initialized():
        distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        distributed.initialize_model_parallel()


def load(folder, served_by=None, **settings):
    model = build(configure(folder, **settings))
    assert type(model).__name__ == (served_by or class_for(folder, **settings)), type(model)
    return model


def head_of(model):
    return next(module for name, module in model.named_modules() if name.endswith("lm_head"))


@torch.inference_mode()
def check_head(model, source, kind, **options):
    hidden, expected = oracle.head_io(source)
    if kind != "rescued":
        return oracle.check_logits(model.compute_logits(hidden), expected, kind, **options)
    oracle.check_contract(screened(model, hidden), expected)
    oracle.check_logits(model.compute_logits(hidden), expected, kind)  # A call that says nothing of its use is dense.


def screened(model, hidden):
    with setting(PLAN, top_plan()):
        logits = model.compute_logits(hidden)
    assert screen_of(model).rescored is not None
    return logits


def screen_of(model):
    """A drafter's screen is found on the head that it shares."""
    return next(filter(None, map(rescue_of, model.modules()))).head
