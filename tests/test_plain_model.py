"""Whatever works on a stock model works on a rescued one, with the same result. A pruned one works or says why not."""

import copy
import gc
import pickle
import random
from concurrent.futures import ThreadPoolExecutor, wait

import peft
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import logitsurgery
from tests import tiny
from tests.checks import IDS, screen_of, stock, used_screen

GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}


@pytest.fixture(autouse=True)
def screen_always(monkeypatch):
    monkeypatch.setenv("LOGITSURGERY_MAX_STATES", "8")


@pytest.fixture(scope="module", params=["llama", "granite", "qwen3"])
def folder(request, tmp_path_factory):
    return tiny.save_peaked(tmp_path_factory.mktemp("peaked") / "model", request.param)


def like_the_head(model):
    return torch.randn_like(model.lm_head.weight.detach()) / 2


def train_a_step(model):
    model.train()(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.lm_head.parameters(), lr=3.0, fused=True).step()
    model.eval().zero_grad()


def write_through_numpy(model):
    model.lm_head.weight.detach().numpy()[::3] *= -2


def write_through_a_flat_vector(model):
    vector = nn.utils.parameters_to_vector(model.lm_head.parameters()).detach()
    nn.utils.vector_to_parameters(vector, model.lm_head.parameters())
    model.generate(IDS, **GREEDY)
    vector.copy_(vector.flip(0))


def with_lora(model, merge):
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.generate(input_ids=IDS, **GREEDY)
    return (adapted.merge_and_unload() if merge else adapted.unload()).requires_grad_()


def with_weight_norm(model):
    nn.utils.parametrizations.weight_norm(model.lm_head)
    model.generate(IDS, **GREEDY)
    nn.utils.parametrize.remove_parametrizations(model.lm_head, "weight")


def with_a_new_head(model):
    model.set_output_embeddings(nn.Linear(tiny.HIDDEN, len(model.lm_head.weight), bias=False))


OPERATIONS = [
    lambda model: model.lm_head.weight.data.copy_(like_the_head(model)),
    lambda model: model.lm_head.weight.data[77].mul_(20),
    lambda model: setattr(model.lm_head.weight, "data", like_the_head(model)),
    lambda model: setattr(model.lm_head, "weight", nn.Parameter(model.get_input_embeddings().weight)),
    lambda model: model.load_state_dict({"lm_head.weight": like_the_head(model)}, strict=False),
    lambda model: model.resize_token_embeddings(len(model.lm_head.weight) + 8, mean_resizing=False).weight,
    lambda model: setattr(model.config, "logits_scaling", -getattr(model.config, "logits_scaling", 1.0)),
    lambda model: model.bfloat16().float(),
    lambda model: model.tie_weights(),
    lambda model: pickle.loads(pickle.dumps(model)),
    lambda model: with_lora(model, merge=True),
    lambda model: with_lora(model, merge=False),
    copy.deepcopy,
    train_a_step,
    write_through_numpy,
    write_through_a_flat_vector,
    with_weight_norm,
    with_a_new_head,
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(3))
def test_random_sequences_of_ordinary_operations(folder, seed):
    models, screened = [stock(folder), logitsurgery.load_model(folder, rescue=True)], 0
    for step, operation in enumerate(random.Random(f"{seed} {models[0].config.model_type}").sample(OPERATIONS, 10)):
        answers = []
        for side, model in enumerate(models):
            torch.manual_seed(step)
            outcome = operation(model)
            models[side] = model = outcome if isinstance(outcome, nn.Module) else model
            answers.append([model.generate(IDS[:, :1], **GREEDY), model(IDS).logits, torch.rand(1)])
        assert all(map(torch.equal, *answers)), OPERATIONS.index(operation)
        screened = max(screened, logitsurgery.rescue(models[1]).screened_steps)
        has_screen = screen_of(models[1]) is not None
        assert has_screen or getattr(models[1].config, "logits_scaling", 1) < 0, OPERATIONS.index(operation)
    assert screened


def test_a_write_between_two_blocks_is_seen(folder):
    model, states = logitsurgery.load_model(folder, rescue=True), torch.randn(4, tiny.HIDDEN)
    for _ in range(2):
        with torch.no_grad(), logitsurgery.allow_estimates(top_k=20):
            torch.testing.assert_close(model.lm_head(states).topk(20), (states @ model.lm_head.weight.T).topk(20))
        assert used_screen(model)
        write_through_numpy(model)


def describe(model):
    parts = [*model.modules(), *model.parameters()]
    hooks = [[*module._forward_hooks, *module._forward_pre_hooks] for module in (model, model.lm_head)]
    return [(id(part), type(part), sorted(vars(part))) for part in parts], hooks


def test_it_keeps_its_classes_and_undo_restores_all(folder):
    model = stock(folder)
    model.generate(IDS, **GREEDY)
    before, handle = describe(model), logitsurgery.rescue(model)
    model.generate(IDS, **GREEDY)
    assert describe(model)[0] == before[0] and describe(model) != before
    handle.undo()
    model.generate(IDS, **GREEDY)
    assert describe(model) == before and handle.screened_steps == 7 and b"logitsurgery" not in pickle.dumps(model)


def test_no_old_head_is_kept_alive(folder):
    model = stock(folder)
    model.lm_head.weight.data = model.lm_head.weight.detach().clone()
    handle = logitsurgery.rescue(model)
    gc.collect()
    gc.disable()
    try:
        model.generate(IDS, **GREEDY)
        old = StorageWeakRef(model.lm_head.weight.untyped_storage())
        model.bfloat16()
        assert old.expired()
        model.generate(IDS, **GREEDY)
        current = StorageWeakRef(model.lm_head.weight.untyped_storage())
        del model
        assert current.expired() and handle.screened_steps == 14
    finally:
        gc.enable()


def test_threads_share_a_model_and_no_setting_of_the_process_is_touched(folder):
    backend, model = torch.backends.mkldnn.matmul, stock(folder)
    before, backend.fp32_precision, seen = backend.fp32_precision, "bf16", {"bf16"}
    with ThreadPoolExecutor(3) as pool:
        building = pool.submit(logitsurgery.rescue, model)
        while wait([building], 0.001).not_done:
            seen.add(backend.fp32_precision)
        backend.fp32_precision = before
        assert seen == {"bf16"} and building.result().not_rescued_because is None
        prompts = [IDS + shift for shift in range(6)]
        found = list(pool.map(lambda prompt: model.generate(prompt, **GREEDY), prompts))
    assert all(one.equal(stock(folder).generate(prompt, **GREEDY)) for one, prompt in zip(found, prompts, strict=True))
    assert building.result().screened_steps == 42


def test_a_peft_model_gains(folder):
    torch.manual_seed(0)
    model = peft.get_peft_model(stock(folder), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    expected, handle = model.generate(input_ids=IDS, **GREEDY), logitsurgery.rescue(model)
    assert model.generate(input_ids=IDS, **GREEDY).equal(expected) and handle.screened_steps == 7
