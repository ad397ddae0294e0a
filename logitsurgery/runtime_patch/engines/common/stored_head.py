"""Loads a checkpoint whose head stores K rows: finds the head layer as the engine builds it, and loads the rows."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.common.hooks import Original
from logitsurgery.runtime_patch.engines.common.state import HeadState
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.heads.pruned import Scatter, announce

_COMPARED_ROWS = 16


def update_refusal(reason: str) -> SurgeryError:
    return SurgeryError(
        f"This model's head holds the rows of one keepset, and {reason}. Restart the engine on the new checkpoint, or "
        "serve the source model with LOGITSURGERY_RESCUE=1, which follows weight updates."
    )


def refuse_settings(state: HeadState, *faults: tuple[object, str, str]) -> None:
    """Raise for the first fault that holds. A fault is a condition, the setting in words, and the remedy."""
    marker = state.choice.stored
    for holds, setting, way_out in faults:
        if marker and holds:
            raise SurgeryError(
                f"{state.choice.name} has a {marker.kind} head, which can't be used with {setting}. {way_out}"
            )


@dataclass
class Build:
    """One model under construction."""

    state: HeadState
    quant_config: Any = None
    heads: list[Any] = field(default_factory=list)  # The layers that take the stored rows.
    filled: set[int] = field(default_factory=set)  # The ids of the heads that were given their rows.
    is_loading: bool = True

    def build_head(self, original: Original, head: Any, *args: Any, **kwargs: Any) -> None:
        """Run `ParallelLMHead.__init__`. If the layer is the output head, size it for the stored rows."""
        call = inspect.signature(original).bind(head, *args, **kwargs)
        marker, arguments = self.state.choice.stored, call.arguments
        if marker and (arguments.get("org_num_embeddings") or arguments["num_embeddings"]) == marker.full_vocab:
            if marker.names_head(arguments.get("prefix", "")):
                self._claim(marker, head, arguments)
            else:
                head.weight_loader = _widening_loader(marker, head.weight_loader)
        original(*call.args, **call.kwargs)

    def confirm_filled(self, model: Any, way_out: str) -> None:
        """Raise unless every head got its rows. Several model classes skip `lm_head.weight` without an error."""
        if any(id(head) not in self.filled for head in self.heads):
            name = self.state.choice.name
            raise SurgeryError(f"{type(model).__name__} did not load the stored head of {name}. {way_out}")

    def finish(self, model: Any) -> None:
        self.is_loading = False
        self.state.bind(model)
        marker = self.state.choice.pruned
        if marker is None or not self.heads:
            return
        self.state.scatter = Scatter(marker, next(self.heads[0].parameters()).device)
        for head in self.heads:
            head.add_module("scatter", self.state.scatter)  # The engine saves a model's buffers before it sleeps.
            announce(self.state.choice.name, marker, head)

    def _claim(self, marker: Marker, head: Any, arguments: dict[str, Any]) -> None:
        if self.state.choice.pruned:
            arguments.update(num_embeddings=marker.kept, org_num_embeddings=marker.kept)
        if marker.quantization:  # Many model classes never expected a quantized head.
            arguments["quant_config"] = arguments.get("quant_config") or self.quant_config
            arguments["prefix"] = arguments.get("prefix") or "lm_head"
        head.weight_loader = self._head_loader(marker, head, head.weight_loader)
        self.state.bind(head)
        self.heads.append(head)

    def _head_loader(self, marker: Marker, head: Any, weight_loader: Callable[..., Any]) -> Callable[..., Any]:
        def load(param: Any, loaded_weight: Tensor) -> Any:
            has_every_row = loaded_weight.shape[:1] == (marker.full_vocab,)
            if has_every_row and not self.is_loading and marker.kept < marker.full_vocab:
                raise update_refusal(f"it was given a tensor with rows for all {marker.full_vocab} tokens")
            if param is getattr(head, "weight_packed", None) or param is getattr(head, "weight", None):
                self.filled.add(id(head))
                if self.is_loading and marker.drops_tokens and not marker.quantization:
                    self._check_untouched(marker, loaded_weight)
            return weight_loader(param, self.state.choice.as_loaded(loaded_weight))

        return load

    def _check_untouched(self, marker: Marker, arrived: Tensor) -> None:
        """Refuse a loader that changes the stored rows, other than by normalising each row on its own.

        Normalising over all rows would give a result that depends on the keepset.
        """
        stored = self.state.choice.files.first_rows(marker.head, _COMPARED_ROWS)
        if stored is None:
            return
        rows, arrived = stored[1].float(), arrived[:_COMPARED_ROWS].float().cpu()
        for expected in (rows, F.normalize(rows)):
            if arrived.shape == expected.shape and torch.allclose(arrived, expected, 0.02, 1e-6, equal_nan=True):
                return
        raise SurgeryError(
            f"This model's loader transforms the whole head of {self.state.choice.name}, so dropping rows would change "
            "the logits of the kept ones. Serve the source model with LOGITSURGERY_RESCUE=1 instead."
        )


def _widening_loader(marker: Marker, weight_loader: Callable[..., Any]) -> Callable[..., Any]:
    """A weight loader that pads K stored rows to V with zeros.

    GLM's drafter loads the stored head into a second head of V rows, and is handed the target's head afterwards.
    """

    def load(param: Any, loaded_weight: Tensor) -> Any:
        if loaded_weight.shape[:1] == (marker.kept,):
            whole = loaded_weight.new_zeros((marker.full_vocab, *loaded_weight.shape[1:]))
            whole[list(marker.keep_ids)] = loaded_weight
            loaded_weight = whole
        return weight_loader(param, loaded_weight)

    return load


BUILDING: ContextVar[Build | None] = ContextVar("logitsurgery_build", default=None)
