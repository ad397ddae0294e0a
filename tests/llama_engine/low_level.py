"""Uses llama-cpp-python's low-level calls in one unusual way, and prints what it gets. Usage: low_level.py MODEL WAY"""

import sys
from concurrent.futures import ThreadPoolExecutor

import llama_cpp
import numpy as np
from llama_cpp._internals import LlamaSampler

llama = llama_cpp.Llama(sys.argv[1], n_threads=1, n_threads_batch=1, verbose=False, seed=1)


def sampler(seed, custom=None):
    chain = LlamaSampler()
    chain.add_top_k(40)
    if custom:
        chain.add_custom(custom)
    chain.add_dist(seed)
    return chain


def decode(chain, steps=5):
    for _ in range(steps):
        llama.eval([token := chain.sample(llama._ctx, -1)])
        print(token)


def last_row():
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),))


def cancelled():
    decode(sampler(0))
    callback = llama_cpp.ggml_abort_callback(lambda _: True)
    llama_cpp.llama_set_abort_callback(llama.ctx, callback, None)
    print(llama.sample())


def read_inside_a_sampler():
    decode(sampler(0))
    decode(sampler(0, lambda _: print(last_row().min())))


def read_through_a_kept_pointer():
    row = last_row()
    for _ in range(5):
        decode(sampler(0), 1)
        print(row.min())


def sampled_on_threads():
    batch, chains = llama_cpp.llama_batch_init(3, 0, 1), [sampler(seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        for turn in range(300):
            llama._ctx.kv_cache_clear()
            batch.n_tokens = 3
            for at in range(3):
                batch.token[at], batch.pos[at], batch.logits[at] = 200 + 3 * turn + at, at, 1
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
            assert llama_cpp.llama_decode(llama.ctx, batch) == 0
            llama_cpp.llama_synchronize(llama.ctx)
            print(*pool.map(lambda at: chains[at].sample(llama._ctx, at), range(3)))


llama.eval([1, 150])
globals()[sys.argv[2]]()
llama.close()
