"""The head alone at Gemma-4 E4B's size, as `logitsurgery bench --shape` times it, held against its targets."""

import json
from dataclasses import asdict
from pathlib import Path

import logitsurgery
from benchmarks.common import parser, table, target


def main():
    options = parser(__doc__)
    options.add_argument("--save", type=Path, help="write the timings as JSON, for plot.py")
    options = options.parse_args()
    result = logitsurgery.bench(shape="262144x2560", size=32768, seconds=20)
    at = {(one.kind, one.batch): one for one in result.head}
    kinds, batches = (list(dict.fromkeys(column)) for column in zip(*at, strict=True))
    print(result.hardware)
    rows = [
        [kind, f"{at[kind, 1].speedup_limit:.1f}x", f"{at[kind, 1].gb_per_s:.1f}"]
        + [f"{at[kind, m].median_ms:,.0f} ms, {at[kind, m].speedup:.2f}x" for m in batches]
        for kind in kinds
    ]
    table(["head", "bytes allow", "GB/s at M = 1", *(f"M = {m}" for m in batches)], rows)
    target("pruned, least speed-up", min(at["pruned", m].speedup for m in batches), 7, at_least=True)
    behind = max(at["pruned", m].median_ms / at["pruned, reused buffer", m].median_ms for m in batches[:2])
    target("pruned over the reused buffer, which serves M <= 16", behind, 1.03, at_least=False)
    target("rescue at M = 1", at["rescue", 1].speedup, 1.5, at_least=True)
    target("rescue at M = 8", at["rescue", 8].speedup, 2.5, at_least=True)
    target("rescue over full, at worst", max(1 / at["rescue", m].speedup for m in batches), 1.15, at_least=False)
    if options.save:
        options.save.write_text(json.dumps([asdict(one) for one in result.head]))


if __name__ == "__main__":
    main()
