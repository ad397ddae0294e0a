"""Holds a rescued server's tokens to those of its own dense head and sampler, for the same seeds.

A request that asks for logprobs takes the dense product. So each request is sent twice, with and without them.
"""

from logitsurgery.runtime_patch.kernels.sampling import GREEDY, Sampling
from logitsurgery.surgery.inference.served_head import ServedHead
from logitsurgery.surgery.inference.server import Server
from logitsurgery.surgery.io.progress import progress
from logitsurgery.surgery.verify.checks.findings import Findings

# Every engine screens the first three. SGLang takes the dense product for a seeded top_p.
_REQUESTS = {
    "greedy": GREEDY,
    "top_k": Sampling(0.7, top_k=20),
    "top_k and min_p": Sampling(top_k=64, min_p=0.05),
    "no cut-off": Sampling(),
    "top_p": Sampling(top_p=0.95),
}
# A tie may change one token in this many. In bf16, equal logits often lie at the edge of top-p.
_TOKENS_FOR_A_TIE, _TOKENS_FOR_A_TIE_AT_TOP_P = 1000, 64


def check_draws(server: Server, prompts: list[list[int]], limit: int) -> tuple[ServedHead, Findings]:
    """Returns what the server's metrics counted during the requests that the screen should serve, and the findings."""
    with progress("Drawing with and without the screen", "requests", 2 * len(_REQUESTS)) as advance:

        def ask_each(is_dense: bool) -> list[list[list[int]]]:
            answers = []
            for seed, sampling in enumerate(_REQUESTS.values()):
                answers.append(server.sample(prompts, limit, sampling, seed, with_logprobs=is_dense))
                advance(1)
            return answers

        before = server.head()
        screened = ask_each(is_dense=False)
        counted, dense = server.head().since(before), ask_each(is_dense=True)

    wrong = []
    for seed, (name, sampling) in enumerate(_REQUESTS.items()):
        differing = 0
        for prompt, ours, theirs in zip(prompts, screened[seed], dense[seed], strict=True):
            # The body's last bits depend on the batch and on the prefix cache, so a difference must show again alone.
            again = (server.sample([prompt], limit, sampling, seed, with_logprobs=flag) for flag in (False, True))
            differing += ours != theirs and next(again) != next(again)
        tokens_for_a_tie = _TOKENS_FOR_A_TIE_AT_TOP_P if sampling.top_p < 1 else _TOKENS_FOR_A_TIE
        if differing > len(prompts) * limit // tokens_for_a_tie:
            wrong.append(f"{differing} of {len(prompts)} ({name})")
    if wrong:
        message = f"For the same seed, answers differ from its dense head's: {', '.join(wrong)}."
        return counted, Findings.of_problem("tokens", message)
    return counted, Findings()
