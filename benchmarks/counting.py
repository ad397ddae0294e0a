"""Counting: the speed and memory of plain text, the cost of long conversations, and records at and over the limit."""

import gzip
import json
import statistics
from collections import Counter
from functools import partial
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import torch

import logitsurgery
from benchmarks.common import parser, scratch, table, target
from benchmarks.memory import in_fresh_process
from logitsurgery.surgery.bench.timing import median_ratio, time_in_rounds
from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.corpus.corpus import Corpus
from logitsurgery.surgery.corpus.files import read_records
from logitsurgery.surgery.keepset.counts import count


def plain_text(options):
    lines = [line for path in sorted(options.corpora.glob("prose_*")) for line in path.read_bytes().splitlines()]
    text = "".join(json.loads(line)["text"] + "\n" for line in lines) * 3
    vocabulary = load_vocabulary(open_checkpoint(options.model))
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


def conversations(options):
    vocabulary = load_vocabulary(open_checkpoint(options.model))
    with scratch() as folder:
        jobs = {}
        for exchanges in (100, 1000):
            turns = [
                {"role": role, "content": f"This is what the {role} says in exchange number {number}. " * 5}
                for number in range(exchanges)
                for role in ("user", "assistant")
            ]
            path = Path(folder, f"{exchanges}.jsonl")
            path.write_text(json.dumps({"messages": turns}))
            jobs[exchanges] = lambda path=path: count(Corpus(path, vocabulary), 0.1)
        times = time_in_rounds(jobs, torch.device("cpu"), 0, least=7)
    table(["exchanges", "seconds"], [[name, f"{statistics.median(t):.3f}"] for name, t in times.items()])
    target("time for ten times the exchanges", median_ratio(times[1000], times[100]), 12, at_least=False)


def refused(job):
    try:
        job()
    except logitsurgery.SurgeryError as error:
        if "larger than the limit" in str(error):
            return
        raise
    raise AssertionError("A record over the limit was read.")


def large_records(options):
    text = "Words and more words. " * 2_050_000  # 45 MB
    data = pyarrow.table({"text": [text]})
    with scratch() as name:
        folder = Path(name)
        (folder / "small.txt").write_text("Words.")
        (folder / "legal.jsonl").write_text(json.dumps({"text": text[:15_800_000]}))
        (folder / "over.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": text}).encode(), 1))
        (folder / "over.json").write_text(json.dumps([{"text": text}]))
        (folder / "over.csv").write_text(f"text\n{text}\n")
        pyarrow.parquet.write_table(data, folder / "over.parquet")
        pyarrow.feather.write_feather(data, folder / "over.arrow")
        build = partial(logitsurgery.build_keepset, options.model, save_counts=folder / "counts", max_tokens=300)
        jobs = {path.name: partial(refused, partial(build, corpus=path)) for path in sorted(folder.glob("over.*"))}
        jobs["legal.jsonl"] = partial(build, corpus=folder / "legal.jsonl")
        warm_up = partial(build, corpus=folder / "small.txt")
        results = {name: in_fresh_process(warm_up, job) for name, job in jobs.items()}
    table(["", "seconds", "peak MB"], [[name, f"{s:.1f}", f"{peak / 1e6:.0f}"] for name, (s, peak) in results.items()])
    target("peak GB for a large record", max(peak for _, peak in results.values()) / 1e9, 1, at_least=False)


def main():
    parts = {part.__name__: part for part in (plain_text, conversations, large_records)}
    arguments = parser(__doc__, corpora=True)
    arguments.add_argument("--only", choices=parts)
    options = arguments.parse_args()
    for name in [options.only] if options.only else parts:
        parts[name](options)


if __name__ == "__main__":
    main()
