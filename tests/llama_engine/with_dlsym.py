"""Decodes through ctypes, and prints each token. The last ten come with a digest of their logits.

Usage: with_dlsym.py LIBRARY MODE -m MODEL
"""

import ctypes
import hashlib
import sys
from ctypes import POINTER, Structure, byref, c_char_p, c_int32, c_void_p


class Settings(Structure):
    """A struct this large is passed in memory, so it can stand for any smaller one."""

    _fields_ = (("bytes", ctypes.c_char * 1024),)


class Batch(Structure):
    _fields_ = (("n_tokens", c_int32), ("arrays", c_void_p * 6))


def main(library_path, mode, _flag, model_path):
    library = ctypes.CDLL(library_path, getattr(ctypes, mode))

    def call(name, result, *arguments):
        function = getattr(library, name)
        function.restype = result
        value = function(*arguments)
        return c_void_p(value) if result is c_void_p else value

    call("llama_backend_init", None)
    settings = call("llama_model_default_params", Settings)
    model = call("llama_model_load_from_file", c_void_p, c_char_p(model_path.encode()), settings)
    context = call("llama_init_from_model", c_void_p, model, call("llama_context_default_params", Settings))
    call("llama_set_n_threads", None, context, 1, 1)
    vocab = call("llama_vocab_n_tokens", c_int32, call("llama_model_get_vocab", c_void_p, model))
    sampler, token = call("llama_sampler_init_top_k", c_void_p, 40), c_int32(1)
    chain = call("llama_sampler_chain_init", c_void_p, True)
    for stage in (sampler, call("llama_sampler_init_dist", c_void_p, 0)):
        call("llama_sampler_chain_add", None, chain, stage)
    for step in range(50):
        assert call("llama_decode", c_int32, context, call("llama_batch_get_one", Batch, byref(token), 1)) == 0
        token.value = call("llama_sampler_sample", c_int32, chain, context, -1)
        row = call("llama_get_logits_ith", POINTER(ctypes.c_char), context, -1)[: 4 * vocab] if step >= 40 else b""
        print(token.value, hashlib.sha256(row).hexdigest())


if __name__ == "__main__":
    main(*sys.argv[1:])
