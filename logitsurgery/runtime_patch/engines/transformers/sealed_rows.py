"""What `lm_head.weight` gives on a pruned head: a tensor that holds no rows, and from which no row can be had.

The model never computes with it. It exists to tell the rows' dtype, device and shape, and to convert, compare or sum up
the rows as a whole. The tables below are all that it does, whoever calls. Any other operation stops with the cause.
"""

import copy
import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from logitsurgery.errors import SurgeryError

LOG = logging.getLogger("logitsurgery")
WAY_OUT = "For a smaller model that every tool can use, run `logitsurgery prune --trim` on the source model."

# These operations return no tensor, or a single number for all the rows.
_DESCRIBE = {"size", "dim", "numel", "nelement", "len", "stride", "storage_offset", "element_size", "repr", "format"}
_DESCRIBE |= {"is_contiguous", "is_floating_point", "is_complex", "is_inference", "is_conj", "is_neg", "get_device"}
_SUMMARIZE = {"sum", "mean", "std", "var", "norm", "linalg_norm", "linalg_vector_norm", "count_nonzero", "median"}
_SUMMARIZE |= {"max", "min", "amax", "amin", "aminmax", "all", "any", "equal", "allclose", "quantile"}
_SUMMARIZE |= {"dist", "mse_loss", "l1_loss", "std_mean", "var_mean", "nansum", "nanmean"}
# These operations return one value for each weight, so their result is sealed too.
_CONVERT = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "contiguous", "detach"}
_CONVERT |= {"clone", "data", "grad", "requires_grad_", "flatten", "reshape", "view", "T", "t"}
_ELEMENTWISE = {"eq", "ne", "lt", "le", "gt", "ge", "isclose", "isfinite", "isnan", "isinf"}
_ELEMENTWISE |= {"add", "sub", "rsub", "mul", "div", "neg", "abs", "pow", "square"}


def misuse(operation: str) -> SurgeryError:
    return SurgeryError(
        f"The weight of a pruned head can't be used in {operation}: its rows are not numbered by token id. Call "
        f"lm_head(states) or logitsurgery.head_rows, or take the K rows from lm_head.kept_rows. {WAY_OUT}"
    )


class SealedRows(Tensor):
    _rows: Tensor

    def __new__(cls, rows: Tensor) -> "SealedRows":
        # `other.data = weight` and C++ extensions go round Python, and find a tensor with no rows.
        self = Tensor._make_wrapper_subclass(cls, (0, *rows.shape[1:]), dtype=rows.dtype, device=rows.device)
        vars(self).update(_rows=rows, _is_param=isinstance(rows, nn.Parameter))
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call_on_all_rows(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        """TorchScript, `torch.func` and `torch.tensor` go round `__torch_function__`, and arrive here."""
        error = misuse(str(func))
        LOG.error("logitsurgery: %s", error)  # TorchScript drops an error's message.
        raise error

    def __setattr__(self, name: str, value: Any) -> None:
        """Each read of `lm_head.weight` makes a new object, so a trainer's note on it would be lost."""
        if not name.startswith("_") and not hasattr(Tensor, name):
            raise misuse(f"an assignment to `weight.{name}`")
        super().__setattr__(name, value)

    def __hash__(self) -> int:
        """With the real rows' hash, a look-up in a set of parameters stops at `==`, and does not miss in silence."""
        return hash(self._rows)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A saved file holds a plain tensor, so that it loads without this package."""
        return self._rows.__reduce_ex__(protocol)

    def __copy__(self) -> "SealedRows":
        return SealedRows(self._rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SealedRows":
        return SealedRows(copy.deepcopy(self._rows, memo))


def unseal(value: Any) -> Any:
    return value._rows if isinstance(value, SealedRows) else value


@torch.compiler.disable(reason=str(misuse("compiled code")))
def _call_on_all_rows(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_attribute = func.__name__ in ("__get__", "__set__")
    name = func.__self__.__name__ if is_attribute else func.__name__.removeprefix("__").removesuffix("__")
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    args, kwargs = tree_map_only(SealedRows, unseal, (args, kwargs))
    if name in ("to", "type_as") and not isinstance(operands[0], SealedRows):  # `states.to(weight)` reads no row.
        return func(*args, **kwargs)
    rows = next(operand._rows for operand in operands if isinstance(operand, SealedRows))
    if name in _SUMMARIZE | _CONVERT | _ELEMENTWISE:
        if rows.requires_grad and not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise misuse("an autograd.Function")  # The function's gradient would not reach the rows.
    elif not is_attribute and name not in _DESCRIBE:
        raise misuse(f"`{name}`")
    shapes = {unseal(operand).shape for operand in (operands[:1] if name in ("to", "type_as") else operands)}
    if "out" in kwargs or not shapes <= {rows.shape, torch.Size()}:  # Hidden states and token ids have other shapes.
        raise misuse(f"`{name}`")
    result = func(*args, **kwargs)
    if isinstance(result, Tensor) and name in _CONVERT | _ELEMENTWISE:
        return SealedRows(result)
    tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    has_row_number = len(tensors) > 1 and tensors[1].dtype == torch.int64  # As from `bias.max(0)`.
    if has_row_number or any(tensor.ndim for tensor in tensors):
        raise misuse(f"`{name}`")
    return result
