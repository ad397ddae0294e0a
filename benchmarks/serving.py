"""Rescue against vLLM's own head, in one real engine. The two take turns, so the machine's drift falls on both.

The rescued head's time includes finding out what each request needs, which runs its masks and penalties once more.
On a CPU vLLM 0.35 interprets its sampler, so there only the head is timed. Set TESTED_VLLM=0.32 for whole requests.
"""

import statistics
import time
from dataclasses import dataclass
from itertools import cycle

import torch

from benchmarks.common import GRANITE, parser, table, target
from benchmarks.engine import Stopwatch, module_for, replaced, start_engine, without_screens
from logitsurgery.runtime_patch.engines.common.hooks import setting
from logitsurgery.runtime_patch.engines.common.rescue import DEMAND
from logitsurgery.runtime_patch.engines.common.state import state_of
from logitsurgery.runtime_patch.engines.vllm import runner_v1
from logitsurgery.surgery.bench.products import FastestDense
from logitsurgery.surgery.bench.timing import describe, median_ratio, time_in_rounds

PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Erkläre, wie eine Wärmepumpe funktioniert.",
    "A train covers 180 km in 2.5 hours. What is its speed? Show your steps.",
    "Write a short story about a lighthouse keeper.",
    "Расскажи, чем знаменито озеро Байкал.",
    "Draft a polite reply to a customer whose parcel is late.",
    "¿Cómo se prepara una tortilla de patatas?",
)
SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string"}, "answer": {"type": "string"}, "confidence": {"type": "number"}},
    "required": ["topic", "answer", "confidence"],
}
REQUESTS = {
    "greedy": {"temperature": 0},
    "Qwen's defaults": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
    "Gemma's defaults": {"temperature": 1.0, "top_k": 64, "top_p": 0.95},
    "no cut-off": {"temperature": 1.0},
    "JSON schema": {"temperature": 0.7, "json": SCHEMA},
}
BATCHES = (1, 8, 16, 32, 64, 512)


@dataclass(frozen=True)
class Decoded:
    """One generation. Its first step reads the prompts, and is left out of the times."""

    step_seconds: float
    head_seconds: float
    tokens: list


def decode(llm, stopwatch, prompts, options, steps):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    options = dict(options)
    if "json" in options:
        options["structured_outputs"] = StructuredOutputsParams(json=options.pop("json"))
    params = SamplingParams(**options, max_tokens=steps + 1, seed=0, ignore_eos="structured_outputs" not in options)
    engine, tokens, times = llm.llm_engine, {}, []
    for number, prompt in enumerate(prompts):
        chat = [{"role": "user", "content": prompt}]
        ids = llm.get_tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        engine.add_request(str(number), {"prompt_token_ids": ids}, params)
    while engine.has_unfinished_requests():
        was_decoding, start = len(tokens) == len(prompts), time.perf_counter()
        outputs = engine.step()
        seconds = (time.perf_counter() - start, stopwatch.take())
        tokens.update({output.request_id: list(output.outputs[0].token_ids) for output in outputs})
        if was_decoding and len(outputs) == len(prompts):
            times.append(seconds)
    return Decoded(*map(statistics.mean, zip(*times, strict=True)), [tokens[name] for name in sorted(tokens)])


def time_requests(llm, model, stopwatch, batch, rounds, steps):
    """Prints a table, and returns the head's speed-up for each kind of request."""
    rows, speedups = [], {}
    for name, options in REQUESTS.items():
        own, rescued = [], []
        for turn in range(rounds):
            prompts = [PROMPTS[(turn + offset) % len(PROMPTS)] for offset in range(batch)]
            with without_screens(model):
                own.append(decode(llm, stopwatch, prompts, options, steps))
            rescued.append(decode(llm, stopwatch, prompts, options, steps))
        heads = [[one.head_seconds for one in side] for side in (own, rescued)]
        whole = [[one.step_seconds for one in side] for side in (own, rescued)]
        same = sum(
            ours == theirs
            for first, second in zip(own, rescued, strict=True)
            for ours, theirs in zip(first.tokens, second.tokens, strict=True)
        )
        speedups[name] = median_ratio(*heads)
        milliseconds = [f"{1e3 * statistics.median(side):.1f} ms" for side in heads]
        gains = [f"{speedups[name]:.2f}x", f"{median_ratio(heads[0], whole[0]):.0%}", f"{median_ratio(*whole):.2f}x"]
        rows.append([name, *milliseconds, *gains, f"{same} of {rounds * batch}"])
    table([f"{batch} at once", "vLLM's head", "rescue", "head", "its share", "decoding", "same tokens"], rows)
    return speedups


