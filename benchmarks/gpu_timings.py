"""The timed parts of `gpu_report.py`. Each prints Markdown."""

import argparse
import copy
import os
import statistics
from functools import partial
from unittest.mock import patch

import torch
import transformers

from benchmarks.common import table, target
from logitsurgery.runtime_patch.engines.transformers.handle import rescue_with
from logitsurgery.runtime_patch.engines.transformers.rescue import rescue_of
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain
from logitsurgery.runtime_patch.heads.pruned import Scatter
from logitsurgery.runtime_patch.heads.rescued import RescuedHead
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.runtime_patch.kernels.choose import KERNELS, VARIABLE
from logitsurgery.runtime_patch.kernels.reference import wrong_tokens
from logitsurgery.surgery.bench.contenders import SAMPLINGS, drawing_plan, made_up_states, random_weight, spaced_ids
from logitsurgery.surgery.bench.products import FastestDense
from logitsurgery.surgery.bench.timing import median_ratio, time_as_graphs, time_in_rounds

AIMS = {1: 4, 8: 4, 32: 2}  # The speed-up over the dense head that each batch size aims at, on an H100 or H200.


def kernels_for(device):
    return [kernel for kernel in KERNELS.values() if kernel.device_type == device.type and not kernel.unavailable()]


def show_choices(dense):
    """What an engine would choose at load."""
    print("\n### The choices made at load\n")
    try:
        head = RescuedHead("the head", dense, RescueSettings(), runs_in_graph=False)
    except NoGain as reason:
        print(f"Rescue is declined, because {reason}.")
        return
    print(f"It has {head.describe()}\n")
    rows = [
        [kind, choice.batch, choice.option.kernel.name if choice.option else "dense", choice.most_edited, choice.timing]
        for kind, choices in (("tokens", head.token_table), ("logits", head.top_k_table))
        for choice in choices
    ]
    table(["step", "M", "choice", "most states with masks", "times"], rows)


def forced_heads(dense):
    """A head for each kernel, which uses its screen whether or not that wins."""
    heads = {}
    for kernel in kernels_for(dense.weight.device):
        with patch.dict(os.environ, {VARIABLE: kernel.name}):
            try:
                heads[kernel.name] = RescuedHead("the head", dense, RescueSettings(max_states=max(AIMS)))
            except NoGain as reason:
                print(f"\n**FAILED: {reason}.**")
    return heads


