"""The tensor class of a pruned head's weight and bias. It stops other code from taking row numbers for token ids.

Such a tensor can be converted, compared, summed up and trained as a whole, and its views and copies are of this class
too. Anything else stops: a product with hidden states, picking out rows, or handing the rows to another library.
"""

import copy
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.transformers.callers import frames_from, module_of

WAY_OUT = "For a smaller model that every tool can use, run `logitsurgery prune --trim` on the source model."
_ADVICE = f"Its rows are not numbered by token id. Call lm_head(states), or logitsurgery.head_rows. {WAY_OUT}"

# Modules that only pass a call on, and so stand between the code that made it and this class.
_DISPATCH = (
    *(__name__, "torch.overrides", "torch._tensor", "torch._ops", "torch._dynamo"),
    *("torch.functional", "torch.nn.functional"),
)
# Modules that run, train, quantize or store a layer, and know nothing of tokens.
_KNOWN_READERS = (
    *("torch.nn.modules.linear", "torch.nn.utils", "torch.autograd", "torch.optim", "torch.testing"),
    *("compressed_tensors", "safetensors", "huggingface_hub", "transformers.modeling_utils"),
)

_EXPORTS = {"numpy", "tolist", "__array__", "__dlpack__", "__cuda_array_interface__"}
_COPIES_IN = {"copy_", "set_", "__setitem__", "data"}  # These fill their first operand with another's values.
_SUMMARIES = {"sum", "mean", "std", "var", "norm", "linalg_norm", "linalg_vector_norm", "dist", "count_nonzero"}
_SUMMARIES |= {"max", "min", "amax", "amin", "median", "quantile", "all", "any"}
_TAKES_A_TEMPLATE = {"to", "type_as", "view_as", "reshape_as", "expand_as"}  # Only the first operand's values are read.
_GIVES_NO_ROWS = {"grad", "_grad", "_base", "equal", "is_set_to", "is_same_size", "_has_compatible_shallow_copy_type"}
_GIVES_NO_ROWS |= {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "result_type"}
_METADATA = (*(getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape")), Tensor.size)


class PrunedRows(Tensor):
    kept: int  # K. One of the tensor's dimensions has this length, unless it has been reshaped.

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """accelerate brings an offloaded parameter back by calling its class."""
        return guard(nn.Parameter(plain(data), requires_grad), len(data))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:  # A model's own forward pass may ask for these, and must still compile as one graph.
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return _checked_call(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return guard(copy.deepcopy(self._as_stored(), memo), self.kept)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A saved file holds plain tensors, so that it loads without this package."""
        return self._as_stored().__reduce_ex__(protocol)

    def _as_stored(self) -> Tensor:
        values = plain(self).detach()
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values


def guard(tensor: Any, kept: int) -> Any:
    """Make a plain tensor or parameter a `PrunedRows` in place, since an optimizer may hold it already."""
    if type(tensor) is nn.Parameter:
        tensor._is_param = True  # This is how torch marks a parameter of a tensor subclass.
    if type(tensor) in (Tensor, nn.Parameter):
        tensor.__class__, tensor.kept = PrunedRows, kept
    return tensor


def plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, PrunedRows) else tensor


def refusal(reader: str, operation: str) -> SurgeryError:
    return SurgeryError(f"{reader} uses the weight of a pruned head, in {operation}. {_ADVICE}")


@torch.compiler.disable(reason=f"This code uses the weight of a pruned head. {_ADVICE}")
def _checked_call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    callers = [frame for frame in frames_from(sys._getframe()) if not module_of(frame).startswith(_DISPATCH)]
    name, reader = _name_of(func), module_of(callers[0]) if callers else "A thread"
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    with torch._C.DisableTorchFunctionSubclass():
        if name in _TAKES_A_TEMPLATE:
            operands = operands[:1]
        rows = next((operand for operand in operands if isinstance(operand, PrunedRows)), None)
        if rows is None or name in _GIVES_NO_ROWS or name.startswith(("new_", "_foreach_")) or _is_graph(callers):
            return func(*args, **kwargs)
        is_known = reader.startswith(_KNOWN_READERS)
        if not is_known and not _may_run(name, reader, rows, operands, args):
            raise refusal(reader, name)
        result = func(*args, **kwargs)

        def guarded(tensor: Tensor) -> Tensor:
            if any(tensor is operand for operand in operands):
                return tensor
            if _has_every_row(tensor, rows) and (tensor is result or not is_known):
                return guard(tensor, rows.kept)
            if is_known or (name in _SUMMARIES and tensor is result):  # `max(dim)` also returns row numbers.
                return tensor
            raise refusal(reader, name)

        tree_map_only(Tensor, guarded, result)
        return result


def _is_graph(callers: list[FrameType]) -> bool:
    """Whether a compiled or exported graph is running. No use of the rows but the head's own gets into one."""
    if callers and callers[0].f_code.co_filename.startswith("<eval_with_key>"):
        return True
    return "torch._functorch._aot_autograd.runtime_wrappers" in map(module_of, callers)


def _may_run(name: str, reader: str, rows: PrunedRows, operands: list[Tensor], args: Any) -> bool:
    if name in _EXPORTS or (name == "data_ptr" and reader.startswith("triton")):
        return False
    if name in _COPIES_IN and operands[0] is not rows:
        return False
    if name in ("__getitem__", "__setitem__"):
        return _keeps_every_row(rows, args[1]) and all(_is_elementwise(one, rows) for one in operands)
    return name == "data" or all(_is_elementwise(one, rows) for one in operands)


def _is_elementwise(operand: Tensor, rows: PrunedRows) -> bool:
    """Whether an operand has a value for each weight, or one for all. Hidden states and token ids have neither."""
    if isinstance(operand, PrunedRows):
        return True
    return operand.dtype not in (torch.int64, torch.int32) and (operand.shape == rows.shape or operand.ndim == 0)


def _keeps_every_row(rows: PrunedRows, index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is None or part is Ellipsis or isinstance(part, slice) for part in parts):
        return False
    return _has_every_row(rows[index], rows)


def _has_every_row(tensor: Tensor, rows: PrunedRows) -> bool:
    return rows.kept in tensor.shape or tensor.numel() == rows.numel()


def _name_of(func: Any) -> str:
    """The operation's name, or that of the attribute that is being read or set."""
    return str(func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__)
