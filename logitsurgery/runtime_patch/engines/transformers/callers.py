"""Works out from the call stack who will read the logits that a head is about to compute.

The stack is the whole path back to the reader, so the model needs no subclass, and any wrapper shows on it.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import nn

from logitsurgery.runtime_patch.engines.common.foreign_code import package_of
from logitsurgery.runtime_patch.engines.common.hooks import layers_of
from logitsurgery.runtime_patch.engines.transformers.head import has_own_forward
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason

_MODULE_CALL, _GENERATION = "torch.nn.modules.module", "transformers.generation."
_MODEL_CODE = "transformers.models."
_KNOWN_CODE = ("transformers.utils.", "torch.utils._contextlib", "accelerate.hooks")
_PREFILL = Dense(Reason.CALLER, "it read a prompt")
_OTHER_LOOPS = {
    "_beam_search": "beam search ranks sequences by the whole distribution",
    "_assisted_decoding": "assisted generation checks drafts against the whole distribution",
}


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame, then its caller, and so on."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__") or "code with no module")


@dataclass
class Callers:
    """The stack from the head's own call up to the nearest function of transformers' `generation` package."""

    modules: list[nn.Module] = field(default_factory=list)  # The modules that are being called, the head first.
    foreign: str | None = None  # The nearest Python module on the stack that is not known.
    is_in_model: bool = False  # A model's own code is on the stack, though its `forward` may be called directly.
    has_labels: bool = False
    has_cache: bool = False
    generation: FrameType | None = None
    is_direct: bool = False  # Whether that function itself called the last of the modules.

    @classmethod
    def of_hook(cls) -> "Callers":
        found, frame = cls(), sys._getframe(1)
        while frame.f_back and module_of(frame) != _MODULE_CALL:
            frame = frame.f_back
        for current in frames_from(frame):
            source = module_of(current)
            if source.startswith(_GENERATION):
                found.generation = current
                break
            found.is_direct = source == _MODULE_CALL
            if found.is_direct and current.f_code.co_name == "_call_impl":
                call = current.f_locals
                found.modules.append(call["self"])
                given = {name for name, value in call["kwargs"].items() if value is not None}
                found.has_labels |= "labels" in given
                found.has_cache |= not given.isdisjoint(("cache", "past_key_values"))
            elif source.startswith(_MODEL_CODE):
                found.is_in_model = True
                found.has_labels |= current.f_locals.get("labels") is not None
            elif not found.is_direct and not source.startswith(_KNOWN_CODE):
                found.foreign = found.foreign or source
        return found

    @property
    def is_prefill(self) -> bool:
        return self.generation is not None and self.generation.f_code.co_name == "_prefill"

    def decode_step(self, model: Any) -> dict[str, Any] | Dense:
        """The variables of `generate`'s sampling loop, if the logits go straight there through transformers' code."""
        assert self.generation is not None
        function, source = self.generation.f_code.co_name, module_of(self.generation)
        if self.is_prefill:
            return _PREFILL
        if "continuous_batching" in source:
            return Dense(Reason.SETTING, "continuous batching has a sampler of its own")
        if function != "_sample" or source != f"{_GENERATION}utils":
            return Dense(Reason.SETTING, _OTHER_LOOPS.get(function, f"{source} calls the model itself"))
        if self.foreign:
            return Dense(Reason.FOREIGN_CODE, f"it is in {self.foreign}")
        loop = self.generation.f_locals
        if not self.is_direct or loop["self"] is not model or self.modules[-1] is not model:
            return Dense(Reason.FOREIGN_CODE, f"the model is run by a {type(loop['self']).__name__}")
        for module in self.modules[1:]:
            if module._forward_hooks or has_own_forward(module):
                return Dense(Reason.FOREIGN_CODE, f"a forward hook on {type(module).__name__}")
        return loop


def foreign_package(function: Any) -> str | None:
    """The package of a patch or an override, if this is not transformers' own function."""
    packages = map(package_of, layers_of(function))
    return next((package for package in packages if package not in ("transformers", "torch")), None)