def time_batch(dense, heads, states, seconds):
    """Returns a row for each head, the best speed-up of a sampled step, and the number of wrong tokens."""
    vocab, device = len(dense.weight), states.device
    keep_ids = spaced_ids(vocab, vocab // 8)
    short, scatter = FastestDense(dense.weight[list(keep_ids)]), Scatter(Marker(keep_ids, vocab), device)
    jobs = {"dense": partial(dense.product, states), "pruned to an eighth": lambda: scatter(short(states))}
    (expected, _), answers = (job() for job in jobs.values()), {}  # This also warms up both.
    for name, head in heads.items():
        for kind, sampling in SAMPLINGS.items():
            label = kind.replace("rescue", name)
            jobs[label] = partial(head.draw, head.options[0], states, drawing_plan(sampling, len(states), device))
            step, drawn = jobs[label]()
            inexact = wrong_tokens(step, drawn.tokens, expected)
            answers[label] = [f"{head.rescored.float().mean():,.0f}", int(inexact.sum())]
    eager = time_in_rounds(jobs, device, seconds)
    graphs = time_as_graphs(jobs, seconds) if states.is_cuda else None

    def cell(times, label):
        if times is None:
            return ""
        return f"{1e6 * statistics.median(times[label]):,.0f} us, {median_ratio(times['dense'], times[label]):.2f}x"

    rows = [[len(states), one, cell(graphs, one), cell(eager, one), *answers.get(one, ["", ""])] for one in jobs]
    best = max(median_ratio((graphs or eager)["dense"], (graphs or eager)[name]) for name in heads)
    return rows, best, sum(inexact for _, inexact in answers.values())


def show_launches(heads, states):
    """Each launch of a sampled step, by torch's profiler. On a CPU it sees only torch's own operators."""
    activity = torch.profiler.ProfilerActivity.CUDA if states.is_cuda else torch.profiler.ProfilerActivity.CPU
    rows, steps = [], 10
    for name, head in heads.items():
        for batch in AIMS:
            with torch.profiler.profile(activities=[activity]) as profile:
                for _ in range(steps):
                    head.draw(head.options[0], states[:batch], drawing_plan(SAMPLINGS["rescue"], batch, states.device))
                head.rescored.cpu()  # This waits for the device.
            field = "self_device_time_total" if states.is_cuda else "self_cpu_time_total"
            totals = sorted(((getattr(event, field), event.key) for event in profile.key_averages()), reverse=True)
            rows.append([name, batch, ", ".join(f"`{key}` {total / steps:.1f}" for total, key in totals[:5])])
    print("\n### The launches\n")
    table(["kernel", "M", "us"], rows)


@torch.inference_mode()
def show_head(vocab, hidden_size, device, seconds):
    """Returns whether every kernel passed its check and was exact."""
    print("It has random bf16 weights, and made-up states that rescore about as many rows as real ones.")
    weight = random_weight(vocab, hidden_size, torch.bfloat16, device)
    dense = DenseHead(weight, None, FastestDense(weight), Transform(), range(vocab))
    heads = forced_heads(dense)
    if not heads:
        return False
    states = made_up_states(weight, next(iter(heads.values())), max(AIMS))
    rows, best, inexact = zip(*(time_batch(dense, heads, states[:batch], seconds) for batch in AIMS), strict=True)
    print()
    header = ["M", "head", "in a graph", "launched from Python", "rows rescored", "wrong tokens"]
    table(header, [row for some in rows for row in some])
    print("\n```")
    for (batch, aim), speedup in zip(AIMS.items(), best, strict=True):
        target(f"the better screen's speed-up at M = {batch}, whose aim is for an H100", speedup, aim, at_least=True)
    print("```")
    show_choices(dense)
    show_launches(heads, states)
    return len(heads) == len(kernels_for(device)) and not any(inexact)


def random_model(vocab, hidden_size, device):
    """A Qwen3 of six layers with a tied head, which at the full size is 40% of its bytes."""
    sizes = {"vocab_size": vocab, "hidden_size": hidden_size, "intermediate_size": hidden_size * 59 // 16}
    attention = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": hidden_size // 40 * 2}
    config = transformers.Qwen3Config(**sizes, **attention, num_hidden_layers=6, tie_word_embeddings=True)
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def show_decoding(vocab, hidden_size, device, seconds, tokens):
    models = {"dense": random_model(vocab, hidden_size, device)}
    share = models["dense"].lm_head.weight.nbytes / sum(one.nbytes for one in models["dense"].parameters())
    print(f"Greedy, on a random model whose head is {vocab:,} x {hidden_size:,} and {share:.0%} of its bytes.\n")
    for name, settings in (("rescue", RescueSettings()), ("rescue, forced", RescueSettings(max_states=8))):
        models[name] = copy.deepcopy(models["dense"])
        reason = rescue_with(models[name], name, settings).not_rescued_because
        head = None if reason else rescue_of(models[name]).screened.rescue.head
        print(f"- {name}: {head.describe() if head else f'declined, because {reason}.'}")
    rows = []
    for batch in (1, 8):
        prompts = torch.arange(1, 8 * batch + 1, device=device).view(batch, 8)
        options = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": tokens, "do_sample": False}
        jobs = {name: partial(model.generate, prompts, **options) for name, model in models.items()}
        answers = {name: job() for name, job in jobs.items()}
        times = time_in_rounds(jobs, device, seconds)
        for name, rounds in times.items():
            rate, same = batch * tokens / statistics.median(rounds), (answers[name] == answers["dense"]).all(1).sum()
            rows.append([batch, name, f"{rate:,.1f}", f"{median_ratio(times['dense'], rounds):.2f}x", int(same)])
    print()
    table(["sequences", "head", "tok/s", "speed-up", "answers equal to the dense head's"], rows)
    return head is not None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["head", "decoding"])
    parser.add_argument("shape", help="V x H")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="take the fewest rounds")
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    vocab, hidden_size = map(int, options.shape.split("x"))
    if options.part == "head":
        passed = show_head(vocab, hidden_size, device, seconds=0 if options.small else 1)
    else:
        passed = show_decoding(vocab, hidden_size, device, *((0, 3) if options.small else (8, 64)))
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
