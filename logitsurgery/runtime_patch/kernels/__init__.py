"""A rescued head's arithmetic: a plain torch reference, the CPU and CUDA kernels, and the check that they agree."""
