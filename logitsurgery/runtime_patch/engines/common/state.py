"""The one object that holds what logitsurgery has done to a model's head in a serving engine."""

from dataclasses import dataclass
from typing import Any

from logitsurgery.runtime_patch.engines.common.drafters import Drafter
from logitsurgery.runtime_patch.engines.common.steps import StepPlanner
from logitsurgery.runtime_patch.heads.choose import HeadChoice
from logitsurgery.runtime_patch.heads.lifecycle import Rescue
from logitsurgery.runtime_patch.heads.pruned import Scatter

_ATTRIBUTE = "logitsurgery_state"


@dataclass(eq=False)
class HeadState:
    """Shared by a model, its head and its logits processors. A model that logitsurgery leaves alone has no state."""

    choice: HeadChoice
    scatter: Scatter | None = None  # For a pruned head.
    rescue: Rescue | None = None
    planner: StepPlanner | None = None  # For a rescued model that the engine samples from.
    drafter: Drafter | None = None  # For a model that drafts for another.

    def bind(self, *modules: Any) -> None:
        for module in modules:
            vars(module)[_ATTRIBUTE] = self


def state_of(module: Any) -> HeadState | None:
    # `getattr` would take a microsecond to fail on each module of an ordinary model.
    return getattr(module, "__dict__", {}).get(_ATTRIBUTE)


def scatter_of(head: Any) -> Scatter | None:
    state = state_of(head)
    return state.scatter if state else None


def planner_of(model: Any) -> StepPlanner | None:
    state = state_of(model)
    return state.planner if state else None
