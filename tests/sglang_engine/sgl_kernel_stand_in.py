"""Installed as `sgl_kernel`, whose wheels need CUDA. SGLang can import any name from it; calling one raises."""

import torch

# SGLang's own Gemma 4 looks these up as it is imported. Without them it gives way to the Transformers backend.
_OPERATORS = torch.library.Library("sgl_kernel", "FRAGMENT")
for _name in ("qkv_rmsnorm", "rmsnorm_residual_scalar", "dual_rmsnorm_residual_scalar", "routing_post_topk"):
    _OPERATORS.define(f"gemma_{_name}_cpu() -> ()")
_OPERATORS.define("gemma4_fused_routing_cpu() -> ()")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is a native kernel, which this environment lacks.")

    return kernel
