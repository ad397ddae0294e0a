"""Checks a kernel against the reference, on the head that the kernel is about to serve.

Triton compiles anew on each machine, torch's int4 layout is private, and compilers differ. So no kernel is trusted
until it has given the reference's results here.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from logitsurgery.runtime_patch.kernels import planes, reference
from logitsurgery.runtime_patch.kernels.cpu import NativeKernel
from logitsurgery.runtime_patch.kernels.interface import (
    EXACT,
    PROBE,
    SIGMAS,
    UNRANKED,
    Estimates,
    Kernel,
    Reading,
    Step,
)
from logitsurgery.runtime_patch.kernels.noise import Noise, NoiseKind, random_noise
from logitsurgery.runtime_patch.kernels.sampling import GREEDY, Sampling
from logitsurgery.runtime_patch.kernels.screen import Encoder, Screen

_SAMPLED_ROWS = 509  # A prime, so that the sample meets every place in a tile.
_LISTS = (Sampling(top_k=20), GREEDY, Sampling(top_k=5))
_DRAWS = (Sampling(4.0), Sampling(12.0, top_k=20, top_p=0.8), Sampling(4.0, min_p=0.1), GREEDY)


class WrongKernel(Exception):
    """A kernel disagrees with the reference."""


def check_kernel(kernel: Kernel, screen: Screen, encoder: Encoder, template: Step) -> None:
    """Raise if the kernel is wrong. `template` gives the head, and states like those that the kernel will see."""
    for step in checked_steps(kernel, template):
        if step.draws:
            check_tokens(kernel, screen, step)
            continue
        if step.edited:
            check_estimates(kernel, screen, encoder, step)
        # The reference does not say which rows a two-plane kernel rescores, so only its exact logits are checked.
        (check_top_k if isinstance(kernel, NativeKernel) else check_logits)(kernel, screen, step)


def checked_steps(kernel: Kernel, template: Step) -> Iterator[Step]:
    """Steps that together run every variant of a kernel's code that a request could run."""
    device, count = template.states.device, len(template.rows)
    places = torch.arange(2 * count, device=device).view(2, count)
    probe = torch.full_like(places, PROBE, dtype=torch.float32)
    probe.masked_fill_(places % 7 == 0, -torch.inf).masked_fill_(places % 101 == 0, 0)
    for batch in kernel.checked_batches:
        states = template.states[torch.arange(batch, device=device) % len(template.states)]
        samplings = (GREEDY,) * (batch - len(_LISTS)) + _LISTS
        yield replace(template, states=states, samplings=samplings, edited=(0, batch - 1), probe=probe)
    states = template.states[:1].repeat(3, 1)
    states[1], states[2, 0] = 0, torch.inf
    yield replace(template, states=states, samplings=_LISTS[:1])

    batch, generator = len(_DRAWS), torch.Generator(device).manual_seed(0)
    states = template.states[torch.arange(batch, device=device) % len(template.states)]
    table = torch.empty((batch, count), dtype=torch.float32, device=device).exponential_(generator=generator)
    for noise in (random_noise(batch, device, generator), Noise(NoiseKind.EXPONENTIAL, table)):
        marked = probe.masked_fill(places % 103 == 0, torch.nan)
        yield replace(template, states=states, samplings=_DRAWS, edited=(1, 2), probe=marked, draws=True, noise=noise)


def readings_of(kernel: Kernel, screen: Screen, step: Step, rows: Tensor) -> list[Reading]:
    """A kernel's estimates of `rows`, once for each pass that the kernel makes over its screen."""
    if isinstance(kernel, NativeKernel):
        return kernel.read(screen, step, rows)
    return reference.read(screen, kernel.estimate(screen, step), rows)


def expected_readings(kernel: Kernel, encoder: Encoder, rows: Tensor, states: Tensor) -> list[Reading]:
    """The reference's counterpart of `readings_of`, from the weights in `rows` and without the bias."""
    if isinstance(kernel, NativeKernel):
        return planes.readings(encoder.basis, planes.round_to_planes(encoder, rows), states)
    return reference.readings(encoder, rows, kernel.bits, states)


