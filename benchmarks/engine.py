"""What the benchmarks in real vLLM share. They run in the environment that `make test-vllm` builds."""

import os
import time
from contextlib import ExitStack, contextmanager

from logitsurgery.runtime_patch.engines.common.state import state_of
from logitsurgery.runtime_patch.engines.vllm import runner_v1, runner_v2
from logitsurgery.runtime_patch.engines.vllm.contract import VLLM
from tests import triton_interpreter

# A stopwatch round the head would otherwise count as foreign code, and make every step dense.
vars(VLLM)["packages"] = VLLM.packages | {"benchmarks", "__main__"}


def start_engine(model, **settings):
    """A rescued engine in this process, so that its head can be timed, and swapped between rounds."""
    quiet = {"NO_USAGE_STATS": "1", "HOST_IP": "127.0.0.1", "CPU_KVCACHE_SPACE": "2", "LOGGING_LEVEL": "WARNING"}
    os.environ.update({f"VLLM_{key}": value for key, value in quiet.items()})
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", LOGITSURGERY_RESCUE="1")
    from vllm import LLM

    if os.environ.get("TRITON_INTERPRET"):
        triton_interpreter.install()
    defaults = {"enforce_eager": True, "max_model_len": 512, "max_num_seqs": 8, "max_num_batched_tokens": 1024}
    llm = LLM(model, distributed_executor_backend="uni", **defaults | settings)
    return llm, llm.collective_rpc(lambda worker: worker.model_runner)[0]


def module_for(runner):
    """Our module for this model runner."""
    return runner_v2 if hasattr(runner, "req_states") else runner_v1


@contextmanager
def without_screens(*models):
    """The models serve on their own heads, and no request is read."""
    with ExitStack() as stack:
        for state in map(state_of, models):
            stack.enter_context(replaced(state.rescue, "head", None))
            if state.planner:
                stack.enter_context(replaced(state.planner, "largest_batch", 0))
        yield


@contextmanager
def replaced(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class Stopwatch:
    """Adds up the time that is spent in some functions."""

    def __init__(self):
        self.seconds = 0.0

    def watch(self, owner, name):
        function = getattr(owner, name)

        def timed(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds += time.perf_counter() - start
            return result

        setattr(owner, name, timed)

    def take(self):
        seconds, self.seconds = self.seconds, 0.0
        return seconds
