"""Tokens a second in real vLLM for each kind of head, one sequence at a time. Run it in the vLLM environment.

The engines share this process and take turns, so that the machine's drift falls on all of them.
"""

import os
import statistics
import time
from functools import partial
from pathlib import Path

import torch
import transformers

import logitsurgery
from benchmarks.common import parser, scratch, table, target
from logitsurgery.surgery.bench.head import median_ratio, quartiles, spaced_ids, time_in_rounds
from logitsurgery.surgery.io.storage import write_json

TOKENS = 32


def random_model(folder, tokenizer):
    """Four layers under a 131,072-row head, which is most of a step."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 4}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=131072, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return folder


def time_the_head(model, spent):
    compute_logits = model.compute_logits

    def timed(*args, **kwargs):
        start = time.perf_counter()
        logits = compute_logits(*args, **kwargs)
        spent.append(time.perf_counter() - start)
        return logits

    model.compute_logits = timed


def main():
    options = parser(__doc__)
    options.add_argument("--random", action="store_true", help="use a random model with a large head")
    options.add_argument("--rounds", type=int, default=9)
    options = options.parse_args()
    defaults = {"NO_USAGE_STATS": "1", "HOST_IP": "127.0.0.1", "CPU_KVCACHE_SPACE": "1", "LOGGING_LEVEL": "ERROR"}
    os.environ.update({f"VLLM_{key}": value for key, value in defaults.items()}, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM, SamplingParams

    with scratch() as folder:
        model = random_model(Path(folder, "random"), options.model) if options.random else options.model
        vocab = logitsurgery.inspect(model).full_vocab
        kept, keepset = 16384 if options.random else 8192, Path(folder, "keepset.json")
        write_json(keepset, spaced_ids(vocab, kept))
        kinds = {"pruned": {}, "pruned w8a8": {"quantize": "w8a8"}, "rescue": {"rescue": True}}
        checkpoints = {"full": str(model)} | {
            kind: logitsurgery.prune(model, keepset=keepset, output=Path(folder, kind), **how).output
            for kind, how in kinds.items()
        }
        settings = {
            "enforce_eager": True,
            "max_model_len": 128,
            "max_num_seqs": 1,
            "distributed_executor_backend": "uni",
        }
        engines = {kind: LLM(path, **settings) for kind, path in checkpoints.items()}
        sampling = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, detokenize=False)
        jobs = {
            kind: partial(engine.generate, {"prompt_token_ids": [1]}, sampling, use_tqdm=False)
            for kind, engine in engines.items()
        }
        for job in jobs.values():
            job()
        in_head = []
        engines["full"].apply_model(partial(time_the_head, spent=in_head))
        times = time_in_rounds(jobs, torch.device("cpu"), 0, options.rounds)

    rates = {kind: [TOKENS / seconds for seconds in rounds] for kind, rounds in times.items()}
    speedups = {kind: median_ratio(rate, rates["full"]) for kind, rate in rates.items()}
    rows = [
        [kind, f"{statistics.median(rate):.1f}", "{:.1f} to {:.1f}".format(*quartiles(rate)), f"{speedups[kind]:.2f}x"]
        for kind, rate in rates.items()
    ]
    table(["head", "tok/s", "quartiles", "speed-up"], rows)
    share = sum(in_head) / sum(times["full"])
    allowed = 1 / (1 - share * (1 - kept / vocab))
    print(f"the full head is {share:.1%} of a step, which allows {allowed:.2f}x at K = {kept:,} of {vocab:,}")
    target("share of the allowed gain", (speedups["pruned"] - 1) / (allowed - 1), 0.9, at_least=True)


if __name__ == "__main__":
    main()
