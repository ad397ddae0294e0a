"""The whole of `verify`, loading and greedy decoding included, against one forward pass over the same tokens."""

import time
from pathlib import Path

import logitsurgery
from benchmarks.common import parser, scratch, split_corpora, target
from logitsurgery.surgery.checkpoint.source import open_source
from logitsurgery.surgery.corpus.corpus import CONTEXT
from logitsurgery.surgery.runner import Placement, Runner
from logitsurgery.surgery.verify.texts import TextOptions, choose_text
from logitsurgery.surgery.vocabulary import load_vocabulary


def main():
    options = parser(__doc__, corpora=True).parse_args()
    with scratch() as folder:
        seen, unseen = split_corpora(options.corpora, folder)
        corpus, keepset = [unseen["chat"], unseen["prose"]], Path(folder, "keepset.json")
        logitsurgery.build_keepset(options.model, corpus=seen["chat"], size=16384, output=keepset)
        pruned = logitsurgery.prune(options.model, keepset=keepset, output=Path(folder, "pruned")).output
        source = open_source(options.model)
        windows = choose_text(TextOptions(corpus), source, load_vocabulary(source), CONTEXT, None).windows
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
    print(f"{result.positions:,} positions: forward pass {baseline:.1f} s, verify {verifying:.1f} s")
    target("verify over one forward pass", verifying / baseline, 1.5, at_least=False)


if __name__ == "__main__":
    main()
