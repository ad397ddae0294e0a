"""The head alone at Gemma-4 E4B's size, as `logitsurgery bench --shape` times it, held against its targets."""

import logitsurgery
from benchmarks.common import parser, table, target


def main():
    options = parser(__doc__)
    options.add_argument("--batch", type=int, nargs="+", default=[1, 8, 64])
    options = options.parse_args()
    result = logitsurgery.bench(shape="262144x2560", size=32768, batches=options.batch, seconds=15)
    at = {(one.kind, one.batch): one for one in result.head}
    kinds, batches = (list(dict.fromkeys(column)) for column in zip(*at, strict=True))
    print(result.hardware, result.rescue, sep="\n")
    print("the full head is", {batch: at["full", batch].baseline for batch in batches})
    print("rows rescored:", at["rescue", 1].rescored_share)
    rows = [
        [kind, f"{at[kind, 1].speedup_limit:.1f}x", f"{at[kind, 1].gb_per_s:.1f}"]
        + [f"{at[kind, m].median_ms:,.0f} ms, {at[kind, m].speedup:.2f}x" for m in batches]
        for kind in kinds
    ]
    table(["head", "bytes allow", "GB/s at M = 1", *(f"M = {m}" for m in batches)], rows)
    target("pruned, least speed-up", min(at["pruned", m].speedup for m in batches), 7, at_least=True)
    behind = max(at["pruned", m].median_ms / at["pruned, reused buffer", m].median_ms for m in (1, 8))
    target("pruned over the reused buffer, which serves M <= 16", behind, 1.03, at_least=False)
    target("rescue at M = 1", at["rescue", 1].speedup, 5, at_least=True)
    target("rescue at M = 8", at["rescue", 8].speedup, 3, at_least=True)
    target("rescue, least speed-up", min(at["rescue", m].speedup for m in batches), 0.95, at_least=True)


if __name__ == "__main__":
    main()
