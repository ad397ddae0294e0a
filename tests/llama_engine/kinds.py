"""Every kind of request, by what it reads of the logits."""

from logitsurgery.runtime_patch.kernels.interface import PROBE
from tests.llama_engine.release import PROMPT

STEPS = 40
_RARE = range(2000, 2024)
_REPEATS = [*(one for token in _RARE for one in (300, token)), 300]
SHOWN = {"n_probs": 10, "post_sampling_probs": True}
_REASONING = {
    "reasoning_budget_start_tag": "<s>",
    "reasoning_budget_end_tag": "end",
    "reasoning_budget_message": "stop",
}
_SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "maxLength": 150, "minLength": 150}},
    "required": ["code"],
}

# The screen serves these whatever their samplers are.
PLAIN = {
    "default": {},
    "greedy": {"temperature": 0},
    "another seed": {"seed": 7, "temperature": 1.5},
    "samplers after the cut-off": {"typical_p": 0.8, "xtc_probability": 0.5, "dynatemp_range": 0.5},
    "probabilities after sampling": SHOWN,
    "a reasoning budget": {"logit_bias": [[1, 99]], "reasoning_budget_tokens": 3, **_REASONING},
    "a json schema": {"json_schema": _SCHEMA},
}
# The screen serves these too, because it knows what their samplers do.
GUARDED = {
    "top-k 200": {"top_k": 200, "top_p": 1, "min_p": 0, "temperature": 50},
    "a grammar": {"grammar": 'root ::= ("q" [a-f]+)*  "0"{99}'},
    "a grammar with fewer tokens than k": {"grammar": "root ::= [0-7]{99}", "n_probs": 40, "post_sampling_probs": True},
    "a bias": {"logit_bias": [[token, 30] for token in _RARE]},
    "two biases on a token": {"logit_bias": [[token, 8] for token in (*_RARE, *_RARE)]},
    "banned tokens": {"logit_bias": [[token, False] for token in range(8192) if token % 50]},
    "a repetition penalty": {"repeat_penalty": 1.1, "presence_penalty": -20},
    "penalties that cancel on a probe": {"repeat_penalty": 0.5, "presence_penalty": PROBE, "top_k": 5, **SHOWN},
    "dry": {"dry_multiplier": -30, "dry_allowed_length": 1, "prompt": _REPEATS, **SHOWN},
}
# These read every logit. Each is given with the reason that its steps are counted under.
DENSE = {
    "no cut-off": ({"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 3}, "request"),
    "top-k 1000": ({"top_k": 1000, "top_p": 1, "min_p": 0, "temperature": 9}, "request"),
    "mirostat": ({"mirostat": 1, "mirostat_tau": 6, "temperature": 0.8, **SHOWN}, "request"),
    "mirostat 2": ({"mirostat": 2, "mirostat_tau": 12, "temperature": 3}, "request"),
    "another order": ({"samplers": ["typ_p", "top_k", "temperature"], "typical_p": 0.5}, "request"),
    "top-n-sigma": ({"top_n_sigma": 1.0, "min_p": 0, "top_p": 1, "temperature": 3}, "request"),
    "a grammar with no cut-off": (
        {"grammar": "root ::= [a-f]{999}", "top_k": 0, "min_p": 0, "temperature": 3},
        "request",
    ),
    "n_probs": ({"n_probs": 5}, "caller"),
}
REQUESTS = PLAIN | GUARDED | {name: request for name, (request, _) in DENSE.items()}


def ask(server, name):
    return server.complete(**{"prompt": PROMPT, "n_predict": STEPS, **REQUESTS[name]})


def ask_after_default(server, name):
    """A request that the screen serves comes first, so the first step of the next one has been postponed."""
    ask(server, "default")
    return ask(server, name)
