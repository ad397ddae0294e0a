"""How a rescued head is tested: its settings, and its draws against the plain sampler on the dense logits."""

from dataclasses import replace

import torch
from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.heads.plan import Plan
from logitsurgery.runtime_patch.heads.rescued import RescuedHead
from logitsurgery.runtime_patch.heads.settings import RescueSettings, environment_settings
from logitsurgery.runtime_patch.kernels.noise import Noise, NoiseKind
from logitsurgery.runtime_patch.kernels.reference import final_logits, wrong_tokens
from logitsurgery.runtime_patch.kernels.sampling import GREEDY, Sampling
from logitsurgery.surgery.checkpoint.folder import Checkpoint

SAMPLINGS = {
    "no cut-off": Sampling(),
    "top_p": Sampling(top_p=0.95),
    "min_p": Sampling(min_p=0.05),
    "Qwen's defaults": Sampling(0.7, top_k=20, top_p=0.8),
    "Gemma's defaults": Sampling(top_k=64, top_p=0.95),
}


def rescue_settings(checkpoint: Checkpoint, rescue: bool) -> RescueSettings | None:
    """None if the model runs on its own head."""
    marker = checkpoint.marker
    if rescue and marker and not marker.rescue:
        raise SurgeryError(f"The head of {checkpoint.name} is pruned or quantized. --rescue needs the source model.")
    return replace(environment_settings(), audit=0.0) if rescue or (marker and marker.rescue) else None


def check_draws(head: RescuedHead, states: Tensor, first: int) -> dict[str, Tensor]:
    """Draws a greedy and a sampled token for each state. The kinds of sampling take turns, starting at index `first`.

    Returns whether either token was wrong, and the number of rows rescored for the sampled token.
    """
    option, dense = head.options[0], head.dense.product(states)
    kinds = [sampling for sampling in SAMPLINGS.values() if not option.kernel.cannot_draw(sampling)]
    samplings = tuple(kinds[(first + state) % len(kinds)] for state in range(len(states)))
    generator = torch.Generator(states.device).manual_seed(first)
    uniforms = torch.rand((len(states), len(head.rows)), generator=generator, device=states.device)
    noise = Noise(NoiseKind.EXPONENTIAL, uniforms.neg_().log1p_().neg_())

    step, sampled = head.draw(option, states, Plan(samplings, noise=lambda: noise))
    is_wrong = wrong_tokens(step, sampled.tokens, dense)
    step, greedy = head.draw(option, states, Plan((GREEDY,), noise=lambda: noise))
    if not greedy.tokens.equal(final_logits(step, dense[:, : len(head.rows)]).argmax(1)):
        is_wrong |= wrong_tokens(step, greedy.tokens, dense)
    return {"inexact": is_wrong, "rescored": sampled.rescored}
