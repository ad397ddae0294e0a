"""Expands the rows of a GGUF tensor to float32, with ggml's own functions."""

import ctypes
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p

import numpy as np

from logitsurgery.surgery.checkpoint.gguf_file import GgufTensor


class _TypeTraits(ctypes.Structure):
    """The start of ggml_type_traits, as in engines/llama_cpp/contract.h. The engine's ggml was checked against it."""

    _fields_ = (
        ("type_name", c_char_p),
        ("blck_size", c_int64),
        ("blck_size_interleave", c_int64),
        ("type_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


def expand_rows(tensor: GgufTensor, rows: slice, ggml: str | None) -> np.ndarray:
    """`ggml` is the path of a running engine's library. Without it the gguf package is used, which has fewer types."""
    if ggml:
        get_traits = ctypes.CDLL(ggml).ggml_get_type_traits
        get_traits.restype = ctypes.POINTER(_TypeTraits)
        traits, stored = get_traits(int(tensor.kind)).contents, np.array(tensor.mapped()[rows])
        if traits.to_float and stored.shape[1] * traits.blck_size == tensor.shape[1] * traits.type_size:
            values = np.empty((len(stored), tensor.shape[1]), np.float32)
            traits.to_float(stored.ctypes.data, values.ctypes.data, values.size)
            return values
    return tensor.values(rows)
