"""What the serving adapters share while an engine builds a model that stores K rows: find its head, and fill it."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from inspect import BoundArguments
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.format.rescued_v1 import original_tensor

_COMPARED_ROWS = 16


@dataclass
class Build:
    """One model under construction. There is no process-wide keepset: the ids end up on the heads."""

    marker: Marker | None  # Set only if the checkpoint stores K rows in place of its head.
    files: ModelFiles
    quant_config: Any = None
    heads: list[Any] = field(default_factory=list)
    loaded: set[int] = field(default_factory=set)  # The ids of the heads that were given their rows.
    is_loading: bool = True

    def claim(self, head: Any, call: BoundArguments) -> None:
        """If this call of `ParallelLMHead.__init__` builds the output head, prepare it for the stored rows."""
        marker, arguments = self.marker, call.arguments
        size = arguments.get("org_num_embeddings") or arguments["num_embeddings"]
        if marker is None or size != marker.full_vocab:
            return
        if not marker.names_head(arguments.get("prefix", "")):
            head.weight_loader = self._widening_loader(marker, head.weight_loader)
            return
        if marker.rescue is None:
            arguments.update(num_embeddings=marker.kept, org_num_embeddings=marker.kept)
            head.logitsurgery_marker = marker
        if marker.quantization:  # Many model classes never expected a quantized head.
            arguments["quant_config"] = arguments.get("quant_config") or self.quant_config
            arguments["prefix"] = arguments.get("prefix") or "lm_head"
        head.weight_loader = self._head_loader(marker, head, head.weight_loader)
        head.logitsurgery_is_stored = True
        self.heads.append(head)

    def confirm_loaded(self, model: Any, way_out: str) -> None:
        """Several model classes skip `lm_head.weight` without a word, which would leave the head uninitialised."""
        if any(id(head) not in self.loaded for head in self.heads):
            raise SurgeryError(f"{type(model).__name__} did not load the stored head of {self.files.model}. {way_out}")

    def _head_loader(self, marker: Marker, head: Any, weight_loader: Callable[..., Any]) -> Callable[..., Any]:
        def load(param: Any, loaded_weight: Tensor) -> Any:
            if param is getattr(head, "weight_packed", None) or param is getattr(head, "weight", None):
                self.loaded.add(id(head))
                if self.is_loading and marker.drops_tokens and not marker.quantization:
                    self._check_untouched(marker, loaded_weight)
            if marker.rescue:
                loaded_weight = original_tensor(marker, self.files, loaded_weight)
            return weight_loader(param, loaded_weight)

        return load

    def _check_untouched(self, marker: Marker, arrived: Tensor) -> None:
        """Some loaders normalise the head. That is safe row by row, but over all rows it changes with the keepset."""
        stored = self.files.first_rows(marker.head, _COMPARED_ROWS)
        if stored is None:
            return
        rows, arrived = stored[1].float(), arrived[:_COMPARED_ROWS].float().cpu()
        for expected in (rows, F.normalize(rows)):
            if arrived.shape == expected.shape and torch.allclose(arrived, expected, 0.02, 1e-6, equal_nan=True):
                return
        raise SurgeryError(
            f"This model's loader transforms the whole head of {self.files.model}, so dropping rows would change the "
            "logits of the kept ones. Serve the source model with LOGITSURGERY_RESCUE=1 instead."
        )

    def _widening_loader(self, marker: Marker, weight_loader: Callable[..., Any]) -> Callable[..., Any]:
        """GLM's drafter loads the stored head into a second head of V rows, and is handed the target's afterwards."""

        def load(param: Any, loaded_weight: Tensor) -> Any:
            if loaded_weight.shape[:1] == (marker.kept,):
                whole = loaded_weight.new_zeros((marker.full_vocab, *loaded_weight.shape[1:]))
                whole[list(marker.keep_ids)] = loaded_weight
                loaded_weight = whole
            return weight_loader(param, loaded_weight)

        return load


BUILDING: ContextVar[Build | None] = ContextVar("logitsurgery_build", default=None)
