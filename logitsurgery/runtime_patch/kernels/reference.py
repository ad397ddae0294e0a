"""The arithmetic of one step, in plain torch. This is the definition that every kernel is checked against."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from logitsurgery.runtime_patch.kernels.basis import LEAD, Basis, rotate, round_up
from logitsurgery.runtime_patch.kernels.interface import (
    EXACT,
    GROUPS,
    NO_TOKEN,
    PROBE,
    SIGMAS,
    UNRANKED,
    Drawn,
    Estimates,
    Reading,
    Step,
    new_drawn,
)
from logitsurgery.runtime_patch.kernels.sampling import Sampling, is_right_token, plain_draw, scores_of
from logitsurgery.runtime_patch.kernels.screen import Encoder, Rounded, Screen

_RESCORED_VALUES = 1 << 20  # Rows are gathered for rescoring this many weights at a time.


@dataclass(frozen=True)
class StatesInBasis:
    """M states in the screen's basis."""

    codes: Tensor  # [M, D] whole numbers from -127 to 127
    step: Tensor  # [M, 1] the value of one code
    lost: Tensor  # [M] the length of what rounding took off, in steps
    lead: Tensor  # [M, LEAD]
    shared: Tensor  # [M, 1] the product with the mean row, which is part of every logit

    @property
    def lengths(self) -> Tensor:
        return torch.stack([self.step[:, 0] * self.codes.norm(dim=1), self.lead.norm(dim=1)], 1)


def _finest_step(rest: Tensor) -> Tensor:
    return rest.abs().amax(1, keepdim=True) / 127


def move(basis: Basis, states: Tensor, step_of: Callable[[Tensor], Tensor] = _finest_step) -> StatesInBasis:
    scaled = F.pad(states.float(), (0, basis.width - states.shape[1])) * basis.column_scale
    lead, shared = (scaled @ basis.lead.T).split(LEAD, 1)
    rest = rotate(scaled - lead @ basis.lead[:LEAD], basis.signs, basis.left, basis.right)
    step = step_of(rest)
    steps = (rest / step).nan_to_num(0, 0, 0)
    codes = steps.round()
    return StatesInBasis(codes, step, (steps - codes).norm(dim=1), lead * basis.lead_balance, shared)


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


def readings(encoder: Encoder, rows: Tensor, bits: int, states: Tensor) -> list[Reading]:
    """The estimates of `rows` from a screen that is read in one pass, without the bias."""
    rounded = encoder.round(rows, bits)
    found = estimate(encoder.basis, rounded, bits, states)
    return [Reading(found.values, sigma_of(rounded.error, rounded.lead_scale, found.lengths))]


def read(screen: Screen, estimates: Estimates, rows: Tensor) -> list[Reading]:
    """A `Reading` of `rows` from a kernel's own estimates, with the bias."""
    return [
        Reading(estimates.values[:, rows], sigma_of(screen.error[rows], screen.lead_scale[rows], estimates.lengths))
    ]


def certify(screen: Screen, estimates: Estimates, step: Step) -> tuple[Tensor, Tensor]:
    """Replace every estimate that could matter by the exact logit. See `Kernel.certify`.

    Engines pad their batches with states that are zero or hold garbage, and those need no search. The estimates of a
    zero state are exact, but for the rows that are not finite. A state that is not finite gets NaN for every logit.
    """
    count, top_k = len(step.rows), step.sampling_table()[:, 1:2].to(step.states.device)
    values, roles = estimates.values[:, :count], step.roles()
    sigma = sigma_of(screen.error[:count], screen.lead_scale[:count], estimates.lengths)
    is_zero, is_finite = (step.states == 0).all(1, keepdim=True), step.states.isfinite().all(1, keepdim=True)
    is_ordinary = is_finite & ~is_zero
    ranked = (roles & UNRANKED == 0) & is_ordinary

    is_seed, seed_logits = _seeds(values.masked_fill(~ranked, -torch.inf), step)
    threshold = _threshold(seed_logits, top_k, step)
    # Written with a negation, so that a NaN anywhere makes the row exact.
    may_be_top = ~(values + SIGMAS * sigma < threshold)
    chosen = is_seed | values.isneginf() | (roles & EXACT != 0) | (ranked & may_be_top)

    largest = torch.finfo(step.dtype).max
    logits = values.clamp(-largest, largest)
    if not is_ordinary.all():
        logits = torch.where(is_ordinary, logits, values.masked_fill(~is_finite, torch.nan))
        chosen = torch.where(is_ordinary, chosen, is_zero & screen.error[:count].isinf())
    states, rows = chosen.nonzero().T
    logits[states, rows] = _rescore(step, states, rows)
    return F.pad(logits.to(step.dtype), (0, step.padding)), chosen.sum(1, dtype=torch.int32)