def real_states(llm, model, stopwatch):
    states, compute_logits = [], model.compute_logits

    def keeping(hidden_states):
        logits = compute_logits(hidden_states)
        if logits.numel():  # A postponed call gives none, and comes again.
            states.append(hidden_states.clone())
        return logits

    with replaced(model, "compute_logits", keeping):
        decode(llm, stopwatch, PROMPTS, REQUESTS["no cut-off"], 63)
    return torch.cat(states)[:512]


@torch.inference_mode()
def time_batches(model, rescue, states):
    """The whole contract, on real states. Torch's fastest dense product is timed too, in case vLLM's is a weak one."""
    rows, speedups, fastest = [], {}, FastestDense(rescue.head.rows)
    for batch in BATCHES:
        feeds = [cycle(states.split(batch)) for _ in range(3)]
        shares = []

        def own(feed=feeds[0]):
            with without_screens(model):
                model.compute_logits(next(feed))

        def rescued(feed=feeds[1], shares=shares):
            with setting(DEMAND, rescue.head.contract):
                model.compute_logits(next(feed))
            if rescue.head.rescored is not None:
                shares.append(rescue.head.rescored)

        fastest(states[: min(batch, 32)])
        jobs = {"own": own, "rescue": rescued, "torch": lambda feed=feeds[2]: fastest(next(feed))}
        times = time_in_rounds(jobs, states.device, seconds=4, least=5)
        speedups[batch] = median_ratio(times["own"], times["rescue"])
        milliseconds = [f"{1e3 * statistics.median(times[kind]):.1f} ms" for kind in ("own", "torch", "rescue")]
        share = f"{torch.cat(shares).float().mean() / len(rescue.head.rows):.1%}" if shares else "dense"
        rows.append([batch, *milliseconds, f"{speedups[batch]:.2f}x", share])
    table(["M", "vLLM's head", "torch's fastest", "rescue", "over vLLM's", "rows rescored"], rows)
    return speedups


def main():
    options = parser(__doc__, model=GRANITE)
    options.add_argument("--dtype", default="bfloat16")
    options.add_argument("--steps", type=int, default=16)
    options = options.parse_args()
    llm, runner = start_engine(options.model, dtype=options.dtype)
    model, stopwatch = runner.get_model(), Stopwatch()
    rescue = state_of(model).rescue
    print(f"{type(model).__name__} on {describe(torch.device('cpu'))} has {rescue.head.describe()}")
    stopwatch.watch(model, "compute_logits")
    stopwatch.watch(module_for(runner), "demand_of")

    by_batch = time_batches(model, rescue, real_states(llm, model, stopwatch))
    target("the contract for one state", by_batch[1], 3.5, at_least=True)
    target("the contract for eight states", by_batch[8], 2, at_least=True)
    target("the worst batch size", min(by_batch.values()), 0.95, at_least=True)
    if module_for(runner) is not runner_v1:
        return
    one = time_requests(llm, model, stopwatch, 1, 5, options.steps)
    eight = time_requests(llm, model, stopwatch, 8, 2, options.steps)
    for name in ("greedy", "Qwen's defaults", "Gemma's defaults"):
        target(f"{name} for one sequence", one[name], 2.5, at_least=True)
    target("the worst request", min(*one.values(), *eight.values()), 0.95, at_least=True)


if __name__ == "__main__":
    main()
