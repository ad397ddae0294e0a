"""Whatever a tool does with a pruned model's head, it works, or it stops and names `--trim`."""

import copy
import io
import pickle

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import disk_offload
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune

import logitsurgery
from logitsurgery import SurgeryError
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.tensor([[5, 200, 20, 100, 9]])  # All are kept and lie below K, so that nothing raises by itself.
STATES = torch.randn(5, tiny.HIDDEN, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def folder(saved, keepset, tmp_path):
    return logitsurgery.prune(saved(), keepset=keepset, output=tmp_path / "pruned").output


@pytest.fixture
def model(folder):
    torch.compiler.reset()
    return logitsurgery.load_model(folder)


def stops():
    return pytest.raises(SurgeryError, match="--trim")


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def product(states, weight):
    return states @ weight.T


class Elementwise(torch.autograd.Function):
    forward = staticmethod(lambda context, weight: weight.round())
    backward = staticmethod(lambda context, gradient: gradient)


class Identity(Elementwise):
    forward = staticmethod(lambda context, weight: weight)


class Penalty(torch.autograd.Function):
    forward = staticmethod(lambda context, weight: weight.sum())
    backward = staticmethod(lambda context, gradient: gradient.expand(512, tiny.HIDDEN))


READS = {
    "a product": lambda weight: STATES @ weight.T,
    "a linear layer": lambda weight: F.linear(STATES, weight.detach().float()),
    "einsum on a copy": lambda weight: torch.einsum("nh,kh->nk", STATES, copy.deepcopy(weight.data)),
    "broadcasting": lambda weight: (weight * STATES[0]).sum(-1),
    "an output buffer": lambda weight: torch.mm(STATES, weight.data.T, out=torch.empty(0)),
    "a chunk of the vocabulary": lambda weight: weight.split(128),
    "one row": lambda weight: weight[200],
    "a slice": lambda weight: weight[:300],
    "rows by a list": lambda weight: weight[[5, 200]],
    "a token beyond K": lambda weight: weight[torch.tensor([tiny.VOCAB - 1])],
    "an embedding": lambda weight: F.embedding(IDS, weight),
    "the shortest row": lambda weight: weight.norm(dim=1).argmin(),
    "the longest row": lambda weight: weight.norm(dim=1).max(0),
    "rows by their length": lambda weight: weight.norm(dim=1).argsort(),
    "a mask by token": lambda weight: torch.zeros_like(weight).__setitem__(200, 1),
    "a gradient hook": lambda weight: (weight.register_hook(lambda rows: rows[200]), weight.sum().backward()),
    "autograd.grad": lambda weight: torch.autograd.grad(weight.sum(), weight)[0][200],
    "vjp": lambda weight: torch.autograd.functional.vjp(lambda rows: product(STATES, rows).sum(), weight),
    "a write to one row": lambda weight: weight.data.__setitem__(200, 0),
    "padding to V rows": lambda weight: F.pad(weight, (0, 0, 0, tiny.VOCAB - len(weight))),
    "a copy into a buffer": lambda weight: torch.empty(weight.shape).copy_(weight),
    "a new parameter": lambda weight: STATES @ nn.Parameter(weight).T,
    "a shallow copy": lambda weight: STATES @ copy.copy(weight).T,
    "a new tensor": lambda weight: torch.tensor(weight),
    "torch.func": lambda weight: torch.func.grad(lambda rows: product(STATES, rows).sum())(weight),
    "an fx graph": lambda weight: torch.fx.symbolic_trace(product)(STATES, weight),
    "a compiled function": lambda weight: compiled(product)(STATES, weight),
    "numpy": lambda weight: np.asarray(weight.detach()),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_that_would_take_rows_for_tokens_stops_and_changes_nothing(model, read):
    expected = model(IDS).logits
    with stops():
        read(model.lm_head.weight)
    assert model(IDS).logits.equal(expected)


@pytest.mark.parametrize("function", [Elementwise, Identity, Penalty])
def test_a_gradient_that_would_not_reach_the_rows_stops(model, function):
    with stops():
        function.apply(model.lm_head.weight).sum().backward()


def test_a_tensor_that_takes_the_weights_memory_gets_no_rows(model):
    other = torch.empty(512, tiny.HIDDEN)
    other.data = model.lm_head.weight.data
    assert (STATES @ other.T).shape == (len(STATES), 0)


def test_the_weight_is_its_parameter_in_a_set_and_to_an_optimizer(model):
    weight, optimizer = model.lm_head.weight, torch.optim.AdamW(model.parameters())
    weight.register_hook(lambda gradient: gradient * 0)
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    assert len(set(model.parameters()) - {weight}) == len(list(model.parameters())) - 1
    assert optimizer.state[weight]["step"] == 1 and not optimizer.state[weight]["exp_avg"].any()


def test_the_head_takes_rows_that_were_computed_from_its_own(model):
    doubled, expected = {"lm_head.weight": model.lm_head.weight * 2}, model(IDS).logits * 2
    assert torch.func.functional_call(model, doubled, IDS).logits.equal(expected)
    model.load_state_dict(doubled, strict=False)
    assert model(IDS).logits.equal(expected)
    nn.init.trunc_normal_(model.lm_head.weight, a=1.0, b=2.0)
    assert model.lm_head.weight.aminmax().min >= 1 and model.lm_head.weight.shape.numel() == 512 * tiny.HIDDEN


def test_a_head_that_was_emptied_and_loaded_again_keeps_its_token_ids(model):
    expected, stored = model.lm_head(STATES), copy.deepcopy(model.lm_head.state_dict())
    model.lm_head.to("meta").to_empty(device="cpu").load_state_dict(stored)
    assert model.lm_head(STATES).equal(expected)


def test_a_trainers_notes_stay_on_the_parameter(model):
    model.lm_head.weight.no_weight_decay = True
    model.lm_head.weight.master_copy = torch.ones(512, tiny.HIDDEN)
    assert model.lm_head.weight.no_weight_decay and model.lm_head.get_parameter("weight").no_weight_decay
    with pytest.raises(AttributeError, match="--trim"):
        STATES @ model.lm_head.weight.master_copy.T


def test_torchscript_stops_and_the_log_has_the_cause(model, caplog):
    with pytest.raises(RuntimeError):
        torch.jit.script(product)(STATES, model.lm_head.weight)
    assert "--trim" in caplog.text


def reassigned(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight * 2)
    return model.lm_head.weight


def through_a_wrapper(model):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    return peft.get_peft_model(model, config).get_output_embeddings().weight


def gradient(model):
    model(IDS, labels=IDS).loss.backward()
    return model.lm_head.weight.grad


ROUTES = {
    "get_output_embeddings": lambda model: model.get_output_embeddings().weight,
    "another dtype": lambda model: model.bfloat16().lm_head.weight,
    "a deep copy": lambda model: copy.deepcopy(model).lm_head.weight,
    "a pickle": lambda model: pickle.loads(pickle.dumps(model)).lm_head.weight,
    "a new parameter": reassigned,
    "PEFT": through_a_wrapper,
    "a compiled head": lambda model: compiled(model.lm_head).weight,
    "its gradient": gradient,
    "weight_norm": lambda model: nn.utils.parametrizations.weight_norm(model.lm_head).weight,
    "torch's pruning": lambda model: prune.l1_unstructured(model.lm_head, "weight", 0.5).weight,
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_the_weight_is_guarded_however_it_is_reached(model, route):
    weight = route(model)
    with stops():
        STATES.to(weight) @ weight.T


class FusedLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        states = self.model.model(ids, use_cache=False).last_hidden_state[0, :-1]
        return F.cross_entropy(states @ self.model.lm_head.weight.T, ids[0, 1:])


class OwnProduct(FusedLoss):
    def forward(self, states):
        return states @ self.model.lm_head.weight.T


def patched_forward(model):
    weight = model.lm_head.weight
    model.forward = lambda ids: F.cross_entropy(model.model(ids).last_hidden_state[0] @ weight.T, ids[0])
    model(IDS)


def swap_head(model):
    old, model.lm_head = model.lm_head, nn.Linear(tiny.HIDDEN, len(model.lm_head.weight), bias=False)
    model.lm_head.weight = old.weight
    return model


def head_with_the_same_data(model):
    old = model.lm_head
    new_short_head(model).lm_head.weight.data = old.weight.data
    return model


def new_short_head(model):
    model.lm_head = nn.Linear(tiny.HIDDEN, len(model.lm_head.weight))
    return model


TOOLS = {
    "a fused loss": lambda model: FusedLoss(model)(IDS),
    "compiled": lambda model: compiled(FusedLoss(model))(IDS),
    "exported": lambda model: torch.export.export(FusedLoss(model), (IDS,)),
    "traced": lambda model: torch.jit.trace(FusedLoss(model), IDS),
    "symbolically traced": lambda model: torch.fx.symbolic_trace(OwnProduct(model))(STATES),
    "a patched forward": patched_forward,
    "a swapped head": lambda model: swap_head(model).generate(IDS, max_new_tokens=2),
    "a head given its data": lambda model: head_with_the_same_data(model)(IDS),
    "a new head, compiled": lambda model: compiled(new_short_head(model))(IDS),
    "LoRA": lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))(input_ids=IDS),
    "resizing": lambda model: model.resize_token_embeddings(9),
}


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_a_tool_that_would_take_rows_for_tokens_stops(model, tool):
    with stops():
        tool(model)


def test_a_head_with_as_many_rows_as_columns_is_guarded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keepset = tiny.write_keepset(tmp_path / "square.json", tiny.keep_ids(384))
    tiny.build("LlamaForCausalLM", {**tiny.FAMILIES["llama"][1], "hidden_size": 384}).save_pretrained("source")
    tiny.tokenizer().save_pretrained("source")
    weight = logitsurgery.load_model(logitsurgery.prune("source", keepset=keepset, output="square")).lm_head.weight
    for read in (lambda: weight[300], lambda: weight[:300], lambda: weight.select(0, 300)):
        with stops():
            read()


def test_a_fused_loss_in_one_graph_stops(model):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="--trim"):
        compiled(lambda states: states @ model.lm_head.weight.T, fullgraph=True)(STATES)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16", "nvfp4"])
