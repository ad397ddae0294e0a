"""How well each kind of head keeps the model's answers, with K = 8,192 built from English."""

import json
from pathlib import Path

import logitsurgery
from benchmarks.common import parser, scratch, split_corpora, table, target
from benchmarks.scoring import Scorer


def main():
    options = parser(__doc__, corpora=True)
    options.add_argument("--positions", type=int, default=21000)
    options.add_argument("--prompts", type=int, default=12)
    options.add_argument("--save", type=Path, help="write each head's overall agreement as JSON, for plot.py")
    options = options.parse_args()
    with scratch() as folder:
        seen, unseen = split_corpora(options.corpora, folder)
        keepset = Path(folder, "keepset.json")
        logitsurgery.build_keepset(options.model, corpus=list(seen.values()), size=8192, output=keepset)
        heads = {
            "pruned": {"keepset": keepset},
            "int4": {"keep_all": True, "quantize": "w4a16"},
            "rescue": {"keepset": keepset, "rescue": True},
        }
        score = Scorer(options.model, unseen.values(), options.positions, options.prompts, 128)
        results = {
            kind: score(logitsurgery.prune(options.model, output=Path(folder, kind), **how).output)
            for kind, how in heads.items()
        }
    rows = []
    for kind, result in results.items():
        domains = [result.by_source[str(path)] for path in unseen.values()]
        same = sum(pair.why is None for pair in result.greedy)
        rows.append(
            [f"{kind}: agreement", *(f"{one.top1_agreement:.2%}" for one in domains), f"{same} of {len(result.greedy)}"]
        )
        measure = "lost_mass" if kind == "pruned" else "kl_kept"
        rows.append([f"{kind}: {measure}", *(f"{getattr(one, measure):.4f}" for one in domains), ""])
    table([options.model.rpartition("/")[2], *unseen, "same 128 greedy tokens"], rows)
    rescued = results["rescue"].by_source.values()
    print("positions:", [one.positions for one in rescued])
    target("rescue, worst agreement", min(one.top1_agreement for one in rescued), 0.999, at_least=True)
    target("rescue, worst KL", max(one.kl_kept for one in rescued), 0.015, at_least=False)
    if options.save:
        options.save.write_text(json.dumps({kind: result.top1_agreement for kind, result in results.items()}))


if __name__ == "__main__":
    main()
