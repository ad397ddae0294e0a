"""`LOGITSURGERY_RESCUE=1` in a real engine: each kind of request gets the stock engine's answer."""

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoTokenizer

from logitsurgery import SurgeryError
from logitsurgery.runtime_patch.engine import vllm_steps
from logitsurgery.runtime_patch.heads.demand import Demand, Need
from logitsurgery.runtime_patch.heads.rescued import RescuedHead
from tests import tiny
from tests.vllm_engine import oracle
from tests.vllm_engine.engine import PROMPTS, generate, start, tokens
from tests.vllm_engine.kinds import DENSE, GUARDED, SCREENED, agree, ask, ask_each, kinds, params_of, stock_answers
from tests.vllm_engine.zoo import KEPT

RESCUE = {"hf_overrides": {"logitsurgery_rescue": True}, "logprobs_mode": "raw_logprobs"}
TINY_PROMPTS = [[*prompt, *range(600 + 30 * index, 630 + 30 * index)] for index, prompt in enumerate(PROMPTS)]


@pytest.fixture
def steps(monkeypatch):
    """For each call of a rescued head in this process, whether it used its screen."""
    used, call = [], RescuedHead.__call__

    def noting(head, states, demand):
        logits = call(head, states, demand)
        used.append(logits is not None)
        return logits

    monkeypatch.setattr(RescuedHead, "__call__", noting)
    return used


@pytest.fixture(scope="module")
def requests():
    return kinds(list(range(700, 724)), [token for token in range(3, tiny.VOCAB) if token % 40])


@pytest.fixture(scope="module")
def expected(zoo, requests):
    return stock_answers(zoo.peaked(), TINY_PROMPTS, requests)


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, zoo):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LOGITSURGERY_RESCUE", "1")
            with start(zoo.peaked(), logprobs_mode="raw_logprobs") as llm:
                assert llm.apply_model(lambda model: type(model).__name__) == ["LlamaForCausalLM"]
                yield llm

    @pytest.mark.parametrize("name", [*SCREENED, *DENSE])
    def test_each_kind_of_request(self, llm, requests, expected, steps, name):
        assert agree(ask(llm, TINY_PROMPTS, params_of(requests[name])), expected[name])
        assert any(steps) == (name in SCREENED)
        assert all(steps) or name not in SCREENED or name == "prompt logprobs"

    @pytest.mark.parametrize("name", [*GUARDED, *DENSE])
    def test_each_goes_wrong_without_its_guard(self, llm, requests, expected, monkeypatch, name):
        monkeypatch.setattr(vllm_steps, "_demand_of_first", lambda *_: Demand((Need(1),)))
        assert not agree(ask(llm, TINY_PROMPTS, params_of(requests[name])), expected[name])

    def test_a_runner_that_is_not_hooked_takes_the_dense_product(self, llm, requests, expected, steps, monkeypatch):
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner

        for name in ("execute_model", "sample_tokens"):
            monkeypatch.setattr(GPUModelRunner, name, getattr(GPUModelRunner, name).__wrapped__)
        assert agree(ask(llm, TINY_PROMPTS, params_of(requests["named logprobs"])), expected["named logprobs"])
        assert steps and not any(steps)

    def test_a_constrained_request_does_not_cost_a_batch_its_screen(self, llm, requests, expected, steps):
        few = {name: requests[name] for name in ("greedy", "allowed_token_ids", "regex", "top_k", "penalties")}
        assert agree(ask_each(llm, TINY_PROMPTS, few, 12)["mixed"], expected["mixed"]) and all(steps)

    def test_sampling_with_no_cut_off_keeps_the_distribution(self, zoo, llm, steps):
        outputs = generate(llm, PROMPTS[:1], temperature=2, n=1500, max_tokens=1, seed=0)[0].outputs
        chances = (oracle.logits_after(zoo.peaked(), PROMPTS[0], [0])[0] / 2).softmax(-1)
        assert oracle.fits(chances, [output.token_ids[0] for output in outputs]) and all(steps)

    @pytest.mark.parametrize("way", ["a path", "tensors", "load_weights"])
    def test_new_weights_give_the_new_models_tokens(self, zoo, llm, steps, way):
        new = zoo.peaked(seed=1 + len(way))
        weights = list(load_file(new / "model.safetensors").items())
        if way == "a path":
            llm.collective_rpc("reload_weights", kwargs={"weights_path": str(new)})
        elif way == "tensors":
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights)})
        else:
            llm.collective_rpc(lambda worker: load_as_a_trainer_does(worker, weights))
        llm.reset_prefix_cache()
        assert tokens(generate(llm)) == [oracle.greedy(new, "ordinary", prompt, 8) for prompt in PROMPTS] and all(steps)


