"""Times decoding end to end in transformers, with each kind of head on one loaded body."""

import statistics
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from logitsurgery.surgery.bench.contenders import GREEDY, Contenders
from logitsurgery.surgery.bench.products import Product
from logitsurgery.surgery.bench.timing import median_ratio, quartiles, time_in_rounds
from logitsurgery.surgery.inference.runner import Runner


@dataclass(frozen=True)
class DecodeTiming:
    kind: str
    tokens_per_s: float
    spread: tuple[float, float]  # The quartiles.
    speedup: float


class _Swappable(nn.Module):
    function: Product

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight  # Some models ask their head for its dtype.

    def forward(self, hidden: Tensor) -> Tensor:
        return self.function(hidden.flatten(0, -2)).unflatten(0, hidden.shape[:-1])


@torch.inference_mode()
def time_decoding(
    runner: Runner, contenders: Contenders, prompt: list[int], tokens: int, seconds: float
) -> list[DecodeTiming]:
    """Times greedy decoding of one sequence with each kind of head."""
    heads = {kind: contenders.heads[kind] for kind in ("full", "pruned", "int4", "pruned int4")}
    heads["rescue"] = partial(contenders.top_logits, GREEDY, top_k=1)
    swappable = _Swappable(contenders.weight)
    runner.model.set_output_embeddings(swappable)

    def decode(kind: str, count: int) -> None:
        swappable.function = heads[kind]
        runner.greedy([prompt], count, ())

    for kind in heads:
        decode(kind, 2)
    times = time_in_rounds({kind: partial(decode, kind, tokens) for kind in heads}, runner.device, seconds)
    rates = {kind: [tokens / one for one in rounds] for kind, rounds in times.items()}
    return [
        DecodeTiming(kind, statistics.median(rate), quartiles(rate), median_ratio(rate, rates["full"]))
        for kind, rate in rates.items()
    ]
