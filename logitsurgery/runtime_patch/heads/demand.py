"""What a sampler is about to do with a step's logits, which decides the logits that must be exact."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from logitsurgery.runtime_patch.kernels.interface import PROBE

# The budget for the total variation by which estimates move a distribution. It keeps them below the effect of rounding
# to bf16 on real models. A logprob that is returned has the estimates in its normalizer, so it gets a smaller budget.
TOLERANCE = 0.002
LOGPROB_TOLERANCE = 0.0005
# To certify more top tokens than this, so many rows would be rescored that the dense product is faster.
LARGEST_TOP_K = 256
# Engines may report logprobs at temperature 1 whatever the request's is, and one budget can't serve two far apart.
_HOTTEST_WITH_LOGPROBS = 2.0


@dataclass(frozen=True)
class Need:
    """What one state's logits must satisfy."""

    top_k: int  # The number of best tokens that must be exact.
    temperature: float = 1.0
    tolerance: float = math.inf  # At that temperature. If it is infinite, only the top k matter.


@dataclass(frozen=True)
class Roles:
    """The tokens that the sampler will ban or change, for the states that have a mask or a penalty."""

    states: tuple[int, ...]  # In ascending order.
    probe: Tensor  # [len(states), vocabulary] fp32, as the sampler left it. The kernels read the roles from it.


@dataclass(frozen=True)
class Demand:
    needs: tuple[Need, ...]  # One for each state, or one for them all.
    roles: Roles | None = None  # From `probe_roles`.


@dataclass(frozen=True)
class Sampling:
    """One request's settings, in terms that every engine shares."""

    temperature: float  # 0 is greedy.
    top_k: int | None = None  # None if there is no cut-off.
    top_p_of_all: bool = False  # Whether top-p is measured on the whole distribution, even with a top k.
    logprobs: int | None = None  # The number of top logprobs that are returned beside the sampled token's.
    edits: bool = False  # Whether a mask, a bias or a penalty changes some logits first.
    grammar_only: bool = False  # Whether a grammar's mask is the only such edit.


def why_dense(sampling: Sampling) -> str | None:
    """What a request does that only the dense product can serve, if it does any such thing."""
    top_k = 1 if sampling.temperature == 0 else sampling.top_k
    if top_k is not None and top_k > LARGEST_TOP_K:
        return f"it has a top_k above {LARGEST_TOP_K}"
    if sampling.logprobs is None:
        return None
    if not 0 <= sampling.logprobs <= LARGEST_TOP_K:
        return f"it asks for more than {LARGEST_TOP_K} logprobs"
    if top_k is None:  # Any token may be sampled.
        return "it asks for logprobs, and samples with no top_k"
    if sampling.edits:  # After an edit, a token's rank depends on the whole tail.
        return "it asks for logprobs, and has a mask, a bias or a penalty"
    if sampling.temperature > _HOTTEST_WITH_LOGPROBS:
        return f"it asks for logprobs at a temperature above {_HOTTEST_WITH_LOGPROBS:g}"
    return None


def need_of(sampling: Sampling, exact_top: int) -> Need | None:
    """What a request needs of the screen, or None if only the dense product gives its answer."""
    if why_dense(sampling):
        return None
    greedy = sampling.temperature == 0 or sampling.top_k == 1
    top_k = 1 if greedy else sampling.top_k
    if top_k is not None and sampling.logprobs is not None:
        return Need(max(top_k, sampling.logprobs, exact_top), max(1.0, sampling.temperature), LOGPROB_TOLERANCE)
    if top_k is None:
        return Need(exact_top, sampling.temperature, TOLERANCE)
    if sampling.top_p_of_all and not greedy:
        return Need(top_k, sampling.temperature, LOGPROB_TOLERANCE)
    return Need(top_k)


def probe_roles(
    edit: Callable[[Tensor], Tensor | None], edited_states: Sequence[int], vocab: int, device: torch.device
) -> Roles:
    """Find the tokens that a sampler will ban or change, by letting it edit logits that are all the same.

    `edited_states` are the states of the step that have a mask or a penalty, in ascending order. `edit` is given
    [len(edited_states), vocab] fp32 logits. It must treat each logit on its own and keep no state, and may work in
    place. A changed token is made exact, and neither kind counts towards the top k. So whatever the edits are, the
    best k tokens afterwards are exact.
    """
    probe = torch.full((len(edited_states), vocab), PROBE, dtype=torch.float32, device=device)
    edited = edit(probe)
    return Roles(tuple(edited_states), probe if edited is None else edited.contiguous())
