"""What an engine is about to do with one step of the head."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from logitsurgery.runtime_patch.kernels.interface import PROBE
from logitsurgery.runtime_patch.kernels.noise import Noise
from logitsurgery.runtime_patch.kernels.sampling import Sampling


@dataclass(frozen=True)
class Edits:
    """The engine's masks, biases and penalties for one step. The head runs them on a *probe*, in place of logits.

    A probe is [len(states), vocab] fp32. Where the head draws the token, the tokens that `mark` names have their
    exact logits in it. The edits then run once, and leave those tokens' edited logits, and -inf for banned ones.
    """

    states: tuple[int, ...]  # The states that have an edit, in ascending order.
    vocab: int
    apply: Callable[[Tensor], Tensor]  # Treats each logit on its own, keeps no state, and may work in place.
    # Writes NaN into the probe for every token that `apply` may change other than by a ban. None if there are none.
    mark: Callable[[Tensor], object] | None = None
    # A last mask that depends on the best logit of some tokens. Its arguments are the probe, and a function from a
    # probe to the [M] best logits of the tokens which that probe allows.
    mask_by_best: Callable[[Tensor, Callable[[Tensor], Tensor]], object] | None = None

    def new_probe(self, device: torch.device) -> Tensor:
        return torch.full((len(self.states), self.vocab), PROBE, dtype=torch.float32, device=device)


@dataclass(eq=False)
class Plan:
    """How one step is sampled.

    With `noise`, the head draws the tokens. Without, it returns logits whose top k are exact.
    """

    samplings: tuple[Sampling, ...]  # One for each state, or one for them all.
    edits: Edits | None = None
    noise: Callable[[], Noise] | None = None  # Not called if every state is greedy.
    generators: Sequence[torch.Generator] = ()  # The generators that `noise` advances. A dense step rewinds them.
    is_engines_noise: bool = True  # False if the engine uses other noise for some request that has no seed.

    # The head sets at most one of `tokens` and `audit`.
    tokens: Tensor | None = None  # [M] int64. The engine must use these tokens, and is given no logits.
    audit: Callable[[Tensor], None] | None = None  # The engine must sample as usual, and pass its tokens to `audit`.


def mark_tokens(probe: Tensor, tokens_by_row: Iterable[tuple[int, Sequence[int]]]) -> None:
    """An `Edits.mark` for tokens that are listed on the host."""
    width, places = probe.shape[1], []
    for row, tokens in tokens_by_row:
        ids = torch.tensor(tokens, dtype=torch.int64, device="cpu")
        places.append(ids[(ids >= 0) & (ids < width)] + row * width)
    if places:
        probe.view(-1).index_fill_(0, to_device(torch.cat(places), probe.device), torch.nan)


def to_device(on_host: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to `device` without waiting for the device."""
    return on_host if device.type == "cpu" else on_host.pin_memory().to(device, non_blocking=True)
