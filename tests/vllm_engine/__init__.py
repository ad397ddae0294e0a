"""Tests in real vLLM. Importing this package keeps every engine that they start small and on loopback."""

import os

# `install.sh` builds an environment that imports either release. On a CPU, 0.32 uses its V1 model runner.
RELEASE = os.environ.get("TESTED_VLLM", "0.36")
IS_OLD = RELEASE == "0.32"
WORKER_EXTENSION = "tests.vllm_engine.worker.Inspection"

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_CPU_KVCACHE_SPACE="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    # On heads as small as the tests', the screen would lose the timing at load, and never be used.
    LOGITSURGERY_MAX_STATES="32",
)
# Tiny models gain nothing from more threads, or from an engine in a process of its own.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
