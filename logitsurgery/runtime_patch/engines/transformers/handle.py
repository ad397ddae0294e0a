"""`rescue`: rescues a model that is already loaded, and returns a handle on it."""

import os
import weakref
from typing import Any

import transformers
from torch import nn

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.transformers.rescue import ModelRescue, rescue_of
from logitsurgery.runtime_patch.heads.settings import RescueSettings, environment_settings
from logitsurgery.runtime_patch.heads.switch import switched_off


class RescueHandle:
    """Reports what rescue has done for one model. The handle does not keep the model alive, and may be dropped."""

    def __init__(self, model: Any, state: ModelRescue) -> None:
        self._model, self._state = weakref.ref(model), state

    @property
    def screened_steps(self) -> int:
        return self._state.counts.screened

    @property
    def dense_steps(self) -> int:
        """The calls of the head that took the dense product. Reading a prompt is one. Zero if not rescued."""
        return self._state.counts.dense.total()

    @property
    def reasons(self) -> dict[str, int]:
        """The number of dense steps for each reason."""
        return {str(dense): count for dense, count in self._state.counts.by_detail.items()}

    @property
    def not_rescued_because(self) -> str | None:
        """Why the model was left on its own head, or None while it has a screen."""
        return self._state.reason

    def undo(self) -> None:
        """Free the screen, and leave the model as it was before `rescue`."""
        if (model := self._model()) is not None:
            self._state.detach(model)

    def __repr__(self) -> str:
        names = ("not_rescued_because", "screened_steps", "dense_steps", "reasons")
        return f"RescueHandle({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


def rescue(model: Any) -> RescueHandle:
    """Rescue a loaded transformers model in place. A pipeline, a PEFT model or a trainer may stand for its model.

    `generate` then uses the screen wherever it gives the same tokens, and so does a block of `allow_estimates`. A model
    that can't gain is left on its own head, and the handle says why. A rescued model keeps its screen and its counts.
    """
    found = _language_model(model)
    state = rescue_of(found)
    name = found.name_or_path or type(found).__name__
    settings = state.settings if state else environment_settings()
    if state is None and (cause := switched_off()):
        state = ModelRescue(name, settings)
        state.decline(cause)
        return RescueHandle(found, state)
    return rescue_with(found, name, settings)


def rescue_with(model: Any, name: str, settings: RescueSettings) -> RescueHandle:
    state = rescue_of(model) or ModelRescue(name, settings)
    state.settings = settings
    state.attach(model)
    return RescueHandle(model, state)


def _language_model(given: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        raise SurgeryError(f"rescue takes a loaded model. For a path, use load_model({str(given)!r}, rescue=True).")
    module = given if isinstance(given, nn.Module) else getattr(given, "model", None)
    for part in module.modules() if isinstance(module, nn.Module) else ():
        if isinstance(part, transformers.PreTrainedModel) and part.get_output_embeddings() is not None:
            return part
    raise SurgeryError(
        f"This {type(given).__name__} holds no transformers model with an output head. Pass one that can generate, "
        "such as from AutoModelForCausalLM, or its pipeline or trainer."
    )
