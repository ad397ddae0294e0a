"""The module that is `lm_head` in a pruned model. The module returns V logits, and has no parameter called `weight`.

Code everywhere takes row i of `lm_head.weight` for token i. So the K rows live one level down, in `lm_head.kept_rows`,
as plain parameters that torch, accelerate and optimizers treat like any others.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from logitsurgery.runtime_patch.engines.transformers.sealed_rows import SealedRows, misuse, unseal
from logitsurgery.runtime_patch.heads.pruned import Scatter

_INNER = "kept_rows."


class KeptRows(nn.Module):
    """[..., H] -> [..., K]. Not an `nn.Linear`, or PEFT's `all-linear` would take it for a layer of the body."""

    weight: Tensor  # [K, H]
    bias: Tensor | None  # [K]

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class PrunedHead(nn.Linear):
    """[..., H] -> [..., V]. Wraps the K-row layer as loaded, with any hooks of accelerate or of a quantizer."""

    def __init__(self, layer: Any, scatter: Scatter) -> None:
        nn.Module.__init__(self)  # `nn.Linear` would make a weight.
        if type(layer) is nn.Linear:
            layer.__class__ = KeptRows  # type: ignore[assignment]
        self.in_features, self.out_features, self.training = layer.in_features, scatter.kept, layer.training
        self.kept_rows, self.scatter = layer, scatter
        self._is_hf_initialized = True  # Or `init_weights` would try to fill the head with random numbers.

    def forward(self, input: Tensor) -> Tensor:
        if (offloaded := self._offloaded()) is not None and offloaded.prefix.endswith(_INNER):
            offloaded.prefix = offloaded.prefix.removesuffix(_INNER)  # Offloaded rows have `state_dict`'s names.
        return self.scatter.widen(self.kept_rows(input))

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """`SealedRows`, since models and tools read the head's dtype and device from its weight."""
        return _sealed(self.kept_rows.weight)

    @property
    def bias(self) -> Any:  # type: ignore[override]
        return _sealed(self.kept_rows.bias)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("weight", "bias"):
            super().__setattr__(name, value)
        elif isinstance(value, SealedRows) and isinstance(value, nn.Parameter):  # Made from the head's own rows.
            setattr(self.kept_rows, name, nn.Parameter(unseal(value), value.requires_grad))
        else:
            raise misuse(f"an assignment to `{name}`")

    def get_parameter(self, target: str) -> nn.Parameter:
        return self.kept_rows.get_parameter(target.removeprefix(_INNER))

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        """The rows keep the checkpoint's names, such as `lm_head.weight`, so `save_pretrained` writes that format."""
        state = self.kept_rows.state_dict(*args, prefix=prefix, **kwargs)
        if (offloaded := self._offloaded()) is not None:  # `save_pretrained` would not find offloaded rows.
            stored = offloaded.prefix.removesuffix(_INNER)
            state.update({prefix + name: offloaded.dataset[stored + name] for name in self.kept_rows.state_dict()})
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            state_dict[prefix + _INNER + key.removeprefix(prefix).removeprefix(_INNER)] = unseal(state_dict.pop(key))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _offloaded(self) -> Any:
        """accelerate's `PrefixedDataset` of the rows, if they are offloaded to the disk or the CPU. Otherwise None."""
        hook: Any = getattr(self.kept_rows, "_hf_hook", None)
        return hook.weights_map if getattr(hook, "offload", False) and hasattr(hook.weights_map, "prefix") else None


@torch.compiler.disable(reason=str(misuse("compiled code")))
def _sealed(rows: Any) -> SealedRows | None:
    if isinstance(rows, torch.fx.Proxy):
        raise misuse("a traced graph")
    return None if rows is None else SealedRows(rows)
