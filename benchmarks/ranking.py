"""Miss rates of keepsets on unseen text: the default ranking against plain frequency and "ids below K".

It also leaves each domain out in turn, on two tokenizers, for the defaults and for their neighbours.
"""

from dataclasses import replace

import numpy as np

from benchmarks.common import parser, table, target
from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.corpus.corpus import Corpus
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.keepset.counts import HELD_OUT, USED, count
from logitsurgery.surgery.keepset.pins import required_tokens
from logitsurgery.surgery.keepset.ranking import Evidence, Smoothing, rank, scores, tokenizer_prior

DOMAINS = ("chat", "code", "math", "prose", "tools")
SIZE = 16384


class Study:
    def __init__(self, model, corpora):
        source = open_checkpoint(model)
        self.vocabulary = load_vocabulary(source)
        self.pinned = set().union(*required_tokens(source, self.vocabulary).values())
        self.prior = tokenizer_prior(self.vocabulary)
        files = {domain: sorted(corpora.glob(f"{domain}_*.jsonl")) for domain in DOMAINS}
        self.counts = {
            domain: count(
                Corpus(paths, self.vocabulary, options=ReadOptions(fields=["code"] * (domain == "code"))), 0.1
            ).sources
            for domain, paths in files.items()
        }

    def miss_rates(self, method, built_from):
        """For each domain: on its held-out documents if it was built from, and else on all of it."""
        evidence = [Evidence(one.tokens[USED], one.spread[USED]) for name in built_from for one in self.counts[name]]
        if method == "plain frequency":
            token_scores = sum(one.tokens for one in evidence)
        elif method == "ids below K":
            token_scores = np.zeros_like(self.prior)
        else:
            token_scores = scores(evidence, self.prior, method)
        kept = rank(token_scores, list(self.vocabulary.pieces), self.pinned)[:SIZE]
        texts = [
            sum(one.tokens[HELD_OUT] if name in built_from else one.tokens.sum(0) for one in self.counts[name])
            for name in DOMAINS
        ]
        return np.array([1 - tokens[kept].sum() / tokens.sum() for tokens in texts])

    def leaving_out(self, method):
        """The mean miss rate on the domain that was left out, and on the others."""
        rates = np.array([self.miss_rates(method, [name for name in DOMAINS if name != out]) for out in DOMAINS])
        return np.array([rates.diagonal().mean(), rates[~np.eye(len(DOMAINS), dtype=bool)].mean()])


def main():
    options = parser(__doc__, corpora=True).parse_args()
    studies = [Study(model, options.corpora) for model in (options.model, "distilbert/distilgpt2")]
    methods = {"plain frequency": "plain frequency", "ids below K": "ids below K", "default": Smoothing()}
    rates = {name: studies[0].miss_rates(method, DOMAINS[:3]) for name, method in methods.items()}
    table(["miss rate", *DOMAINS, "mean"], [[n, *(f"{r:.2%}" for r in (*row, row.mean()))] for n, row in rates.items()])
    best_other = min(rates[name].mean() for name in ("plain frequency", "ids below K"))
    target("relative gain over the better baseline", 1 - rates["default"].mean() / best_other, 0.05, at_least=True)

    for name, values in {"prior": (0.1, 0.5), "spread": (0, 1), "balance": (0, 1)}.items():
        methods.update({f"{name} = {value}": replace(Smoothing(), **{name: value}) for value in values})
    left_out = {name: np.mean([study.leaving_out(method) for study in studies], 0) for name, method in methods.items()}
    rows = [[name, *(f"{rate:.2%}" for rate in (*pair, pair.mean()))] for name, pair in left_out.items()]
    table(["two tokenizers", "left-out domain", "other domains", "mean"], rows)


if __name__ == "__main__":
    main()
