"""Times decoding end to end in transformers, with each kind of head on one loaded body."""

import statistics
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from logitsurgery.runtime_patch.int4 import Int4Rows
from logitsurgery.surgery.bench.head import HeadFunction, build_heads, median_ratio, quartiles, time_in_rounds
from logitsurgery.surgery.inference.runner import Runner


@dataclass(frozen=True)
class DecodeTiming:
    kind: str
    tokens_per_s: float
    spread: tuple[float, float]  # the quartiles
    speedup: float


class _Swappable(nn.Module):
    function: HeadFunction

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight  # some models ask their head for its dtype

    def forward(self, hidden: Tensor) -> Tensor:
        return self.function(hidden.flatten(0, -2)).unflatten(0, hidden.shape[:-1])


@torch.inference_mode()
def time_decoding(runner: Runner, keep_ids: tuple[int, ...], tokens: int, seconds: float) -> list[DecodeTiming]:
    """One sequence, greedy, from a one-token prompt. A head's bias is left out, as it costs nothing."""
    weight = runner.head.module.weight.detach()
    blocks = [Int4Rows.quantize(block.cpu()) for block in weight.split(4096)]
    int4 = Int4Rows(*(torch.cat([getattr(block, name) for block in blocks]) for name in ("codes", "scales", "zeros")))
    heads = build_heads(weight, keep_ids, int4)
    del heads["pruned, reused buffer"]
    swappable = _Swappable(weight)
    runner.model.set_output_embeddings(swappable)

    def decode(kind: str, count: int) -> None:
        swappable.function = heads[kind]
        runner.greedy([[keep_ids[-1]]], count, ())

    for kind in heads:
        decode(kind, 2)
    times = time_in_rounds({kind: partial(decode, kind, tokens) for kind in heads}, runner.device, seconds)
    rates = {kind: [tokens / one for one in rounds] for kind, rounds in times.items()}
    return [
        DecodeTiming(kind, statistics.median(rate), quartiles(rate), median_ratio(rate, rates["full"]))
        for kind, rate in rates.items()
    ]
