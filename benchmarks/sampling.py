"""Sampled decoding in transformers' `generate`, stock against `logitsurgery.rescue`, at one and eight sequences.

A step's *ending* runs from the end of the model's body to the stopping criteria. So it is the head and the sampler,
with the masks and penalties.
"""

import statistics
import time

import torch
import transformers

import logitsurgery
from benchmarks.common import GRANITE, Decoded, compare_requests, parser
from tests.real_requests import PROMPTS, SAMPLED, chats

REQUESTS = {"greedy": {"do_sample": False}} | {
    name: {"do_sample": True, "top_k": 0, **options} for name, options in SAMPLED.items()
}


def decode(model, inputs, options, steps, seed):
    """The prompt's step is left out of the times, and so is the next, in which rescue checks the head's weights."""
    bodies, ends, never = [], [], torch.zeros(len(inputs["input_ids"]), dtype=torch.bool)

    def note_end(*_, **__):
        ends.append(time.perf_counter())
        return never

    torch.manual_seed(seed)
    with model.get_decoder().register_forward_hook(lambda *_: bodies.append(time.perf_counter())):
        tokens = model.generate(
            **inputs, **options, max_new_tokens=steps + 2, eos_token_id=None, stopping_criteria=[note_end]
        )
    ending = statistics.mean(end - body for body, end in zip(bodies[2:], ends[2:], strict=True))
    return Decoded((ends[-1] - ends[1]) / steps, ending, tokens.tolist())


def main():
    options = parser(__doc__, model=GRANITE)
    options.add_argument("--dtype", default="bfloat16")
    options.add_argument("--steps", type=int, default=24)
    options = options.parse_args()
    dtype = getattr(torch, options.dtype)
    stock, rescued = (logitsurgery.load_model(options.model, rescue=flag, dtype=dtype) for flag in (False, True))
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
    for batch, rounds in ((1, len(PROMPTS)), (8, 3)):

        def decode_both(name, turn, batch=batch):
            some = (chats(len(PROMPTS)) * 2)[turn : turn + batch]
            inputs = tokenizer.apply_chat_template(some, add_generation_prompt=True, return_tensors="pt", padding=True)
            return [decode(model, inputs, REQUESTS[name], options.steps, turn) for model in (stock, rescued)]

        compare_requests(decode_both, REQUESTS, batch, rounds)
    print(logitsurgery.rescue(rescued))


if __name__ == "__main__":
    main()
