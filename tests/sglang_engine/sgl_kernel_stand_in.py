"""Installed as `sgl_kernel`, whose wheels need CUDA. SGLang can import any name from it; calling one raises."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is a native kernel, which this environment lacks.")

    return kernel