def test_a_quantized_head_is_guarded_too(saved, keepset, tmp_path, scheme):
    model = logitsurgery.load_model(
        logitsurgery.prune(saved(), keepset=keepset, quantize=scheme, output=tmp_path / "q")
    )
    assert type(model(IDS).logits) is torch.Tensor
    with stops():
        FusedLoss(model)(IDS)


def test_other_ways_to_run_the_model_give_its_logits(model, tmp_path):
    expected, states = model(IDS).logits, model.model(IDS).last_hidden_state
    assert model.lm_head.forward(states).equal(expected) and model.lm_head(states).equal(expected)
    assert pickle.loads(pickle.dumps(model))(IDS).logits.equal(expected)
    assert compiled(model, fullgraph=True)(IDS, use_cache=False).logits.equal(expected)
    assert compiled(lambda x: model.lm_head(x.to(model.lm_head.weight.dtype)))(states).equal(expected)
    assert compiled(model.lm_head, fullgraph=True)(states).equal(expected)
    assert torch.export.export(model.lm_head, (states,)).module()(states).equal(expected)
    assert torch.ao.quantization.quantize_dynamic(model, {nn.Linear})(IDS).logits.isinf().equal(expected.isinf())
    assert disk_offload(copy.deepcopy(model), tmp_path / "disk", torch.device("cpu"))(IDS).logits.equal(expected)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    adapted(input_ids=IDS, labels=IDS).loss.backward()
    assert adapted(input_ids=IDS).logits.equal(expected)
    assert "already pruned" in logitsurgery.rescue(adapted).not_rescued_because


