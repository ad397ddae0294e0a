"""Predicts from a keepset's counts whether a pruned head would fail `verify`'s default gates. No model is run."""

import math

import numpy as np

from logitsurgery.surgery.keepset.coverage import STEP
from logitsurgery.surgery.keepset.selection import Ranked
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.verify.copies import copying_records, is_in_scripts_of


def gate_warnings(ranked: Ranked, size: int) -> list[str]:
    """A warning if `size` is all but certain to fail. The warning names the least K that might pass."""
    faults, least = [], _size_for_copies(ranked)
    if size < least:
        faults.append("drops tokens of the names and identifiers that verify has answers copy from a prompt")
    for name, curve in ranked.curves.by_source.items() if ranked.curves else ():
        # The share of held-out tokens that are dropped is about what `verify` will find as lost mass.
        covering = int(np.searchsorted(curve, 1 - VerifyOptions.max_lost_mass - 1e-9)) if ranked.weights[name] else 0
        least = max(least, covering)
        if size < covering:
            faults.append(f"covers only {curve[size]:.1%} of the held-out text of {name}")
    if not faults:
        return []
    least = min(math.ceil(least / STEP) * STEP, len(ranked.ranking))
    return [
        f"A head pruned to K = {size:,} is all but bound to fail verify's default gates: it {', and '.join(faults)}. "
        f"That holds for any K below {least:,}, and only verify can tell whether a larger one passes. Rescue needs no "
        "keepset, a trimmed model can still spell any text, and a drafter's keepset has no such gates."
    ]


def _size_for_copies(ranked: Ranked) -> int:
    """The least K at which a pruned head has every token of enough of the built-in copied values."""
    vocabulary, rank_of = ranked.vocabulary, {token: rank for rank, token in enumerate(ranked.ranking.tolist())}
    counted = sum((source.tokens.sum(0) for source in ranked.counts.sources), np.zeros(vocabulary.size, np.int64))
    used, sizes = vocabulary.text(*np.flatnonzero(counted).tolist()), []
    for record in copying_records():
        answer = vocabulary.backend.encode(record["completion"], add_special_tokens=False)
        for value in (value for value in record["copied"] if is_in_scripts_of(value, used)):
            start = record["completion"].index(value)
            tokens = zip(answer.ids, answer.offsets, strict=True)
            inside = [token for token, (first, last) in tokens if first < start + len(value) and last > start]
            sizes.append(max((rank_of.get(token, 0) + 1 for token in inside), default=0))
    return sorted(sizes, reverse=True)[int(VerifyOptions.max_copy_misses * len(sizes))]
