"""The arithmetic of one step, in plain torch. It is the definition: every kernel is held to it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from logitsurgery.runtime_patch.kernels.basis import LEAD, Basis, rotate, round_up
from logitsurgery.runtime_patch.kernels.interface import EXACT, LEVELS, SIGMAS, UNRANKED, Estimates, Step
from logitsurgery.runtime_patch.kernels.screen import Rounded, Screen

_RESCORED_VALUES = 1 << 20  # Rows are gathered for rescoring this many weights at a time.


@dataclass(frozen=True)
class StatesInBasis:
    """M states in the screen's basis."""

    codes: Tensor  # [M, D] whole numbers from -127 to 127
    step: Tensor  # [M, 1] the value of one code
    lead: Tensor  # [M, LEAD]
    shared: Tensor  # [M, 1] the product with the mean row, which is part of every logit

    @property
    def lengths(self) -> Tensor:
        return torch.stack([self.step[:, 0] * self.codes.norm(dim=1), self.lead.norm(dim=1)], 1)


def move(basis: Basis, states: Tensor) -> StatesInBasis:
    scaled = F.pad(states.float(), (0, basis.width - states.shape[1])) * basis.column_scale
    lead, shared = (scaled @ basis.lead.T).split(LEAD, 1)
    rest = rotate(scaled - lead @ basis.lead[:LEAD], basis.signs, basis.left, basis.right)
    step = rest.abs().amax(1, keepdim=True) / 127
    return StatesInBasis((rest / step).nan_to_num(0, 0, 0).round(), step, lead * basis.lead_balance, shared)


def combine(moved: StatesInBasis, products: Tensor, lead_codes: Tensor, scale: Tensor, lead_scale: Tensor) -> Tensor:
    """[M, N] estimates, without the bias, from the products of the states' codes with the rows' centred codes."""
    return products.float() * moved.step * scale + (moved.lead @ lead_codes.float().T) * lead_scale + moved.shared


def estimate(basis: Basis, rounded: Rounded, bits: int, states: Tensor) -> Estimates:
    moved = move(basis, states)
    products = moved.codes @ (rounded.codes.float() - (2**bits - 1) / 2).T
    return Estimates(combine(moved, products, rounded.lead_codes, rounded.scale, rounded.lead_scale), moved.lengths)


def sigma_of(error: Tensor, lead_scale: Tensor, lengths: Tensor) -> Tensor:
    """[M, N] the standard deviation of each estimate's error.

    The lead's rounding is not random. Its worst case is 2 * lead_scale * |lead|, and dividing by SIGMAS gives the / 3.
    """
    return lengths[:, :1] * error + lengths[:, 1:] / 3 * lead_scale


def certify(screen: Screen, estimates: Estimates, step: Step) -> tuple[Tensor, Tensor]:
    """Replace every estimate that could matter by the exact logit. See `Kernel.certify`.

    Engines pad their batches with states that are zero or hold garbage, and those need no search. The estimates of a
    zero state are exact, but for the rows that are not finite. A state that is not finite gets NaN for every logit.
    """
    count, needs = len(step.rows), step.requests().to(step.states.device)
    values, roles = estimates.values[:, :count], step.roles()
    sigma = sigma_of(screen.error[:count], screen.lead_scale[:count], estimates.lengths)
    is_zero, is_finite = (step.states == 0).all(1, keepdim=True), step.states.isfinite().all(1, keepdim=True)
    is_ordinary = is_finite & ~is_zero
    ranked = (roles & UNRANKED == 0) & is_ordinary

    is_seed, seed_logits = _seeds(values.masked_fill(~ranked, -torch.inf), step)
    threshold = _threshold(seed_logits, needs[:, :1], step)
    # Written with a negation, so that a NaN anywhere makes the row exact.
    may_be_top = ~(values + SIGMAS * sigma < threshold)
    chosen = is_seed | values.isneginf() | (roles & EXACT != 0) | (ranked & may_be_top)
    corrected = values
    if any(tolerance < torch.inf for _, _, tolerance in step.needs):
        corrected, harmful = _weigh_tail(values, sigma, ranked & ~is_seed, chosen, seed_logits, needs, step)
        chosen |= harmful

    largest = torch.finfo(step.dtype).max
    logits = corrected.clamp(-largest, largest)
    if not is_ordinary.all():
        logits = torch.where(is_ordinary, logits, values.masked_fill(~is_finite, torch.nan))
        chosen = torch.where(is_ordinary, chosen, is_zero & screen.error[:count].isinf())
    states, rows = chosen.nonzero().T
    logits[states, rows] = _rescore(step, states, rows)
    return F.pad(logits.to(step.dtype), (0, step.padding)), chosen.sum(1, dtype=torch.int32)