def load_as_a_trainer_does(worker, weights):
    """The CPU build computes from repacked copies, so it needs a whole reload, after which the flags are cleared."""
    worker.model_runner.reload_weights(weights_iterator=iter(weights))
    rescue = worker.get_model().logitsurgery_rescue
    rescue.may_have_changed = False  # As if no hook had seen it.


def lose_the_first_ranks_screen(worker):
    if worker.rank == 0:
        worker.get_model().logitsurgery_rescue.head = None


def class_and_rows(model):
    return type(model).__name__, len(model.model.embed_tokens.weight), model.lm_head.num_embeddings_per_partition


@pytest.mark.parametrize(
    ("architecture", "embedding_rows"), [("LlamaForCausalLM", tiny.VOCAB // 2), ("WholeEmbeddingLlama", tiny.VOCAB)]
)
def test_two_ranks_equal_one(zoo, requests, expected, capfd, monkeypatch, architecture, embedding_rows):
    monkeypatch.setenv("LOGITSURGERY_AUDIT", "1")
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")  # This lets a function be sent to the workers.
    settings = {
        **RESCUE,
        "hf_overrides": {**RESCUE["hf_overrides"], "architectures": [architecture]},
        "model_class_overrides": {"WholeEmbeddingLlama": "tests.vllm_engine.whole_embedding:WholeEmbeddingLlama"},
    }
    with start(zoo.peaked(), tensor_parallel_size=2, **settings) as llm:
        assert llm.apply_model(class_and_rows) == [(architecture, embedding_rows, tiny.VOCAB // 2)] * 2
        found = ask_each(llm, TINY_PROMPTS, requests, 12)
        llm.collective_rpc(lose_the_first_ranks_screen)
        assert agree(ask(llm, TINY_PROMPTS, params_of(requests["regex"])), expected["regex"])
    assert [name for name in expected if not agree(found[name], expected[name])] == []
    audits = [line for line in "".join(capfd.readouterr()).splitlines() if "logitsurgery audit" in line]
    assert sum("64 steps checked" in line for line in audits) == 2 and all(" 0 mismatches" in line for line in audits)


def test_a_pruned_head_refuses_another_keepset(zoo):
    other = zoo.operate(zoo.source(seed=1), "pruned", tiny.keep_ids(len(KEPT), seed=1))
    with start(zoo.get("pruned")) as llm:
        for arguments in ({"weights_path": str(other)}, {"weights_iterator": iter([])}):
            with pytest.raises(SurgeryError, match="holds the rows of one keepset"):
                llm.collective_rpc("reload_weights", kwargs=arguments)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(zoo.get("pruned", seed=1))})
        assert tokens(generate(llm, PROMPTS[:1])) == [oracle.greedy(zoo.source(seed=1), "pruned", PROMPTS[0], 8)]


@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", pytest.param("ibm-granite/granite-4.0-350m", marks=pytest.mark.extended)],
)
def test_a_real_model(name, steps):
    source = snapshot_download(name, allow_patterns=["*.json", "*.jinja", "model.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(source)
    texts = ["Ticket: The software update was late again.\nroute:", "The capital of Kazakhstan is"]
    prompts = [tokenizer.encode(text) for text in texts]
    likely = torch.cat([oracle.logits_after(source, prompt, [0]).topk(120).indices[0] for prompt in prompts])
    requests = kinds(list(range(40_000, 40_024)), likely.unique().tolist())
    expected = stock_answers(source, prompts, requests, 4)
    with start(source, **RESCUE) as llm:
        found = ask_each(llm, prompts, requests, 4)
    assert [name for name in expected if not agree(found[name], expected[name])] == []
    assert sum(steps) > len(steps) / 2
