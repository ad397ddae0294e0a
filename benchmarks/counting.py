"""Counting plain text: speed against the bare tokenizer and against a simple loop, and memory against corpus size."""

import json
import statistics
from collections import Counter
from functools import partial
from pathlib import Path

import torch

import logitsurgery
from benchmarks.common import parser, scratch, table, target
from benchmarks.memory import in_fresh_process
from logitsurgery.surgery.bench.head import median_ratio, time_in_rounds
from logitsurgery.surgery.checkpoint.source import open_source
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.corpus.corpus import Corpus
from logitsurgery.surgery.corpus.files import read_records
from logitsurgery.surgery.keepset.counts import count


def main():
    options = parser(__doc__, corpora=True).parse_args()
    lines = [line for path in sorted(options.corpora.glob("prose_*")) for line in path.read_bytes().splitlines()]
    text = "".join(json.loads(line)["text"] + "\n" for line in lines) * 3
    vocabulary = load_vocabulary(open_source(options.model))
    with scratch() as folder:
        small, large = Path(folder, "small.txt"), Path(folder, "large.txt")
        small.write_text(text)
        large.write_text(text * 10)
        pieces = [piece for _, piece in read_records(small, None, bool)]

        def bare():
            for start in range(0, len(pieces), 1000):
                vocabulary.backend.encode_batch_fast(pieces[start : start + 1000], add_special_tokens=False)

        def loop():
            counts = Counter()
            for piece in pieces:
                counts.update(vocabulary.tokenizer.encode(piece, add_special_tokens=False))

        jobs = {"bare batch encoding": bare, "loop with a Counter": loop}
        jobs["build-keepset"] = lambda: count(Corpus(small, vocabulary), 0.1)
        times = time_in_rounds(jobs, torch.device("cpu"), 0, least=5)
        table(["", "MB/s"], [[name, f"{len(text) / statistics.median(t) / 1e6:.1f}"] for name, t in times.items()])
        for name, limit in (("bare batch encoding", 0.85), ("loop with a Counter", 2)):
            target(f"speed over {name}", median_ratio(times[name], times["build-keepset"]), limit, at_least=True)

        build = partial(logitsurgery.build_keepset, options.model, size=16384, output=Path(folder, "keepset.json"))
        peaks = [in_fresh_process(int, partial(build, corpus=path))[1] for path in (small, large)]
    print(f"peak memory: {peaks[0] / 1e6:.0f} MB for {len(text) / 1e6:.0f} MB, {peaks[1] / 1e6:.0f} MB for 10x")
    target("memory for ten times the corpus", peaks[1] / peaks[0], 1.05, at_least=False)


if __name__ == "__main__":
    main()
