"""What unknown code gets for a pruned head's weight, so that it can't take row numbers for token ids.

It is a tensor with no memory of its own. An operation on all of the rows at once is passed on to the real weight. Any
other stops: a product with hidden states, picking out rows, or handing the rows to another library.
"""

import copy
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.transformers.frames import frames_from, module_of

LOG = logging.getLogger("logitsurgery")
WAY_OUT = "For a smaller model that every tool can use, run `logitsurgery prune --trim` on the source model."
ADVICE = f"Its rows are not numbered by token id. Call lm_head(states), or logitsurgery.head_rows. {WAY_OUT}"

# Modules that only pass an operation on, and so stand between the code that asked for it and this class.
_DISPATCH = (
    *(__name__, "torch.overrides", "torch._tensor", "torch._ops", "torch._dynamo"),
    *("torch.functional", "torch.nn.functional", "torch.utils._device"),
)
# Modules that train, compare or store whatever tensor they are given, and know nothing of tokens.
_KNOWN_USERS = (
    "torch.optim",
    "torch.nn.utils",
    "torch.nn.init",
    "torch.testing",
    "transformers.optimization",
    "safetensors",
)

_EXPORTS = {"numpy", "tolist", "__array__", "__dlpack__", "__cuda_array_interface__"}
_HISTOGRAMS = {"histc", "histogram"}
_SUMMARIES = {"sum", "mean", "std", "var", "norm", "linalg_norm", "linalg_vector_norm", "dist", "count_nonzero"}
_SUMMARIES |= {"max", "min", "amax", "amin", "aminmax", "median", "quantile", "all", "any", *_HISTOGRAMS}
_SUMMARIES |= {"nansum", "nanmean", "std_mean", "var_mean", "mse_loss", "l1_loss", "cosine_similarity"}
_TAKES_A_TEMPLATE = {"to", "type_as", "view_as", "reshape_as", "expand_as"}  # Only the first operand's values are read.
_TAKES_A_HOOK = {"register_hook", "register_post_accumulate_grad_hook"}
_GIVES_NO_ROWS = {"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "result_type", "equal"}


class PrunedRows(Tensor):
    real_rows: Tensor
    is_identity: bool  # It is the result of comparing the weight with itself, as a set or a dict does with a key.

    def __new__(cls, rows: Tensor, is_identity: bool = False) -> "PrunedRows":
        # `other.data = weight` and C++ extensions go round every check, so they must find a tensor with no rows.
        # With `requires_grad`, a gradient that is sent to this tensor fails on its shape, and is not lost in silence.
        self = Tensor._make_wrapper_subclass(
            cls, (0, *rows.shape[1:]), dtype=rows.dtype, device=rows.device, requires_grad=rows.requires_grad
        )
        vars(self).update(real_rows=rows, is_identity=is_identity, _is_param=isinstance(rows, nn.Parameter))
        return self

    def __getattr__(self, name: str) -> Any:
        """Trainers keep notes on a parameter. A tensor or a method among them could hand out the rows."""
        value = getattr(self.real_rows, name)
        if isinstance(value, Tensor) or callable(value):
            raise AttributeError(f"The weight of a pruned head does not offer {name}. {ADVICE}")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or hasattr(Tensor, name):
            super().__setattr__(name, value)
        else:
            setattr(self.real_rows, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.real_rows, name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _checked_call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        """TorchScript, `torch.func` and `torch.tensor` go round `__torch_function__`, and arrive here."""
        error = _refusal(_user(), str(func))
        LOG.error("logitsurgery: %s", error)  # TorchScript drops an error's message.
        raise error

    def __hash__(self) -> int:
        return hash(self.real_rows)

    def __bool__(self) -> bool:
        return self.is_identity or bool(self.real_rows)

    def __copy__(self) -> "PrunedRows":
        return PrunedRows(copy.copy(self.real_rows))

    def __deepcopy__(self, memo: dict[int, Any]) -> "PrunedRows":
        return PrunedRows(copy.deepcopy(self.real_rows, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A saved file holds a plain tensor, so that it loads without this package."""
        return self.real_rows.__reduce_ex__(protocol)

    def as_parameter(self) -> nn.Parameter:
        """The real rows, for a head that is given this tensor back. An optimizer that holds it still trains them."""
        if not isinstance(self.real_rows, nn.Parameter):
            self.real_rows = nn.Parameter(self.real_rows, self.real_rows.requires_grad)
        return self.real_rows


def real_rows_of(value: Any) -> Any:
    return value.real_rows if isinstance(value, PrunedRows) else value


def _refusal(user: str, operation: str) -> SurgeryError:
    return SurgeryError(f"{user} uses the weight of a pruned head, in {operation}. {ADVICE}")


@torch.compiler.disable(reason=f"This code uses the weight of a pruned head. {ADVICE}")
def _checked_call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name, user = _name_of(func), _user()
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    operands = operands[:1] if name in _TAKES_A_TEMPLATE else operands
    guarded = [operand for operand in operands if isinstance(operand, PrunedRows)]
    args, kwargs = tree_map_only(PrunedRows, real_rows_of, (args, kwargs))
    if not guarded or name in _GIVES_NO_ROWS or user.startswith(_KNOWN_USERS):
        return func(*args, **kwargs)
    rows = guarded[0].real_rows
    if user == "torch.autograd":  # `grad` returns the gradients of other tensors too.
        gradients = func(*args, **kwargs)
        return tree_map_only(Tensor, lambda one: PrunedRows(one) if one.shape == rows.shape else one, gradients)
    if name in _TAKES_A_HOOK:
        return func(rows, lambda tensor: real_rows_of(args[1](PrunedRows(tensor))))
    if not _may_run(name, user, rows, operands, args) or "out" in kwargs:
        raise _refusal(user, name)
    result = func(*args, **kwargs)

    def guard(tensor: Tensor) -> Tensor:
        if rows.requires_grad and _is_in_custom_function():
            raise _refusal(user, "an autograd.Function")
        if tensor is rows:
            return guarded[0]
        is_summary = name in _SUMMARIES
        holds_row_numbers = tensor.dtype == torch.int64 and not (is_summary and tensor is result)
        if holds_row_numbers or (not is_summary and tensor.numel() != rows.numel()):
            raise _refusal(user, name)
        if not tensor.ndim or name in _HISTOGRAMS:
            return tensor
        return PrunedRows(tensor, is_identity=name in ("eq", "__eq__") and args[0] is args[1])

    has_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
    return tree_map_only(Tensor, guard, result) if has_tensors else result


def _may_run(name: str, user: str, rows: Tensor, operands: list[Tensor], args: Any) -> bool:
    if name in _EXPORTS or (name == "data_ptr" and user.startswith("triton")):
        return False
    is_in_place = name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))
    if is_in_place and not isinstance(operands[0], PrunedRows):
        return False
    if name in ("__getitem__", "__setitem__") and not _keeps_every_row(rows, args[1]):
        return False
    return all(_is_elementwise(operand, rows) for operand in operands)


def _is_elementwise(operand: Tensor, rows: Tensor) -> bool:
    """Whether an operand has a value for each weight, or one for all. Hidden states and token ids have neither."""
    if isinstance(operand, PrunedRows):
        return True
    return operand.dtype not in (torch.int64, torch.int32) and (operand.shape == rows.shape or operand.ndim == 0)


def _keeps_every_row(rows: Tensor, index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    is_sliced = all(part is None or part is Ellipsis or isinstance(part, slice) for part in parts)
    return is_sliced and rows[index].numel() == rows.numel()


def _is_in_custom_function() -> bool:
    """Such a function would send its gradient to the stand-in. Checkpointing is safe, as it runs the code anew."""
    modules = map(module_of, frames_from(sys._getframe()))
    nearest = next((one for one in modules if one in ("torch.autograd.function", "torch.utils.checkpoint")), None)
    return nearest == "torch.autograd.function"


def _name_of(func: Any) -> str:
    """The operation's name, or that of the attribute that is being read or set."""
    return str(func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__)


def _user() -> str:
    """The module whose code is using the tensor."""
    modules = map(module_of, frames_from(sys._getframe()))
    return next((module for module in modules if not module.startswith(_DISPATCH)), "A thread")
