"""Builds every kind of head for one weight with the runtime's own code, and hidden states to time the heads on."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.heads.dense import DenseHead
from logitsurgery.runtime_patch.heads.lifecycle import Rescue
from logitsurgery.runtime_patch.heads.plan import Plan
from logitsurgery.runtime_patch.heads.pruned import Scatter
from logitsurgery.runtime_patch.heads.reasons import Dense
from logitsurgery.runtime_patch.heads.rescued import RescuedHead
from logitsurgery.runtime_patch.heads.settings import environment_settings
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.runtime_patch.kernels.cost import typical_rescored
from logitsurgery.runtime_patch.kernels.noise import Noise, random_noise
from logitsurgery.runtime_patch.kernels.sampling import Sampling
from logitsurgery.surgery.bench.products import FastestDense, Product, index_product, int4_product

GREEDY = "rescue, greedy"
REUSED_BUFFER = "pruned, reused buffer"
# The sampling settings of the two timed rescued heads.
SAMPLINGS = {"rescue": Sampling(), GREEDY: Sampling(0.0, top_k=1)}


@dataclass(frozen=True)
class Contenders:
    # [M, H] -> [M, V], but a screened step gives its [M] tokens. A head's bias is left out, as it costs nothing.
    heads: dict[str, Product]
    dense: FastestDense
    rescue: Rescue
    weight: Tensor
    kept: int

    def top_logits(self, kind: str, states: Tensor, top_k: int) -> Tensor:
        """[M, V] from any kind of head, for comparing their best tokens."""
        head, plan = self.rescue.head, Plan((Sampling(top_k=top_k),))
        if kind not in SAMPLINGS:
            return self.heads[kind](states)
        return head.certify(head.options[0], states, plan)[1] if head else self.dense(states)


def drawing_plan(sampling: Sampling, batch: int, device: torch.device) -> Plan:
    noise = _noise(batch, device)
    return Plan((sampling,), noise=lambda: noise)


@functools.cache
def _noise(batch: int, device: torch.device) -> Noise:
    return random_noise(batch, device, torch.Generator(device).manual_seed(0))


def screened_tokens(head: RescuedHead | None, sampling: Sampling, states: Tensor) -> Tensor | None:
    """The [M] tokens that the rescued head draws, or None if the head would take the dense product."""
    if head is None:
        return None
    plan, head.rescored = drawing_plan(sampling, len(states), states.device), None
    option = head.option_for(len(states), plan)
    return None if isinstance(option, Dense) else head.draw(option, states, plan)[1].tokens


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
        "the timed head", lambda: DenseHead(weight, None, dense, transform, range(vocab)), environment_settings()
    )

    def into_reused_buffer(states: Tensor) -> Tensor:
        """Scatters into a reused buffer as PCK-04 does, as a baseline. Unsafe: a sampler's writes stay there."""
        if len(states) > 16 or len(states) not in buffers:
            buffers[len(states)] = states.new_full((len(states), vocab), -math.inf)
        return buffers[len(states)].scatter_(1, scatter.keep_ids.expand(len(states), -1), short(states))

    def rescued(sampling: Sampling, states: Tensor) -> Tensor:
        tokens = screened_tokens(rescue.head, sampling, states)
        return dense(states) if tokens is None else tokens

    heads: dict[str, Product] = {
        "full": dense,
        **{kind: functools.partial(rescued, sampling) for kind, sampling in SAMPLINGS.items()},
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
    """[count, H] states for a random head, for which rescue rescores a similar share of rows as on a real model.

    Plain random states would not do: their logits have no peak, so far more rows are rescored. Each state here favours
    24 tokens, with enough noise to rescore the same share of rows as real text does.
    """
    generator = torch.Generator(weight.device).manual_seed(0)
    favoured = torch.randint(len(weight), (count, 24), generator=generator, device=weight.device)
    peak = torch.stack([weight[tokens].float().sum(0) for tokens in favoured])
    noise = torch.randn(peak.shape, generator=generator, device=weight.device) * peak.std()

    def states(noise_share: float) -> Tensor:
        mixed = (1 - noise_share) * peak + noise_share * noise
        # The logits get a standard deviation of 3, as real ones have.
        return (mixed * (3 / weight[:256].float().std() / mixed.norm(dim=1, keepdim=True))).to(weight.dtype)

    if head is None:
        return states(0.5)
    wanted = typical_rescored(len(weight), head.options[0].kernel.bits)
    low, high = 0.0, 1.0
    for _ in range(7):
        middle, plan = (low + high) / 2, drawing_plan(SAMPLINGS["rescue"], min(count, 8), weight.device)
        too_many = head.draw(head.options[0], states(middle)[:8], plan)[1].rescored.float().mean() > wanted
        low, high = (low, middle) if too_many else (middle, high)
    return states((low + high) / 2)
