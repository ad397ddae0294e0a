"""Checks a share of a rescued head's steps against the dense product, and logs what it finds."""

import logging
import time

import torch
from torch import Tensor

from logitsurgery.runtime_patch.kernels.interface import EXACT, UNRANKED, Step

LOG = logging.getLogger("logitsurgery")
_LOG_EVERY_SECONDS = 10.0


def inexact_states(found: Tensor, dense: Tensor, top_k: Tensor, rounding: float, roles: Tensor | None = None) -> Tensor:
    """[M] bool: whether the sides differ in the best `top_k` ([M]) of either, or in a token whose role is to be exact.

    Two right products may differ in their last bits, because they add in another order. `rounding` allows for that.
    """
    found, dense = found.float(), dense.float()
    # A logit near zero is a sum of large terms, so its last bits are those of the largest logit, masked or not.
    slack = 2e-5 * dense.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)

    def differ(ours: Tensor, theirs: Tensor) -> Tensor:
        same = (ours == theirs) | ((ours - theirs).abs() <= rounding * theirs.abs() + slack)
        return ~(same | (ours.isnan() & theirs.isnan()))

    inexact = torch.zeros(len(dense), dtype=torch.bool, device=dense.device)
    # A state that is not finite has no finite logit on either side, so there is no ranking to compare.
    has_ranking = found.isfinite().any(1) | dense.isfinite().any(1)
    if roles is not None:
        inexact |= (differ(found, dense) & (roles & EXACT != 0)).any(1)
        unranked = roles & UNRANKED != 0
        found, dense = found.masked_fill(unranked, -torch.inf), dense.masked_fill(unranked, -torch.inf)
    largest = min(int(top_k.max()), dense.shape[1])
    within = torch.arange(largest, device=dense.device) < top_k[:, None]
    for side in (found, dense):
        best = side.topk(largest).indices
        inexact |= (within & differ(found.gather(1, best), dense.gather(1, best))).any(1)
    return inexact & has_ranking


class Audit:
    """Steps are picked by a counter on the host, so the others cost nothing, and every run picks the same ones."""

    def __init__(self, name: str, share: float) -> None:
        self.name, self.share = name, share
        self.steps = self.states = self.mismatches = self.rescored = 0
        self._credit, self._logged_at = 1.0, 0.0

    def is_due(self) -> bool:
        due = self._credit >= 1
        self._credit += self.share - due
        return due

    def check(self, step: Step, found: Tensor, rescored: Tensor, dense: Tensor) -> bool:
        """Returns whether the step was right."""
        top_k, count = step.requests()[:, 0].long().to(found.device), len(step.rows)
        mismatches = int(inexact_states(found[:, :count], dense[:, :count], top_k, step.rounding, step.roles()).sum())
        self.steps += 1
        self.states += len(found)
        self.mismatches += mismatches
        self.rescored += int(rescored.sum())
        is_power_of_2 = self.steps & (self.steps - 1) == 0
        if mismatches or is_power_of_2 or time.monotonic() - self._logged_at >= _LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            LOG.log(
                logging.ERROR if mismatches else logging.INFO,
                "logitsurgery audit of %s: %d steps checked, %d mismatches, a mean of %.0f rows rescored.",
                *(self.name, self.steps, self.mismatches, self.rescored / self.states),
            )
        return not mismatches
