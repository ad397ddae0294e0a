"""The rescued head alone, on a model's real states, against the fastest dense product and the memory's bandwidth.

Every call meets cold caches, as it does after a model's body. `--against CHECKOUT` also times the greedy head of
another checkout, whose kernel must have been built.
"""

import ctypes
import itertools
import os
import statistics
import sys
import time
from unittest import mock

import torch

from benchmarks.common import GRANITE, parser, scratch, split_corpora, table, target
from logitsurgery.runtime_patch.kernels import cpu
from logitsurgery.runtime_patch.kernels.sampling import GREEDY, Sampling
from logitsurgery.surgery.bench.contenders import build_contenders, screened_tokens
from logitsurgery.surgery.bench.timing import describe, median_ratio
from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT, Corpus
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.verify.scores import run_body

AIMS = {1: (10, 1.6), 8: (5, 2), 64: (3, 2)}  # Over the dense product, and over the other checkout.
REQUESTS = {"greedy": GREEDY, "sampled": Sampling(), "top_p": Sampling(0.7, top_p=0.9)}


def real_states(model, corpora, count):
    """The head's bf16 rows, its transform, and shuffled states from every kind of unseen text."""
    checkpoint = open_checkpoint(model)
    vocabulary, runner = load_vocabulary(checkpoint), Runner(checkpoint, Placement.choose(dtype="float32"))
    with scratch() as folder:
        unseen = split_corpora(corpora, folder)[1].values()
        windows = Corpus(list(unseen), vocabulary).windows(count, CONTEXT)
    states = run_body(runner, windows, "Running the model")
    order = torch.randperm(len(states), generator=torch.Generator().manual_seed(0))
    return (
        runner.model.get_output_embeddings().weight.detach().bfloat16(),
        runner.head.transform,
        states[order].bfloat16(),
    )


def heads_of(checkout, weight, transform):
    """The timed heads of another checkout. Its modules are imported beside ours, under the same names."""
    ours = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("logitsurgery")}
    sys.path.insert(0, checkout)
    try:
        from logitsurgery.surgery.bench import contenders

        assert contenders.__file__.startswith(os.path.abspath(checkout))
        return contenders.build_contenders(weight, (0,), transform).heads
    finally:
        sys.path.pop(0)
        sys.modules.update(ours)


def time_cold(jobs, states, batch, seconds, memory):
    """Each job's times, and those of the passes over `memory` that empty the caches between jobs."""
    times, end = {name: [] for name in (*jobs, "memory")}, time.perf_counter() + seconds
    for some in itertools.cycle(states[: len(states) // batch * batch].split(batch)):
        for name, job in jobs.items():
            start = time.perf_counter()
            memory.sum()
            middle = time.perf_counter()
            job(some)
            times[name].append(time.perf_counter() - middle)
            times["memory"].append(middle - start)
        if time.perf_counter() > end:
            return {name: taken[1:] for name, taken in times.items()}


def parallel_seconds(job, states, seconds, memory):
    """For one state, the median time in stages that run on all threads, and that of the whole step."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 5)
    real, steps = signature(cpu._parallel_for()), []

    @signature
    def timed(begin, end, *others):
        start = time.perf_counter()
        failed = real(begin, end, *others)
        steps[-1] += (time.perf_counter() - start) * (end - begin > 1)
        return failed

    with mock.patch.object(cpu, "_parallel_for", lambda: ctypes.cast(timed, ctypes.c_void_p).value):
        times = time_cold({"step": lambda some: steps.append(0) or job(some)}, states, 1, seconds, memory)
    return statistics.median(steps), statistics.median(times["step"])


@torch.inference_mode()
def main():
    options = parser(__doc__, corpora=True, model=GRANITE)
    options.add_argument("--against")
    options.add_argument("--seconds", type=float, default=20)
    options = options.parse_args()
    os.environ["LOGITSURGERY_MAX_STATES"] = str(max(AIMS))
    weight, transform, states = real_states(options.model, options.corpora, 1536)
    contenders = build_contenders(weight, (0,), transform)
    head, memory = contenders.rescue.head, torch.ones(1 << 26)
    jobs = {"dense": contenders.dense}
    jobs |= {name: lambda some, one=one: screened_tokens(head, one, some) for name, one in REQUESTS.items()}
    if options.against:
        jobs["other"] = heads_of(options.against, weight, transform)["rescue, greedy"]
    print(describe(weight.device), head.kernel_names)
    times = {batch: time_cold(jobs, states, batch, options.seconds, memory) for batch in AIMS}
    rows = [
        [
            name,
            *(
                f"{1e3 * statistics.median(at[name]):.2f} ms, {median_ratio(at['dense'], at[name]):.1f}x"
                for at in times.values()
            ),
        ]
        for name in jobs
    ]
    table(["", *(f"M = {batch}, against {contenders.dense.name_for(states[:batch])}" for batch in AIMS)], rows)
    for batch, (over_dense, over_other) in AIMS.items():
        at = times[batch]
        for name in ("greedy", "sampled"):
            target(f"{name} at M = {batch}", median_ratio(at["dense"], at[name]), over_dense, at_least=True)
        if options.against:
            target(f"over the other at M = {batch}", median_ratio(at["other"], at["greedy"]), over_other, at_least=True)
    screen, bandwidth = head.options[0].screen, memory.nbytes / statistics.median(times[1]["memory"])
    read = screen.nbytes - screen.packed[-1].nbytes
    share = read / statistics.median(times[1]["greedy"]) / bandwidth
    target(f"the first plane's share of {bandwidth / 1e9:.1f} GB/s", share, 0.8, at_least=True)
    parallel, whole = parallel_seconds(jobs["greedy"], states, options.seconds / 4, memory)
    print(f"For one state, {1e3 * (whole - parallel):.2f} ms of {1e3 * whole:.2f} ms run on one thread.")
    for cores in (16, 64):  # Amdahl's law. The dense product is taken to scale perfectly.
        share = torch.get_num_threads() / cores
        gain = share * statistics.median(times[1]["dense"]) / (whole - parallel + share * parallel)
        print(f"On {cores} cores, that would leave a gain of {gain:.1f}x.")


if __name__ == "__main__":
    main()
