"""`prune` against `cp -r`, on a 4 GB single-file checkpoint with a tied 262,144 x 2,560 head, and its memory."""

import os
import shutil
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path

import tokenizers
import torch
import transformers

import logitsurgery
from benchmarks.common import parser, scratch, table, target
from benchmarks.memory import in_fresh_process
from logitsurgery.surgery.bench.contenders import spaced_ids
from logitsurgery.surgery.bench.timing import median_ratio
from logitsurgery.surgery.checkpoint.tensors import Streamed, write_tensors
from logitsurgery.surgery.io.storage import write_json

VOCAB, KEPT = 262144, 32768


def write_model(folder, layers):
    """Random weights, written a block at a time."""
    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_attention_heads": 20, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=VOCAB, tie_word_embeddings=True, **sizes)
    config.architectures = ["LlamaForCausalLM"]
    with torch.device("meta"):
        shapes = {name: tuple(p.shape) for name, p in transformers.LlamaForCausalLM(config).named_parameters()}
    noise = torch.randn(2560 * 512).bfloat16()

    def blocks(shape):
        size = torch.Size(shape).numel()
        return (noise[: size - start] for start in range(0, size, len(noise)))

    tensors = {name: Streamed("BF16", shape, partial(blocks, shape)) for name, shape in shapes.items()}
    write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})
    config.save_pretrained(folder)
    return folder


def write_tokenizer(folder):
    """A byte-level BPE of V tokens, each an earlier token and one byte more."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces, merges = list(alphabet), []
    while len(pieces) < VOCAB:
        merges.append((pieces[len(merges) // 256], alphabet[len(merges) % 256]))
        pieces.append("".join(merges[-1]))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def main():
    parser(__doc__).parse_args()
    with scratch() as folder:
        model, output, keepset = write_model(Path(folder, "model"), 13), Path(folder, "out"), Path(folder, "keep.json")
        write_json(keepset, spaced_ids(VOCAB, KEPT))

        def measure(source, keepset=keepset, **how):
            job = partial(logitsurgery.prune, source, keepset=keepset, output=output, **how)
            measured = in_fresh_process(partial(job, dry_run=True), job)  # the dry run pays for the imports
            clean()
            return measured

        def clean():
            shutil.rmtree(output)
            os.sync()

        def timed(job):
            start = time.perf_counter()
            job()
            seconds = time.perf_counter() - start
            clean()
            return seconds

        # Turn by turn in this process. A virtual machine gives idle memory back to its host, so a job that follows a
        # process's start-up pays more for the page cache than one that follows a deletion.
        os.sync()
        jobs = (
            partial(subprocess.run, ["cp", "-r", model, output], check=True),
            partial(logitsurgery.prune, model, keepset=keepset, output=output),
        )
        rounds = [[timed(job) for job in jobs] for _ in range(10)]
        copies, prunes = zip(*rounds[1:], strict=True)  # the first pays for the imports
        runs = {
            "prune": (statistics.median(prunes), measure(model)[1]),
            "prune, one-layer body": measure(write_model(Path(folder, "small"), 1)),
            "prune --quantize w4a16": measure(model, quantize="w4a16"),
            "prune --rescue": measure(model, None, rescue=True),
        }
        write_tokenizer(model)
        runs["prune --trim"] = measure(model, trim=True)
        print(f"checkpoint: {(model / 'model.safetensors').stat().st_size / 1e9:.2f} GB")
    rows = [[name, f"{seconds:.1f}", f"{peak / 1e6:.0f}"] for name, (seconds, peak) in runs.items()]
    table(["", "seconds", "peak MB"], [["cp -r", f"{statistics.median(copies):.1f}", ""], *rows])
    print("prune over cp -r, by round:", *(f"{a / b:.2f}" for a, b in zip(prunes, copies, strict=True)))
    target("prune over cp -r", median_ratio(prunes, copies), 1.5, at_least=False)
    target("peak memory, GB", max(peak for _, peak in runs.values()) / 1e9, 1.5, at_least=False)


if __name__ == "__main__":
    main()