def check_estimates(kernel: Kernel, screen: Screen, encoder: Encoder, step: Step) -> None:
    """Check on a sample of rows that the kernel's estimates match the reference's, and lie within their bounds."""
    device = step.rows.device
    sample = torch.linspace(0, len(step.rows) - 1, _SAMPLED_ROWS, dtype=torch.float64, device="cpu").long().to(device)
    bias = step.bias[sample].float() if step.bias is not None else torch.zeros((), device=device)
    exact = step.states.float() @ step.rows[sample].float().T
    wanted = expected_readings(kernel, encoder, step.rows[sample], step.states)
    for found, expected in zip(readings_of(kernel, screen, step, sample), wanted, strict=True):
        is_bounded = expected.sigma.isfinite() & bias.isfinite()
        values, sigma, estimates = (
            (found.values - bias)[is_bounded],
            expected.sigma[is_bounded],
            expected.values[is_bounded],
        )
        sizes = estimates.abs() + estimates.abs().mean() + bias.abs().expand_as(exact)[is_bounded]
        # A value on the edge between two codes may be rounded either way, which moves an estimate by part of a sigma.
        gaps = ((values - estimates).abs() - kernel.product_rounding * sizes).clamp(min=0)
        is_near = (gaps <= 0.05 * sigma) & torch.isclose(found.sigma[is_bounded], sigma, rtol=0.03, atol=0)
        if (~is_near).sum() > 0.05 * len(is_near):
            raise WrongKernel("its estimates are not the reference's")
        if not ((values - exact[is_bounded]).abs() <= (SIGMAS + 1) * sigma + 1e-4 * sizes).all():
            raise WrongKernel("its estimates lie outside their bounds")


def check_top_k(kernel: Kernel, screen: Screen, step: Step) -> None:
    """Check that the kernel's logits match the dense product's in the top k of either, and at each edited token."""
    found = kernel.certify(screen, kernel.estimate(screen, step), step)[0][:, : len(step.rows)].float()
    dense, roles = reference.dense_logits(step).to(step.dtype).float(), step.roles()
    size = dense.nan_to_num(0, 0, 0).abs().mean(1, keepdim=True)
    is_same = (found == dense) | ((found - dense).abs() <= 4 * step.rounding * (dense.abs() + size))
    is_same |= found.isnan() & dense.isnan()
    for state in step.states.isfinite().all(1).nonzero()[:, 0].tolist():
        is_unranked, top_k = roles[state] & UNRANKED != 0, min(step.sampling_of(state).top_k, len(step.rows))
        tops = [one[state].masked_fill(is_unranked, -torch.inf).topk(top_k).indices for one in (found, dense)]
        is_right = is_same[state] | (is_unranked & (roles[state] & EXACT == 0))
        if not (is_right[torch.cat(tops)].all() and is_right[is_unranked].all()):
            raise WrongKernel("its logits are not the reference's")


def check_logits(kernel: Kernel, screen: Screen, step: Step) -> None:
    """Check that, from the same estimates, the kernel rescores the same rows as the reference and gives its logits."""
    estimates = kernel.estimate(screen, step)
    expected, expected_counts = reference.certify(screen, Estimates(estimates.values.clone(), estimates.lengths), step)
    found, counts = kernel.certify(screen, estimates, step)
    expected, found = expected.float(), found.float()
    size = expected.nan_to_num(0, 0, 0).abs().mean(1, keepdim=True)
    same = (found == expected) | ((found - expected).abs() <= 4 * step.rounding * (expected.abs() + size))
    same |= found.isnan() & expected.isnan()
    top = expected[:, : len(step.rows)].masked_fill(step.roles() & UNRANKED != 0, -torch.inf).argmax(1, keepdim=True)
    # A row on the very edge of a bound may fall on either side of it.
    spare = 2 + expected_counts // 50
    if not (same.gather(1, top).all() and ((~same).sum(1) <= spare).all()):
        raise WrongKernel("its logits are not the reference's")
    if not ((counts - expected_counts).abs() <= spare).all():
        raise WrongKernel("it rescores other rows than the reference")


def check_tokens(kernel: Kernel, screen: Screen, step: Step) -> None:
    """Check that the kernel fills the probe as the reference does, and draws the plain sampler's tokens."""
    assert step.probe is not None
    expected = replace(step, probe=step.probe.clone())
    reference.fill_probe(expected)
    kernel.fill_probe(step)
    assert expected.probe is not None
    size = float(expected.probe.nan_to_num(0, 0, 0).abs().max())
    if not torch.allclose(step.probe, expected.probe, 2 * step.rounding, 1e-4 * size, equal_nan=True):
        raise WrongKernel("its exact logits are not the reference's")
    drawn = kernel.draw(screen, step)
    if reference.wrong_tokens(step, drawn.tokens, reference.dense_logits(step)).any():
        raise WrongKernel("its tokens are not the reference's")