def _seeds(ranked_values: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """Rescore the best groups' best rows. Returns a [M, V] mask of them, and their [M, seeds] logits, best first."""
    batch, count = ranked_values.shape
    padded = F.pad(ranked_values, (0, round_up(count, GROUPS) - count), value=-torch.inf)
    group_best, turn = padded.masked_fill(padded.isnan(), -torch.inf).view(batch, -1, GROUPS).max(1)
    # A tie goes to the lower row within a group, and to the lower group between groups.
    best, groups = (part[:, : step.seeds] for part in group_best.sort(descending=True, stable=True))
    found = best > -torch.inf
    states = found.nonzero()[:, 0]
    rows = (turn.gather(1, groups) * GROUPS + groups)[found]
    logits = torch.full_like(best, -torch.inf)
    exact = _rescore(step, states, rows)
    logits[found] = exact.masked_fill(~exact.isfinite(), -torch.inf)
    is_seed = torch.zeros_like(ranked_values, dtype=torch.bool)
    is_seed[states, rows] = True
    return is_seed, logits.sort(descending=True).values


def _final(logits: Tensor, step: Step) -> Tensor:
    """Logits after the scale and the soft cap, without the engine's rounding."""
    scaled = logits * step.scale
    return torch.tanh(scaled / step.cap) * step.cap if step.cap else scaled


def _threshold(seed_logits: Tensor, top_k: Tensor, step: Step) -> Tensor:
    """[M, 1] a logit below which a row can neither be among the top k, nor tie with a row that is."""
    kth = _final(seed_logits.gather(1, top_k.long() - 1), step)
    lowered = kth - step.rounding * kth.abs()
    if step.cap:
        lowered = torch.atanh((lowered / step.cap).clamp(min=-1)) * step.cap
    return lowered / step.scale


def final_logits(step: Step, logits: Tensor) -> Tensor:
    """The fp32 logits that the sampler is given, from the head's raw output."""
    logits = logits.to(step.rounds_to or step.dtype)
    if step.finals is None:
        return _final(logits.float(), step)
    return step.finals[logits.view(torch.int16).int() & 0xFFFF]


def after_edits(step: Step, finals: Tensor) -> Tensor:
    """Apply the edits and bans to `finals`, in place. Returns the [M, V] logits that `draw` samples from."""
    if step.probe is not None:
        finals[list(step.edited)] = torch.where(step.probe == PROBE, finals[list(step.edited)], step.probe)
    return finals if step.banned is None else finals.masked_fill_(step.banned[: len(step.rows)].bool(), -torch.inf)


def fill_probe(step: Step) -> None:
    """Replace each NaN in `step.probe` by that token's final logit. See `Kernel.fill_probe`."""
    assert step.probe is not None
    places, rows = step.probe.isnan().nonzero().T
    step.probe[places, rows] = _exact_finals(step, rows.new_tensor(step.edited)[places], rows)


def draw(screen: Screen, estimates: Estimates, step: Step) -> Drawn:
    """The plain sampler's token, from the rows whose upper bounds let them matter. See `Kernel.draw`.

    Only the token is defined here. A kernel may find it by rescoring other rows, and fewer.
    """
    count, drawn = len(step.rows), new_drawn(step)
    sigma = sigma_of(screen.error[:count], screen.lead_scale[:count], estimates.lengths)
    bounds = _final(estimates.values[:, :count] + SIGMAS * sigma, step)
    bounds = (bounds * (1 + step.rounding * bounds.sign())).nan_to_num(math.inf, math.inf, -math.inf)
    all_exact = step.roles() != 0
    for state, (logits, is_exact) in enumerate(zip(after_edits(step, bounds), all_exact, strict=True)):
        sampling, rescored, wanted = step.sampling_of(state), 0, 32
        noise = step.noise.exponentials(state, count).to(logits.device) if step.noise else torch.ones_like(logits)
        while (may_matter := _may_matter(logits, noise, sampling) & ~is_exact).any():
            rows = scores_of(logits, noise, sampling) if _has_no_cut_off(sampling) else logits
            rows = rows.masked_fill(is_exact, -math.inf).topk(min(wanted, count)).indices
            rows = torch.cat([rows[~is_exact[rows]], may_matter.nonzero()[:1, 0]]).unique()
            logits[rows], is_exact[rows] = _exact_finals(step, torch.full_like(rows, state), rows), True
            rescored, wanted = rescored + len(rows), 2 * wanted
        token = plain_draw(logits, noise, sampling) if logits.max().isfinite() else NO_TOKEN
        drawn.tokens[state], drawn.logits[state], drawn.rescored[state] = token, logits[token], rescored
    return drawn


def dense_logits(step: Step) -> Tensor:
    """[M, V] fp32: every logit, as rescoring would give it."""
    chunks = step.rows.split(max(1, _RESCORED_VALUES // step.rows.shape[1]))
    products = torch.cat([step.states.float() @ chunk.float().T for chunk in chunks], 1)
    products = products.to(step.rounds_to or products.dtype).float()
    return products if step.bias is None else products + step.bias


def wrong_tokens(step: Step, tokens: Tensor, dense: Tensor) -> Tensor:
    """[M] bool: the tokens that the plain sampler can't draw from the head's `dense` logits, even by their rounding."""
    count, wrong = len(step.rows), []
    finals = final_logits(step, dense[:, :count])
    # A logit near zero is a sum of large terms, so its last bits are those of the largest logit, masked or not.
    summing = 2e-5 * finals.nan_to_num(0, 0, 0).abs().amax(1)
    rounding = step.rounding * finals.gather(1, tokens.clamp(0, count - 1)[:, None])[:, 0].abs()
    slacks = (summing + rounding).nan_to_num(0, 0, 0).tolist()
    for state, (token, logits) in enumerate(zip(tokens.tolist(), after_edits(step, finals).cpu(), strict=True)):
        noise, best = step.noise.exponentials(state, count) if step.noise else None, float(logits.max())
        slack = max(slacks[state], step.rounding * abs(best))
        wrong.append(math.isfinite(best) and not is_right_token(token, logits, noise, step.sampling_of(state), slack))
    return torch.tensor(wrong, device=tokens.device)


def _has_no_cut_off(sampling: Sampling) -> bool:
    return not (sampling.top_k or sampling.min_p)


def _may_matter(bounds: Tensor, noise: Tensor, sampling: Sampling) -> Tensor:
    """[V] bool: the tokens to rescore. Once their bounds are exact logits, no other token can change the draw."""
    if _has_no_cut_off(sampling):
        scores = scores_of(bounds, noise, sampling)
        return scores == scores.max()
    if sampling.top_k:
        return bounds >= bounds.topk(min(sampling.top_k, len(bounds))).values[-1]
    return bounds >= bounds.max() + sampling.temperature * math.log(sampling.min_p)


def _exact_finals(step: Step, states: Tensor, rows: Tensor) -> Tensor:
    return final_logits(step, _rescore(step, states, rows, step.rounds_to))


def _rescore(step: Step, states: Tensor, rows: Tensor, rounds_to: torch.dtype | None = None) -> Tensor:
    """The exact fp32 logit of each pair of a state and a row. The pairs are sorted by state."""
    exact = torch.empty(len(rows), dtype=torch.float32, device=rows.device)
    done, chunk = 0, max(1, _RESCORED_VALUES // step.rows.shape[1])
    counts = states.bincount(minlength=len(step.states)).tolist()
    for state, its_rows in zip(step.states.float(), rows.split(counts), strict=True):
        for some in its_rows.split(chunk):
            exact[done : done + len(some)] = step.rows.index_select(0, some).float() @ state
            done += len(some)
    exact = exact.to(rounds_to or exact.dtype).float()
    return exact if step.bias is None else exact + step.bias[rows]
