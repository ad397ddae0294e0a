"""Installed as `sgl_kernel`, whose wheels need CUDA. SGLang can import any name from it; calling one raises."""

import runpy

import torch

# SGLang's own Gemma 4 looks these up as it is imported. Without them it gives way to the Transformers backend.
_OPERATORS = torch.library.Library("sgl_kernel", "FRAGMENT")
for _name in ("qkv_rmsnorm", "rmsnorm_residual_scalar", "dual_rmsnorm_residual_scalar", "routing_post_topk"):
    _OPERATORS.define(f"gemma_{_name}_cpu() -> ()")
_OPERATORS.define("gemma4_fused_routing_cpu() -> ()")


def _murmur_hash(seeds, positions, columns):
    """The noise of seeded requests comes from SGLang's own kernel for GPUs, in Triton's interpreter."""
    import triton
    from sglang.kernels.ops.sampling import murmur_hash

    hashes = torch.empty((len(seeds), len(columns)), dtype=torch.uint32)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        kernel = runpy.run_path(murmur_hash.__file__)["murmur_hash32_kernel"]
        kernel[len(seeds), triton.cdiv(len(columns), 1024)](seeds, positions, columns, hashes, *hashes.shape, 1024)
    return hashes


_OPERATORS.define("murmur_hash32_cpu(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
_OPERATORS.impl("murmur_hash32_cpu", _murmur_hash, "CPU")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is a native kernel, which this environment lacks.")

    return kernel
