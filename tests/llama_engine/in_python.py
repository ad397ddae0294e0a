"""Prints llama-cpp-python's answers to some kinds of request. Usage: in_python.py MODEL KIND..."""

import sys

from llama_cpp import Llama, LlamaGrammar, LogitsProcessorList

REQUESTS = {
    "default": {},
    "greedy": {"temperature": 0},
    "penalty": {"repeat_penalty": 1.3, "min_p": 0, "temperature": 2},
    "processor": {"logits_processor": LogitsProcessorList([lambda _, logits: -abs(logits - logits.mean())])},
    "grammar": {"grammar": LlamaGrammar.from_string("root ::= [a-f]{999}")},
    "mirostat": {"mirostat_mode": 2},
    "logprobs": {"logprobs": 3},
}

model, *kinds = sys.argv[1:]
llama = Llama(model, n_threads=1, n_threads_batch=1, logits_all="logprobs" in kinds, verbose=False)
for kind in kinds:
    print(llama("abc def", max_tokens=40, seed=1, **REQUESTS[kind])["choices"])
llama.close()