def _seeds(ranked_values: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """Rescore the best groups' best rows. Returns a [M, V] mask of them, and their [M, seeds] logits, best first."""
    batch, count = ranked_values.shape
    padded = F.pad(ranked_values, (0, round_up(count, step.groups) - count), value=-torch.inf)
    group_best, turn = padded.masked_fill(padded.isnan(), -torch.inf).view(batch, -1, step.groups).max(1)
    # A tie goes to the lower row within a group, and to the lower group between groups.
    best, groups = (part[:, : step.seeds] for part in group_best.sort(descending=True, stable=True))
    found = best > -torch.inf
    states = found.nonzero()[:, 0]
    rows = (turn.gather(1, groups) * step.groups + groups)[found]
    logits = torch.full_like(best, -torch.inf)
    exact = _rescore(step, states, rows)
    logits[found] = exact.masked_fill(~exact.isfinite(), -torch.inf)
    is_seed = torch.zeros_like(ranked_values, dtype=torch.bool)
    is_seed[states, rows] = True
    return is_seed, logits.sort(descending=True).values


def _final(logits: Tensor, step: Step) -> Tensor:
    """Logits as the sampler will see them."""
    scaled = logits * step.scale
    return torch.tanh(scaled / step.cap) * step.cap if step.cap else scaled


def _threshold(seed_logits: Tensor, top_k: Tensor, step: Step) -> Tensor:
    """[M, 1] a logit below which a row can neither be among the top k, nor tie with one that is."""
    kth = _final(seed_logits.gather(1, top_k.long() - 1), step)
    lowered = kth - step.rounding * kth.abs()
    if step.cap:
        lowered = torch.atanh((lowered / step.cap).clamp(min=-1)) * step.cap
    return lowered / step.scale


def _weigh_tail(
    values: Tensor, sigma: Tensor, in_tail: Tensor, chosen: Tensor, seed_logits: Tensor, needs: Tensor, step: Step
) -> tuple[Tensor, Tensor]:
    """Returns corrected estimates, and a mask of the rows that would move the distribution too much."""
    temperature, tolerance = needs[:, 1:2], needs[:, 2:3]
    final, best = _final(values, step), _final(seed_logits[:, :1], step)
    slope = step.scale * (1 - (final / step.cap).square()) if step.cap else step.scale
    spread = (sigma * slope / temperature).clamp(max=SIGMAS)
    # The mean of exp(error) is exp(spread^2 / 2). Taking that out keeps the tail's total probability right.
    corrected = torch.where(tolerance.isinf(), values, values - sigma * spread / 2)
    mass = ((final - best) / temperature - spread.square() / 2).clamp(-80, 0).exp().masked_fill(~in_tail, 0)
    seed_mass = ((_final(seed_logits, step) - best) / temperature).exp().masked_fill(seed_logits.isneginf(), 0)
    total = mass.sum(1, keepdim=True) + seed_mass.sum(1, keepdim=True)

    # A row's expected part in the total variation is about 0.4 of its spread times its probability.
    harm = (mass * (0.4 * spread).clamp(max=1)).masked_fill(chosen, 0)
    # A row's level is the exponent of its harm, which is read from the float's bits.
    level = ((harm.view(torch.int32) >> 23) - (128 - LEVELS)).clamp(0, LEVELS - 1).long()
    harm_up_to = harm.new_zeros((len(harm), LEVELS)).scatter_add_(1, level, harm).cumsum(1)
    tolerated_levels = (harm_up_to <= tolerance * total).sum(1, keepdim=True)
    return corrected, in_tail & (level >= tolerated_levels) & ~tolerance.isinf()


def _rescore(step: Step, states: Tensor, rows: Tensor) -> Tensor:
    """The exact fp32 logit of each pair of a state and a row. The pairs are sorted by state."""
    exact = torch.empty(len(rows), dtype=torch.float32, device=rows.device)
    done, chunk = 0, max(1, _RESCORED_VALUES // step.rows.shape[1])
    counts = states.bincount(minlength=len(step.states)).tolist()
    for state, its_rows in zip(step.states.float(), rows.split(counts), strict=True):
        for some in its_rows.split(chunk):
            exact[done : done + len(some)] = step.rows.index_select(0, some).float() @ state
            done += len(some)
    return exact if step.bias is None else exact + step.bias[rows]
