"""Classifier-free guidance by a logits processor that knows nothing of pruning."""

import pytest

from tests.vllm_engine import IS_OLD, oracle
from tests.vllm_engine.engine import PROMPTS, generate, start, tokens

SCALE = 1.5
PAIR = PROMPTS[:2]  # conditional, unconditional


def blend(logits, rows):
    """Give both requests of a pair `u + s * (c - u)`, so that they choose the same token."""
    if len(rows) == 2:
        conditional, unconditional = logits[rows[0]], logits[rows[1]]
        logits[[*rows.values()]] = unconditional + SCALE * (conditional - unconditional)
    return logits


if IS_OLD:
    from vllm.v1.sample.logits_processor import LogitsProcessor

    class Guidance(LogitsProcessor):
        def __init__(self, vllm_config, device, is_pin_memory):
            self.rows = {}

        def is_argmax_invariant(self):
            return False

        def update_state(self, batch_update):
            if batch_update:
                assert not batch_update.moved
                self.rows |= {PAIR.index(list(prompt)): row for row, _, prompt, _ in batch_update.added}

        def apply(self, logits):
            return blend(logits, self.rows)

else:
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

    class Guidance(LogitsProcessor):
        def __init__(self, vllm_config, req_states):
            self.lengths = req_states.prompt_len.np  # The two prompts differ in length.

        def add_request(self, req_idx, sampling_params):
            return True

        def apply(self, logits, ctx):
            lengths = self.lengths[ctx.idx_mapping_np].tolist()
            rows = {which: lengths.index(len(prompt)) for which, prompt in enumerate(PAIR) if len(prompt) in lengths}
            return blend(logits, rows)


def guided(folder):
    with start(folder, logits_processors=[Guidance], logprobs_mode="processed_logits") as llm:
        return generate(llm, PAIR, logprobs=2)


@pytest.mark.parametrize("kind", ["pruned", pytest.param("rescued", marks=pytest.mark.extended)])
def test_guidance(zoo, kind):
    first, second = tokens(guided(zoo.get(kind)))
    conditional, unconditional = (oracle.logits_after(zoo.source(), prompt, first) for prompt in PAIR)
    expected = oracle.limited(unconditional + SCALE * (conditional - unconditional), kind)
    assert first == second
    regret = expected.amax(-1) - expected[range(len(first)), first]
    assert regret.max() == 0
