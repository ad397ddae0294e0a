"""Checks some of a rescued head's steps against the dense product and the engine's own sampler."""

import logging
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from logitsurgery.runtime_patch.kernels.interface import EXACT, UNRANKED, Step
from logitsurgery.runtime_patch.kernels.reference import wrong_tokens

LOG = logging.getLogger("logitsurgery")
_LOG_EVERY_SECONDS = 10.0
# On probation, the first PROBATION_STEPS steps of each kind of request are audited, then PROBATION_SHARE of all steps.
PROBATION_STEPS, PROBATION_SHARE = 256, 0.01


def inexact_states(step: Step, found: Tensor, dense: Tensor) -> Tensor:
    """[M] bool: whether `found` differs from `dense` in the top k of either, or in a token that an edit changes.

    Two right products may differ in their last bits, because they add in another order. Such a difference passes.
    """
    found, dense = (logits[:, : len(step.rows)].float() for logits in (found, dense))
    top_k, roles = step.sampling_table()[:, 1].long().to(found.device), step.roles()
    # A logit near zero is a sum of large terms, so its last bits are those of the largest logit, masked or not.
    slack = 2e-5 * dense.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)

    def differ(ours: Tensor, theirs: Tensor) -> Tensor:
        same = (ours == theirs) | ((ours - theirs).abs() <= step.rounding * theirs.abs() + slack)
        return ~(same | (ours.isnan() & theirs.isnan()))

    # A state that is not finite has no finite logit on either side, so there is no ranking to compare.
    has_ranking = found.isfinite().any(1) | dense.isfinite().any(1)
    inexact = (differ(found, dense) & (roles & EXACT != 0)).any(1)
    found, dense = (logits.masked_fill(roles & UNRANKED != 0, -torch.inf) for logits in (found, dense))
    largest = min(int(top_k.max()), dense.shape[1])
    within = torch.arange(largest, device=dense.device) < top_k[:, None]
    for side in (found, dense):
        best = side.topk(largest).indices
        inexact |= (within & differ(found.gather(1, best), dense.gather(1, best))).any(1)
    return inexact & has_ranking


def wrong_draws(step: Step, ours: Tensor, engines: Tensor, dense: Tensor, is_engines_noise: bool) -> Tensor:
    """[M] bool: whether the head's token differs from the engine's by more than rounding can explain.

    `dense` are the head's [M, V] logits. If the engine drew with other noise, its token need only pass our cut-offs.
    """
    differ = ours != engines
    if not differ.any():
        return differ
    engines_step = step if is_engines_noise else replace(step, noise=None)
    return differ & (wrong_tokens(step, ours, dense) | wrong_tokens(engines_step, engines, dense))


class Audit:
    """Picks the steps to audit, by a counter on the host: other steps cost nothing, and every run picks the same.

    `probation` names what has not been tested, such as a new release of the engine. One mismatch then ends rescue.
    """

    def __init__(self, name: str, share: float, probation: str | None = None) -> None:
        self.name, self.probation, self._is_logged = name, probation, share > 0
        self.share = max(share, PROBATION_SHARE) if probation else share
        self.steps = self.states = self.mismatches = self.rescored = 0
        self._credit, self._logged_at = 1.0, 0.0
        self._steps_by_kind: Counter[object] = Counter()

    def is_due(self, kinds: Iterable[object]) -> bool:
        """Whether to audit a step whose requests are of these `kinds`. Call it once for each screened step."""
        due = self._credit >= 1
        self._credit += self.share - due
        new = {kind for kind in kinds if self._steps_by_kind[kind] < PROBATION_STEPS} if self.probation else set()
        self._steps_by_kind.update(new)
        return due or bool(new)

    def record(self, mismatches: int, rescored: Tensor) -> None:
        self.steps += 1
        self.states += len(rescored)
        self.mismatches += mismatches
        self.rescored += int(rescored.sum())
        is_power_of_2 = self.steps & (self.steps - 1) == 0
        is_time = is_power_of_2 or time.monotonic() - self._logged_at >= _LOG_EVERY_SECONDS
        if self._is_logged and (mismatches or is_time):
            self._logged_at = time.monotonic()
            LOG.log(
                logging.ERROR if mismatches else logging.INFO,
                "logitsurgery audit of %s: %d steps checked, %d mismatches, a mean of %.0f rows rescored.",
                *(self.name, self.steps, self.mismatches, self.rescored / self.states),
            )
