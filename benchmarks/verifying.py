"""The whole of `verify`, loading and greedy decoding included, against one forward pass over the same tokens.

Also the peak memory of `verify` and `record` against the length of the text.
"""

import time
from functools import partial
from pathlib import Path

import logitsurgery
from benchmarks.common import parser, scratch, split_corpora, target
from benchmarks.memory import in_fresh_process
from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT, Corpus
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.verify.texts import MAX_TOKENS


def main():
    options = parser(__doc__, corpora=True).parse_args()
    with scratch() as folder:
        seen, unseen = split_corpora(options.corpora, folder)
        corpus, keepset = [unseen["chat"], unseen["prose"]], Path(folder, "keepset.json")
        logitsurgery.build_keepset(options.model, corpus=seen["chat"], size=16384, output=keepset)
        pruned = logitsurgery.prune(options.model, keepset=keepset, output=Path(folder, "pruned")).output
        source = open_checkpoint(options.model)
        windows = Corpus(corpus, load_vocabulary(source)).windows(MAX_TOKENS, CONTEXT)
        runner = Runner(source, Placement.choose())

        def forward(some):
            start = time.perf_counter()
            for window in some:
                runner.logits(window.ids)[0, 0].item()
            return time.perf_counter() - start

        baseline = forward(windows[::2])  # half before and half after, so that drift cancels
        start = time.perf_counter()
        result = logitsurgery.verify(pruned, corpus=corpus)
        verifying = time.perf_counter() - start
        baseline += forward(windows[1::2])
        jobs = {
            "verify": partial(logitsurgery.verify, pruned, corpus=corpus, prompts=0),
            "record": partial(
                logitsurgery.record, options.model, corpus=corpus, prompts=0, output=Path(folder, "ref.safetensors")
            ),
        }
        for name, job in jobs.items():
            peaks = [in_fresh_process(int, partial(job, max_tokens=tokens))[1] for tokens in (2000, 20000)]
            print(f"{name}: {peaks[0] / 1e6:.0f} MB at 2,000 positions, {peaks[1] / 1e6:.0f} MB at 20,000")
            target(f"{name}, memory for ten times the text", peaks[1] / peaks[0], 1.25, at_least=False)
    print(f"{result.positions:,} positions: forward pass {baseline:.1f} s, verify {verifying:.1f} s")
    target("verify over one forward pass", verifying / baseline, 1.5, at_least=False)


if __name__ == "__main__":
    main()
