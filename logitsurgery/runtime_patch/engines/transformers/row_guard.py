"""Keeps a pruned head's rows from other code: the head's own class, and the check of a module that replaces it."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.transformers.frames import frames_from, module_of
from logitsurgery.runtime_patch.engines.transformers.pruned_rows import ADVICE, WAY_OUT, PrunedRows, real_rows_of

_BY_ROW = ("weight", "bias")
# These run, place, quantize or store any layer, and know nothing of tokens.
_KNOWN_READERS = (
    *("torch.", "torchao.", "accelerate.", "compressed_tensors.", "logitsurgery."),
    *("transformers.modeling_utils", "transformers.quantizers.", "transformers.integrations."),
)


class PrunedLinear(nn.Linear):
    """Its parameters are plain ones. Unknown code that asks for `weight` or `bias` gets `PrunedRows` in their place."""

    def forward(self, input: Tensor) -> Tensor:
        return self.scatter.widen(F.linear(input, self._real("weight"), self._real("bias")))

    def __getattribute__(self, name: str) -> Any:
        if name in _BY_ROW:
            return _for_reader(self._real(name))
        return super().__getattribute__(name)

    def _real(self, name: str) -> Any:
        """`weight_norm` and its like take the parameter away, and put an attribute in its place."""
        return real_rows_of(self._parameters[name] if name in self._parameters else super().__getattribute__(name))

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param.as_parameter() if isinstance(param, PrunedRows) else param)

    def _load_from_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict({key: real_rows_of(one) for key, one in state_dict.items()}, *args, **kwargs)


skip_code(PrunedLinear.__getattribute__.__code__)  # `torch.compile(head)` would compile it anew for each name.


@torch.compiler.disable(reason=f"This code reads the weight of a pruned head. {ADVICE}")
def _for_reader(value: Any) -> Any:
    # A wrapper of the head passes a request for an attribute on, so the reader is the code that called the wrapper.
    frames = (one for one in frames_from(sys._getframe(1)) if not one.f_code.co_name.startswith("__getattr"))
    reader = next((module for module in map(module_of, frames) if not module.startswith("torch._dynamo.")), "")
    return value if value is None or reader.startswith(_KNOWN_READERS) else PrunedRows(value)


@torch.no_grad()
def check_replacement(head: Any, states: Tensor, vocab: int) -> None:
    """A module that has taken a pruned head's place must still give one logit for each token."""
    try:
        width = head(states).shape[-1]
        outcome = f"returns {width} logits for {vocab} tokens"
    except Exception as error:  # An adapter for K rows fails to add its output to V logits, for example.
        width, outcome = None, f"fails ({error})"
    if width != vocab:
        raise SurgeryError(
            f"This model's pruned head was replaced by a {type(head).__name__}, which {outcome}. {WAY_OUT}"
        )