def test_the_weight_can_be_inspected_and_stored_as_a_whole(model, folder, tmp_path):
    stored, weight = load_file(f"{folder}/model.safetensors")["lm_head.weight"], model.lm_head.weight
    torch.testing.assert_close(weight, stored)
    assert {type(one) for one in model.parameters()} == {nn.Parameter}
    assert isinstance(weight, nn.Parameter) and weight.isfinite().all() and (weight - stored).abs().max() == 0
    assert weight.norm().item() == stored.norm().item() and str(stored[0, 0])[7:13] in str(weight)
    torch.save(model.state_dict(), file := io.BytesIO())
    save_file(model.state_dict(), tmp_path / "copy.safetensors")
    for loaded in (
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        load_file(tmp_path / "copy.safetensors"),
    ):
        assert type(loaded["lm_head.weight"]) is torch.Tensor and loaded["lm_head.weight"][7].equal(stored[7])
    assert model.lm_head.get_parameter("weight")[7].equal(stored[7])


OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "foreach Adam": lambda parameters: torch.optim.Adam(parameters, weight_decay=0.1, foreach=True),
    "Adafactor": transformers.optimization.Adafactor,
}


@pytest.mark.parametrize("optimizer_for", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_the_head_trains_as_a_plain_layer_with_the_same_rows_does(model, optimizer_for):
    twin = nn.Linear(tiny.HIDDEN, len(model.lm_head.weight), bias=False)
    twin.weight.data = model.lm_head.get_parameter("weight").detach().clone()
    rows, tokens, before = (
        torch.arange(300, 305),
        torch.tensor(tiny.keep_ids(512))[300:305],
        twin.weight.detach().clone(),
    )
    for head, labels in ((model.lm_head, tokens), (twin, rows)):
        optimizer = optimizer_for([head.weight])
        for _ in range(2):
            F.cross_entropy(head(STATES), labels).backward()
            nn.utils.clip_grad_norm_([head.weight], 1.0)
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.lm_head.weight, twin.weight)
    assert not twin.weight.equal(before)
