"""`bench`: how much faster is each kind of head on this machine?"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.surgery.bench.decode import DecodeTiming, time_decoding
from logitsurgery.surgery.bench.head import BATCHES, HeadTiming, describe, spaced_ids, time_heads
from logitsurgery.surgery.checkpoint.source import open_source
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.io.storage import PathLike
from logitsurgery.surgery.keepset.exchange import read_keepset


@dataclass(frozen=True)
class BenchResult:
    hardware: str
    full_vocab: int
    hidden_size: int
    kept: int
    dtype: str
    head: list[HeadTiming]
    decode: list[DecodeTiming]  # empty with `shape`


def bench(
    model: PathLike | None = None,
    *,
    shape: str | None = None,
    size: int | None = None,
    keepset: PathLike | None = None,
    batches: Sequence[int] = BATCHES,
    new_tokens: int = 32,
    seconds: float = 5.0,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> BenchResult:
    """Time each kind of head for `model`, then decoding; or only the heads, for a `shape` such as "262144x2560".

    K is `size`, or that of `keepset` or of a pruned `model`, or else an eighth of the vocabulary.
    """
    parsed = re.fullmatch(r"([1-9]\d*)[xX]([1-9]\d*)", shape or "")
    refuse_any(
        ((model is None) == (shape is None), "Give either a MODEL or --shape 262144x2560."),
        (shape is not None and not parsed, f"--shape {shape} must be V x H, such as 262144x2560."),
        (size is not None and keepset is not None, "--size and --keepset exclude each other."),
        (min(*batches, new_tokens, 1) < 1, "--batch and --new-tokens must be 1 or more."),
    )
    placement = Placement.choose(device, dtype or "auto")
    runner = keep_ids = None
    if model is None:
        assert parsed is not None
        vocab, hidden_size = int(parsed[1]), int(parsed[2])
        run_dtype = placement.dtype if isinstance(placement.dtype, torch.dtype) else torch.bfloat16
    else:
        source = open_source(model, trust_remote_code)
        if marker := source.marker:  # the full head is in the model that it was made from
            keep_ids = marker.keep_ids if marker.kept < marker.full_vocab else None
            source = open_source(marker.source.get("model", ""), trust_remote_code, marker.source.get("revision"))
        runner = Runner(source, placement)
        (vocab, hidden_size), run_dtype = runner.head.module.weight.shape, runner.head.module.weight.dtype
    if keepset is not None:
        keep_ids = read_keepset(keepset, vocab).keep_ids
    kept = size if size is not None else len(keep_ids) if keep_ids else vocab // 8
    if not 0 < kept < vocab:
        raise SurgeryError(f"K = {kept} must lie between 1 and {vocab - 1}.")

    timings = []
    with progress("Timing heads", "timings") as advance:
        for timing in time_heads(vocab, hidden_size, kept, run_dtype, placement.device, batches, seconds):
            timings.append(timing)
            advance(1)
    keep_ids = keep_ids if keep_ids and size is None else spaced_ids(vocab, kept)
    decode = time_decoding(runner, keep_ids, new_tokens, 4 * seconds) if runner else []
    name = str(run_dtype).removeprefix("torch.")
    return BenchResult(describe(placement.device), vocab, hidden_size, kept, name, timings, decode)
