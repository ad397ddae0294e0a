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
    apply: Callable[[Tensor], Tensor]  # It treats each logit on its own, keeps no state, and may work in place.
    # Writes NaN into the probe for every token that `apply` may change other than by banning it. None if there is none.
    mark: Callable[[Tensor], object] | None = None
    # A last mask, which depends on some tokens' best logit. It is given the probe, and a function from a probe to the
    # [M] best logits of the tokens which that probe allows.
    mask_by_best: Callable[[Tensor, Callable[[Tensor], Tensor]], object] | None = None

    def new_probe(self, device: torch.device) -> Tensor:
        return torch.full((len(self.states), self.vocab), PROBE, dtype=torch.float32, device=device)


@dataclass(eq=False)
class Plan:
    """With `noise`, the head draws the tokens. Without, it gives the engine logits whose top k are exact."""

    samplings: tuple[Sampling, ...]  # One for each state, or one for them all.
    edits: Edits | None = None
    noise: Callable[[], Noise] | None = None  # It is not called if every state is greedy.
    generators: Sequence[torch.Generator] = ()  # Those that `noise` advances. A step that ends dense winds them back.
    is_engines_noise: bool = True  # If not, the engine draws otherwise for some request that has no seed.

    # The head sets at most one of these two.
    tokens: Tensor | None = None  # [M] int64. The engine must take these, and has been given no logits.
    audit: Callable[[Tensor], None] | None = None  # The engine must sample as usual, and call this with its tokens.


def mark_tokens(probe: Tensor, tokens_by_row: Iterable[tuple[int, Sequence[int]]]) -> None:
    """An `Edits.mark` for tokens that are listed on the host."""
    width, places = probe.shape[1], []
    for row, tokens in tokens_by_row:
        ids = torch.tensor(tokens, dtype=torch.int64, device="cpu")
        places.append(ids[(ids >= 0) & (ids < width)] + row * width)
    if places:
        probe.view(-1).index_fill_(0, to_device(torch.cat(places), probe.device), torch.nan)


def to_device(on_host: Tensor, device: torch.device) -> Tensor:
    """A copy that does not wait for the device."""
    return on_host if device.type == "cpu" else on_host.pin_memory().to(device, non_blocking=True)
