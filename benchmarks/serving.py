"""Rescue against vLLM's own head, in one real engine. The two take turns, so the machine's drift falls on both.

A step's *ending* is its head and its sampler, with the masks and penalties, and with rescue's reading of the requests.
On a CPU vLLM 0.36 interprets its sampler, so there only the head is timed. Set TESTED_VLLM=0.32 for whole requests.
"""

import statistics
import time
from itertools import cycle

import torch

from benchmarks.common import GRANITE, Decoded, compare_requests, parser, table, target
from benchmarks.engine import Stopwatch, module_for, replaced, start_engine, without_screens
from logitsurgery.runtime_patch.engines.common.hooks import setting
from logitsurgery.runtime_patch.engines.common.rescue import PLAN
from logitsurgery.runtime_patch.engines.common.state import state_of
from logitsurgery.runtime_patch.engines.vllm import runner_v1
from logitsurgery.runtime_patch.kernels.sampling import Sampling
from logitsurgery.surgery.bench.contenders import drawing_plan
from logitsurgery.surgery.bench.products import FastestDense
from logitsurgery.surgery.bench.timing import describe, median_ratio, time_in_rounds
from tests.real_requests import PROMPTS, SAMPLED

SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string"}, "answer": {"type": "string"}, "confidence": {"type": "number"}},
    "required": ["topic", "answer", "confidence"],
}
REQUESTS = {
    "greedy": {"temperature": 0},
    **SAMPLED,
    "JSON schema": {"temperature": 0.7, "json": SCHEMA},
}
BATCHES = (1, 8, 16, 32, 64, 512)


def decode(llm, stopwatch, prompts, options, steps, seed=0):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    options = dict(options)
    if "json" in options:
        options["structured_outputs"] = StructuredOutputsParams(json=options.pop("json"))
    options.update(max_tokens=steps + 1, ignore_eos="structured_outputs" not in options)
    engine, tokens, times = llm.llm_engine, {}, []
    for number, prompt in enumerate(prompts):
        chat = [{"role": "user", "content": prompt}]
        ids = llm.get_tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        engine.add_request(str(number), {"prompt_token_ids": ids}, SamplingParams(**options, seed=seed * 100 + number))
    while engine.has_unfinished_requests():
        was_decoding, start = len(tokens) == len(prompts), time.perf_counter()
        outputs = engine.step()
        seconds = (time.perf_counter() - start, stopwatch.take())
        tokens.update({output.request_id: list(output.outputs[0].token_ids) for output in outputs})
        if was_decoding and len(outputs) == len(prompts):
            times.append(seconds)
    return Decoded(*map(statistics.mean, zip(*times, strict=True)), [tokens[name] for name in sorted(tokens)])


def time_requests(llm, model, stopwatch, batch, rounds, steps):
    def decode_both(name, turn):
        prompts = [PROMPTS[(turn + offset) % len(PROMPTS)] for offset in range(batch)]
        with without_screens(model):
            own = decode(llm, stopwatch, prompts, REQUESTS[name], steps, turn)
        return own, decode(llm, stopwatch, prompts, REQUESTS[name], steps, turn)

    compare_requests(decode_both, REQUESTS, batch, rounds)


def real_states(llm, model, stopwatch):
    states, compute_logits = [], model.compute_logits

    def keeping(hidden_states):
        logits = compute_logits(hidden_states)
        if logits.ndim == 2:  # A postponed call gives a stand-in, and comes again.
            states.append(hidden_states.clone())
        return logits

    with replaced(model, "compute_logits", keeping):
        decode(llm, stopwatch, PROMPTS, REQUESTS["no cut-off"], 63)
    return torch.cat(states)[:512]


@torch.inference_mode()
def time_batches(model, rescue, states):
    """A sampled draw against vLLM's dense product alone, and against torch's fastest, in case vLLM's is a weak one."""
    rows, speedups, fastest = [], {}, FastestDense(rescue.head.rows)
    for batch in BATCHES:
        feeds = [cycle(states.split(batch)) for _ in range(3)]
        shares = []

        def own(feed=feeds[0]):
            with without_screens(model):
                model.compute_logits(next(feed))

        def rescued(feed=feeds[1], shares=shares, batch=batch):
            with setting(PLAN, drawing_plan(Sampling(), batch, states.device)):
                model.compute_logits(next(feed))
            if rescue.head.rescored is not None:
                shares.append(rescue.head.rescored)

        fastest(states[: min(batch, 32)])
        jobs = {"own": own, "rescue": rescued, "torch": lambda feed=feeds[2]: fastest(next(feed))}
        times = time_in_rounds(jobs, states.device, seconds=4, least=5)
        speedups[batch] = median_ratio(times["own"], times["rescue"])
        milliseconds = [f"{1e3 * statistics.median(times[kind]):.1f} ms" for kind in ("own", "torch", "rescue")]
        share = f"{torch.cat(shares).float().mean() / len(rescue.head.rows):.2%}" if shares else "dense"
        rows.append([batch, *milliseconds, f"{speedups[batch]:.2f}x", share])
    table(["M", "vLLM's head", "torch's fastest", "rescue", "over vLLM's", "rows rescored"], rows)
    return speedups


def main():
    options = parser(__doc__, model=GRANITE)
    options.add_argument("--dtype", default="bfloat16")
    options.add_argument("--steps", type=int, default=24)
    options = options.parse_args()
    llm, runner = start_engine(options.model, dtype=options.dtype)
    model, stopwatch = runner.get_model(), Stopwatch()
    rescue = state_of(model).rescue
    print(f"{type(model).__name__} on {describe(torch.device('cpu'))} has {rescue.head.describe()}")
    stopwatch.watch(model, "compute_logits")
    stopwatch.watch(module_for(runner), "plan_of")

    by_batch = time_batches(model, rescue, real_states(llm, model, stopwatch))
    target("a draw for one state", by_batch[1], 3.5, at_least=True)
    target("a draw for eight states", by_batch[8], 2, at_least=True)
    target("the worst batch size", min(by_batch.values()), 0.95, at_least=True)
    if module_for(runner) is not runner_v1:
        return
    stopwatch.watch(runner, "_sample")
    time_requests(llm, model, stopwatch, 1, 8, options.steps)
    time_requests(llm, model, stopwatch, 8, 3, options.steps)


if __name__ == "__main__":
    main()
