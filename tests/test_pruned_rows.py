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
from accelerate import cpu_offload
from safetensors.torch import load_file, save_file
from torch import nn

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
    "a write to one row": lambda weight: weight.data.__setitem__(200, 0),
    "padding to V rows": lambda weight: F.pad(weight, (0, 0, 0, tiny.VOCAB - len(weight))),
    "a copy into a buffer": lambda weight: torch.empty(weight.shape).copy_(weight),
    "a new parameter": lambda weight: STATES @ nn.Parameter(weight).T,
    "numpy": lambda weight: np.asarray(weight.detach()),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_that_would_take_rows_for_tokens_stops_and_changes_nothing(model, read):
    expected = model(IDS).logits
    with stops():
        read(model.lm_head.weight)
    assert model(IDS).logits.equal(expected)


def reassigned(model):
    model.load_state_dict(pickle.loads(pickle.dumps(model.state_dict())), assign=True)
    return dict(model.named_parameters())["lm_head.weight"]


ROUTES = {
    "named_parameters": lambda model: dict(model.named_parameters())["lm_head.weight"],
    "state_dict": lambda model: model.state_dict()["lm_head.weight"],
    "another dtype": lambda model: model.bfloat16().lm_head.weight,
    "a deep copy": lambda model: next(copy.deepcopy(model).lm_head.parameters()),
    "a pickle": lambda model: next(pickle.loads(pickle.dumps(model)).lm_head.parameters()),
    "new parameters": reassigned,
    "weight_norm": lambda model: nn.utils.parametrizations.weight_norm(model.lm_head).weight,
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


def new_short_head(model):
    model.lm_head = nn.Linear(tiny.HIDDEN, len(model.lm_head.weight))
    return model


TOOLS = {
    "a fused loss": lambda model: FusedLoss(model)(IDS),
    "compiled": lambda model: compiled(FusedLoss(model))(IDS),
    "exported": lambda model: torch.export.export(FusedLoss(model), (IDS,)),
    "traced": lambda model: torch.jit.trace(FusedLoss(model), IDS),
    "symbolically traced": lambda model: torch.fx.symbolic_trace(OwnProduct(model)),
    "a patched forward": patched_forward,
    "a swapped head": lambda model: swap_head(model).generate(IDS, max_new_tokens=2),
    "a new head, compiled": lambda model: compiled(new_short_head(model))(IDS),
    "LoRA": lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))(input_ids=IDS),
    "resizing": lambda model: model.resize_token_embeddings(9),
}


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_a_tool_that_would_take_rows_for_tokens_stops(model, tool):
    with stops():
        tool(model)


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


def test_other_ways_to_run_the_model_give_its_logits(model):
    expected, states = model(IDS).logits, model.model(IDS).last_hidden_state
    assert model.lm_head.forward(states).equal(expected) and model.lm_head(states).equal(expected)
    assert pickle.loads(pickle.dumps(model))(IDS).logits.equal(expected)
    assert compiled(model, fullgraph=True)(IDS, use_cache=False).logits.equal(expected)
    assert compiled(lambda x: model.lm_head(x.to(model.lm_head.weight.dtype)), fullgraph=True)(states).equal(expected)
    assert torch.export.export(model.lm_head, (states,)).module()(states).equal(expected)
    assert torch.ao.quantization.quantize_dynamic(model, {nn.Linear})(IDS).logits.isinf().equal(expected.isinf())
    assert cpu_offload(copy.deepcopy(model), torch.device("cpu"))(IDS).logits.equal(expected)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    adapted(input_ids=IDS, labels=IDS).loss.backward()
    assert adapted(input_ids=IDS).logits.equal(expected)
    assert "already pruned" in logitsurgery.rescue(adapted).not_rescued_because


def test_the_weight_can_be_inspected_and_stored_as_a_whole(model, folder, tmp_path):
    stored, weight = load_file(f"{folder}/model.safetensors")["lm_head.weight"], model.lm_head.weight
    torch.testing.assert_close(weight, stored)
    assert isinstance(weight, nn.Parameter) and weight.isfinite().all() and (weight - stored).abs().max() == 0
    assert weight.norm().item() == stored.norm().item() and str(stored[0, 0])[7:13] in str(weight)
    torch.save(model.state_dict(), file := io.BytesIO())
    save_file(model.state_dict(), tmp_path / "copy.safetensors")
    for loaded in (
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        load_file(tmp_path / "copy.safetensors"),
    ):
        assert type(loaded["lm_head.weight"]) is torch.Tensor and loaded["lm_head.weight"][7].equal(stored[7])
    assert weight.as_subclass(torch.Tensor)[7].equal(stored[7])


OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "foreach Adam": lambda parameters: torch.optim.Adam(parameters, weight_decay=0.1, foreach=True),
    "Adafactor": transformers.optimization.Adafactor,
}


@pytest.mark.parametrize("optimizer_for", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_the_head_trains_as_a_plain_layer_with_the_same_rows_does(model, optimizer_for):
    twin = nn.Linear(tiny.HIDDEN, len(model.lm_head.weight), bias=False)
    twin.weight.data = model.lm_head.weight.as_subclass(torch.Tensor).detach().clone()
    rows, tokens, before = (
        torch.arange(300, 305),
        torch.tensor(tiny.keep_ids(512))[300:305],
        twin.weight.detach().clone(),
    )
    for head, labels in ((model.lm_head, tokens), (twin, rows)):
        optimizer = optimizer_for(head.parameters())
        for _ in range(2):
            F.cross_entropy(head(STATES), labels).backward()
            nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.lm_head.weight, twin.weight)
    assert not twin.weight.equal(before)
