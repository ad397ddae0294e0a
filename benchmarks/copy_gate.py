"""The copied values that sound and damaged models miss, from which `--max-copy-misses` has its default.

    python -m benchmarks.copy_gate CORPORA [--model MODEL]

Each row is the original with one change, and is given `verify`'s test for a trimmed model. The keepset comes from
English chat and tool calls.
"""

import json

import numpy as np
from tokenizers import Tokenizer

import logitsurgery
from benchmarks.common import GRANITE, parser, scratch, table
from logitsurgery.runtime_patch.format.keepset_files import read_keepset
from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary, stop_tokens
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.keepset.origin import ranking_of
from logitsurgery.surgery.trim.ids import IdMap
from logitsurgery.surgery.trim.tokenizer import trimmed_definition
from logitsurgery.surgery.verify.trimmed_scoring import Copier, check_copies, local_scorer

SHARES = (7 / 8, 3 / 4, 1 / 2, 1 / 3, 1 / 6)


def copier_of(runner, vocabulary, kept):
    """The model as it would answer once trimmed to `kept`."""
    ids, stop_ids = IdMap(sorted(kept), vocabulary.size), sorted(stop_tokens(vocabulary.checkpoint, vocabulary))
    tokenizer = Tokenizer.from_str(json.dumps(trimmed_definition(vocabulary.definition, ids)))
    scorer = local_scorer(runner, stop_ids, ids.vocab, np.setdiff1d(np.arange(ids.vocab), kept).tolist())

    def encode(text):
        return list(map(ids.old, tokenizer.encode(text, add_special_tokens=False).ids))

    return Copier(scorer.greedy, vocabulary, encode, 1024)


def main():
    options = parser(__doc__, corpora=True, model=GRANITE).parse_args()
    checkpoint = open_checkpoint(options.model)
    vocabulary, runner = load_vocabulary(checkpoint), Runner(checkpoint, Placement.choose(dtype="float32"))
    corpus = [options.corpora / f"{name}.jsonl" for name in ("tools_glaive_sharegpt", "chat_oasst1_messages")]
    with scratch() as folder:
        path = f"{folder}/keepset.json"
        logitsurgery.build_keepset(options.model, corpus=corpus, size=8192, trim=True, output=path)
        ranking = ranking_of(read_keepset(path), vocabulary.size).tolist()
        logitsurgery.build_keepset(options.model, keep_scripts="Latin", trim=True, output=path)
        latin = read_keepset(path).keep_ids
    answers = copier_of(runner, vocabulary, ranking).built_in_answers()
    changes = {
        "Run in bf16": (Runner(checkpoint, Placement.choose(dtype="bfloat16")), ranking),
        f"Trimmed to Latin, {len(latin):,} tokens": (runner, latin),
    }
    for size in (int(share * vocabulary.size) // 128 * 128 for share in SHARES):
        changes[f"Trimmed to {size:,}"] = (runner, ranking[:size])
    rows = []
    for name, (model, kept) in changes.items():
        copies = check_copies(copier_of(model, vocabulary, kept), "", answers, [], [])[0]
        missed, tested = (sum(value.is_gated for value in some) for some in (copies.missed, copies.values))
        rows.append([name, f"{missed} of {tested}", f"{missed / tested:.1%}"])
    table(["", "values missed", "share"], rows)


if __name__ == "__main__":
    main()
