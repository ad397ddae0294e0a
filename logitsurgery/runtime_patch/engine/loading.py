"""What the serving adapters share while an engine builds a model: find its head, shorten it, see that it loads."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from inspect import BoundArguments
from typing import Any

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.marker import Marker


@dataclass
class Build:
    """One model under construction. There is no process-wide keepset: the ids end up on the heads."""

    marker: Marker | None
    files: ModelFiles
    quant_config: Any = None
    heads: list[Any] = field(default_factory=list)
    loaded: set[int] = field(default_factory=set)  # ids of the heads that were given their rows

    def claim(self, head: Any, call: BoundArguments) -> bool:
        """If this call of `ParallelLMHead.__init__` builds the output head, change its arguments to K rows."""
        marker, arguments = self.marker, call.arguments
        size = arguments.get("org_num_embeddings") or arguments["num_embeddings"]
        if marker is None or size != marker.full_vocab or not marker.names_head(arguments.get("prefix", "")):
            return False
        arguments.update(num_embeddings=marker.kept, org_num_embeddings=marker.kept)
        if marker.quantization:  # many model classes never expected a quantized head
            arguments["quant_config"] = arguments.get("quant_config") or self.quant_config
            arguments["prefix"] = arguments.get("prefix") or "lm_head"
        head.weight_loader = _noting_rows(self.loaded, head, head.weight_loader)
        head.logitsurgery_marker = marker
        self.heads.append(head)
        return True

    def confirm_loaded(self, model: Any, way_out: str) -> None:
        """Several model classes skip `lm_head.weight` without a word, which would leave the head uninitialised."""
        if any(id(head) not in self.loaded for head in self.heads):
            raise SurgeryError(f"{type(model).__name__} did not load the stored head of {self.files.model}. {way_out}")


def _noting_rows(loaded: set[int], head: Any, weight_loader: Callable[..., Any]) -> Callable[..., Any]:
    def load(param: Any, loaded_weight: Any) -> Any:
        if param is getattr(head, "weight_packed", None) or param is getattr(head, "weight", None):
            loaded.add(id(head))
        return weight_loader(param, loaded_weight)

    return load


BUILDING: ContextVar[Build | None] = ContextVar("logitsurgery_build", default=None)
