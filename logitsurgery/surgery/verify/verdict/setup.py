"""The candidate and its reference, as far as advice must be fitted to them."""

from dataclasses import dataclass

from logitsurgery.surgery.checkpoint.step_cost import StepCost
from logitsurgery.surgery.scoring.tested import Tested


@dataclass(frozen=True, kw_only=True)
class Setup:
    candidate: str
    reference: str
    tested: Tested
    original: str | None = None  # New checkpoints can be made from this model. Without it, advice has no commands.
    keepset: str | None = None  # The candidate's keepset lies here, if it drops tokens.
    cost: StepCost | None = None
    prune_flags: tuple[str, ...] = ()  # Every advised `prune` needs these.
    fill: str = "-inf"
