"""Heads, states and checks for the tests of the certified head. Expected values come from a float64 product."""

import functools
import math

import torch
import torch.nn.functional as F

from logitsurgery.runtime_patch.heads.dense import DenseHead
from logitsurgery.runtime_patch.heads.lifecycle import Rescue
from logitsurgery.runtime_patch.heads.plan import Edits, Plan
from logitsurgery.runtime_patch.heads.rescued import RescuedHead
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.runtime_patch.kernels.interface import EXACT, UNRANKED, Step
from logitsurgery.runtime_patch.kernels.noise import Noise, NoiseKind
from logitsurgery.runtime_patch.kernels.sampling import AFTER_MIN_P, AFTER_TOP_K, GREEDY, Sampling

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


def flat_states(rows, count, seed=0, spread=2.0):
    """States that favour no token, so that a draw has many to choose from."""
    states = torch.randn(count, rows.shape[1], generator=torch.Generator().manual_seed(seed + 2))
    typical = (states @ rows.float().cpu().T).abs().quantile(0.68, 1, keepdim=True)
    return (states * spread / typical.clamp(min=1e-3)).to(rows)


def _dense_head(weight, bias=None, transform=None, tokens=None):
    product = functools.partial(F.linear, weight=weight, bias=bias)
    return DenseHead(weight, bias, product, transform or Transform(), tokens or range(len(weight)))


def rescued(weight, bias=None, transform=None, tokens=None):
    return RescuedHead("test", _dense_head(weight, bias, transform, tokens), RescueSettings(max_states=1000))


def audited(weight, share=0.0, untested=None):
    """A head as an engine calls it."""
    settings = RescueSettings(max_states=1000, audit=share)
    return Rescue("test", functools.partial(_dense_head, weight), settings, untested=untested)


def top_plan(*top_k, edits=None):
    return Plan(tuple(Sampling(top_k=one) for one in top_k or (20,)), edits)


def top_logits(head, states, *top_k, edits=None):
    """The head's logits, with a top k for each state or one for them all. The default is 20."""
    return head.certify(head.options[0], states, top_plan(*top_k, edits=edits))[1]


def table_noise(batch, vocab, seed=0, device="cpu"):
    values = torch.empty(batch, vocab).exponential_(generator=torch.Generator().manual_seed(seed))
    return Noise(NoiseKind.EXPONENTIAL, values.to(device))


def drawn_tokens(head, states, samplings, noise, edits=None):
    return head.draw(head.options[0], states, Plan(tuple(samplings), edits, lambda: noise))[1].tokens.tolist()


def token_by_sorting(logits, exponentials, sampling):
    """The engines' sampler, as they write it: sort, cut, normalize, and divide by the noise."""
    if sampling.temperature == 0:
        return int(logits.argmax())
    ascending, tokens = (logits.double().cpu() / sampling.temperature).sort(stable=True)
    chances = ascending.softmax(0)
    by_top_k = ascending < ascending[-min(sampling.top_k, len(tokens))] if sampling.top_k else chances < 0
    by_min_p = chances < sampling.min_p * chances[-1]
    earlier = (by_top_k & bool(sampling.top_p_order & AFTER_TOP_K)) | (
        by_min_p & bool(sampling.top_p_order & AFTER_MIN_P)
    )
    by_top_p = ascending.masked_fill(earlier, -math.inf).softmax(0).cumsum(0) <= 1 - sampling.top_p
    by_top_p[-1] = False
    chances = chances.masked_fill(by_top_k | by_min_p | by_top_p, 0)
    return int(tokens[(chances / exponentials.cpu()[tokens]).argmax()])


def tokens_by_sorting(logits, samplings, noise):
    each = samplings * (len(logits) // len(samplings))
    vocab = logits.shape[1]
    return [token_by_sorting(row, noise.exponentials(at, vocab), each[at]) for at, row in enumerate(logits)]


def step_of(states, weight):
    """The least that `Kernel.estimate` needs."""
    return Step(states, weight, None, (GREEDY,), 1.0, 0.0, weight.dtype)


def edits_of(flags, states):
    """Edits that ban the UNRANKED tokens of these states, and bias those that are EXACT too."""
    flags = flags[list(states)]

    def apply(logits):
        return (logits + (flags & EXACT != 0)).masked_fill(flags == UNRANKED, -math.inf)

    return Edits(tuple(states), flags.shape[1], apply, lambda probe: probe.masked_fill_(flags & EXACT != 0, math.nan))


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
