"""Each kind of head for one weight, from the runtime's own arithmetic, and states to time them on."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.heads.demand import Demand, Need
from logitsurgery.runtime_patch.heads.dense import DenseHead
from logitsurgery.runtime_patch.heads.lifecycle import Rescue
from logitsurgery.runtime_patch.heads.pruned import Scatter
from logitsurgery.runtime_patch.heads.rescued import RescuedHead
from logitsurgery.runtime_patch.heads.settings import settings_of
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.runtime_patch.kernels.cost import typical_rescored
from logitsurgery.surgery.bench.products import FastestDense, Product, index_product, int4_product

GREEDY = "rescue, greedy"
REUSED_BUFFER = "pruned, reused buffer"
# About the median share of its rows that granite-4.0-350m rescores with a 2-bit screen, over several kinds of text.
_LIKE_REAL_SHARE = 0.022


@dataclass(frozen=True)
class Contenders:
    heads: dict[str, Product]  # [M, H] -> [M, V]. A head's bias is left out, as it costs nothing.
    dense: FastestDense
    rescue: Rescue
    weight: Tensor
    kept: int


def spaced_ids(vocab: int, kept: int) -> tuple[int, ...]:
    """Ids that are spread over the vocabulary, which is the scatter's worst case."""
    return tuple(index * vocab // kept for index in range(kept))


def build_contenders(
    weight: Tensor, keep_ids: tuple[int, ...], transform: Transform, index: bool = False
) -> Contenders:
    vocab, kept_rows = len(weight), weight[list(keep_ids)]
    dense, short, scatter = (
        FastestDense(weight),
        FastestDense(kept_rows),
        Scatter(Marker(keep_ids, vocab), weight.device),
    )
    short_int4, buffers = int4_product(kept_rows), {}
    rescue = Rescue(
        "the timed head", lambda: DenseHead(weight, None, dense, transform, range(vocab)), settings_of(None)
    )

    def into_reused_buffer(states: Tensor) -> Tensor:
        """PCK-04's way, as a yardstick. It is unsafe, because a sampler's writes stay in the buffer."""
        if len(states) > 16 or len(states) not in buffers:
            buffers[len(states)] = states.new_full((len(states), vocab), -math.inf)
        return buffers[len(states)].scatter_(1, scatter.keep_ids.expand(len(states), -1), short(states))

    def rescued(demand: Demand) -> Product:
        def head(states: Tensor) -> Tensor:
            logits = rescue(states, demand)
            return dense(states) if logits is None else logits

        return head

    heads: dict[str, Product] = {
        "full": dense,
        "rescue": rescued(rescue.head.contract if rescue.head else Demand(())),
        GREEDY: rescued(Demand((Need(1),))),
        "pruned": lambda states: scatter(short(states)),
        REUSED_BUFFER: into_reused_buffer,
        "int4": int4_product(weight),
        "pruned int4": lambda states: scatter(short_int4(states)),
    }
    if index:
        heads["index"] = index_product(weight)
    return Contenders(heads, dense, rescue, weight, len(keep_ids))


def random_weight(vocab: int, hidden_size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(0)
    return torch.empty(vocab, hidden_size, dtype=dtype, device=device).uniform_(-0.05, 0.05, generator=generator)


def made_up_states(weight: Tensor, head: RescuedHead | None, count: int) -> Tensor:
    """[count, H] states for a random head, for which rescue rescores a like share of rows as on a real model.

    Plain random states would not do: their logits have no peak, so far more rows are rescored. Each of these favours
    24 tokens, and has as much noise as brings the share to that of real text.
    """
    generator = torch.Generator(weight.device).manual_seed(0)
    favoured = torch.randint(len(weight), (count, 24), generator=generator, device=weight.device)
    peak = torch.stack([weight[tokens].float().sum(0) for tokens in favoured])
    noise = torch.randn(peak.shape, generator=generator, device=weight.device) * peak.std()

    def states(noise_share: float) -> Tensor:
        mixed = (1 - noise_share) * peak + noise_share * noise
        # The logits get a standard deviation of 3, as real ones have.
        return (mixed * (3 / weight[:256].float().std() / mixed.norm(dim=1, keepdim=True))).to(weight.dtype)

    option = head.option_for(1, head.contract.needs) if head else None
    if head is None or option is None:
        return states(0.5)
    share = _LIKE_REAL_SHARE * typical_rescored(len(weight), option.kernel.bits) / typical_rescored(len(weight), 2)
    low, high = 0.0, 1.0
    for _ in range(7):
        middle, counts = (low + high) / 2, []
        for state in states(middle)[:8]:
            head(state[None], head.contract)
            counts.append(0 if head.rescored is None else int(head.rescored[0]))
        too_many = sum(counts) / len(counts) > share * len(weight)
        low, high = (low, middle) if too_many else (middle, high)
    return states((low + high) / 2)
