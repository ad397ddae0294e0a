"""Two workers give the logits of one, which are the original model's."""

import pytest
import torch
from vllm.distributed import get_tp_group

from tests.vllm_engine import oracle
from tests.vllm_engine.engine import TRACED, check_generation, generate, rows, start

pytestmark = pytest.mark.extended


def local_argmax(worker, hidden):
    model = worker.get_model()
    head, processor, hidden = model.lm_head, model.logits_processor, torch.tensor(hidden)
    with torch.inference_mode():
        best = processor.get_top_tokens(head, hidden, head.bias)
        # vLLM's top-k gathers int64 ids, which its shared-memory gather on AVX-512 can't do, for any model.
        get_tp_group().device_communicator.dist_module = torch.distributed
        return best.tolist(), processor.get_top_k_tokens(head, hidden, 4, head.bias)[0].tolist()


@pytest.mark.parametrize(("kind", "family"), [("pruned", "phi"), ("rescued", "phi"), ("rescued", "gemma4")])
def test_tensor_parallel(zoo, kind, family, monkeypatch):
    """Phi's head has a bias and rows of its own; Gemma 4's is capped, and tied."""
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")  # to send `local_argmax` to the workers
    source = zoo.source(family)
    with start(zoo.get(kind, family), tensor_parallel_size=2) as llm:
        check_generation(llm, source, kind)

        prompt = list(range(300, 364))
        found = rows(generate(llm, [prompt], prompt_logprobs=-1, max_tokens=1)[0].prompt_logprobs[1:])
        expected = oracle.limited(oracle.logits_after(source, prompt[:1], prompt[1:]), kind)
        torch.testing.assert_close(found, expected, **oracle.TOLERANCE)

        hidden, expected = oracle.head_io(source)
        top = oracle.limited(expected, kind).topk(4).indices
        for best, best_four in llm.collective_rpc(local_argmax, args=(hidden.tolist(),)):
            assert (best, best_four) == (top[:, 0].tolist(), top.tolist())


def test_tensor_parallel_w8a8(zoo):
    with start(zoo.get("w8a8"), tensor_parallel_size=2) as llm:
        for result in generate(llm, logprobs=-1):
            output = result.outputs[0]
            expected = oracle.logits_after(zoo.source(), result.prompt_token_ids, output.token_ids)
            oracle.check_int8_logits(rows(output.logprobs), expected)


def test_pipeline_parallel(zoo, kind):
    """The last stage has no embedding for a rescued head to borrow."""
    # In eager mode the CPU build skips the warm-up that allocates the buffers between stages.
    with start(zoo.get(kind, "llama_tied"), pipeline_parallel_size=2, **TRACED) as llm:
        check_generation(llm, zoo.source("llama_tied"), kind)
