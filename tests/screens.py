"""Heads, states and checks for the tests of the certified head. Expected values come from a float64 product."""

import functools
import math

import torch
import torch.nn.functional as F

from logitsurgery.runtime_patch.heads.demand import probe_roles
from logitsurgery.runtime_patch.heads.dense import DenseHead
from logitsurgery.runtime_patch.heads.rescued import RescuedHead
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.runtime_patch.kernels.interface import EXACT, UNRANKED, Step

KINDS = ("random", "heavy-tailed", "close", "outlier rows", "outlier columns", "low rank", "repeated")


def rows_of(kind, vocab, hidden_size, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    rows = normal(vocab, hidden_size)
    if kind == "heavy-tailed":
        rows = rows / normal(vocab, hidden_size, 3).square().mean(2).sqrt() * (normal(vocab, 1) / 2).exp()
    elif kind == "close":  # A twentieth of the rows differ by less than their rounding.
        rows[::20] = 2 * rows[0] + 0.02 * rows[::20]
    elif kind == "outlier rows":
        rows[vocab // 2] *= 10_000
        rows[-3:] = 0
    elif kind == "outlier columns":
        rows[:, 1::37] *= 100
    elif kind == "low rank":
        rows = normal(vocab, 3) @ normal(3, hidden_size) + 5
    elif kind == "repeated":
        rows = rows[torch.arange(vocab) % max(1, vocab // 9)]
    return rows / hidden_size**0.5


def states_for(rows, count, seed=0, spread=3.0):
    """Half of each state points at one row, the first state at row 0. The logits have about this spread."""
    generator = torch.Generator().manual_seed(seed + 1)
    rows = rows.float().cpu()
    tokens = torch.randint(len(rows), (count,), generator=generator) * torch.arange(count).clamp(max=1)
    states = F.normalize(rows[tokens]) + F.normalize(torch.randn(count, rows.shape[1], generator=generator))
    logits = states @ rows.T
    typical = (logits - logits.median(1, keepdim=True).values).abs().quantile(0.68, 1, keepdim=True)
    return states * spread / typical.clamp(min=1e-3)


def rescued(weight, bias=None, transform=None, tokens=None, **settings):
    product = functools.partial(F.linear, weight=weight, bias=bias)
    dense = DenseHead(weight, bias, product, transform or Transform(), tokens or range(len(weight)))
    return RescuedHead("test", dense, RescueSettings(**{"max_states": 1000, **settings}))


def step_of(states, weight):
    """The least that `Kernel.estimate` needs."""
    return Step(states, weight, None, ((1, 1.0, math.inf),), 8, 1.0, 0.0, weight.dtype)


def roles_of(flags, states):
    """The roles of a sampler that bans the UNRANKED tokens of these states, and biases those that are EXACT too."""
    flags = flags[list(states)]

    def edit(logits):
        return (logits + (flags & EXACT != 0)).masked_fill(flags == UNRANKED, -math.inf)

    return probe_roles(edit, states, flags.shape[1], flags.device)


def true_logits(states, weight, bias=None):
    return F.linear(states.double(), weight.double(), None if bias is None else bias.double())


def is_exact(found, states, weight, bias=None):
    """[M, V] bool. A right logit may be off by its own rounding, and by that of an fp32 sum."""
    expected = true_logits(states, weight, bias)
    summing = 1e-6 * (states.double().abs() @ weight.double().abs().T + expected.abs())
    return (found.double() - expected).abs() <= torch.finfo(found.dtype).eps * expected.abs() + summing


def top_is_exact(found, states, weight, bias=None, top_k=20, ranked=None):
    """Whether the best tokens of both the true logits and the found ones are all exact."""
    exact, top_k = is_exact(found, states, weight, bias), min(top_k, len(weight))
    if ranked is not None:
        exact |= ~ranked
    for logits in (true_logits(states, weight, bias), found.double()):
        best = (logits if ranked is None else logits.masked_fill(~ranked, -math.inf)).topk(top_k).indices
        if not exact.gather(1, best).all():
            return False
    return True


def total_variation(first, second, temperature=1.0):
    first, second = ((logits.double() / temperature).softmax(1) for logits in (first, second))
    return (first - second).abs().sum(1) / 2
