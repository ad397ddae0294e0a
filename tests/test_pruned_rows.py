"""Whatever a tool does with a pruned model's head, it works, or it stops and names `--trim`."""

import copy
import io
import pickle

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from accelerate import disk_offload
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


def product(states, weight):
    return states @ weight.T


class Penalty(torch.autograd.Function):
    forward = staticmethod(lambda context, weight: weight.sum())
    backward = staticmethod(lambda context, gradient: gradient.expand(512, tiny.HIDDEN))


READS = {
    "a product": lambda weight: STATES @ weight.T,
    "a linear layer on a conversion": lambda weight: F.linear(STATES, weight.detach().float()),
    "einsum on a copy": lambda weight: torch.einsum("nh,kh->nk", STATES, copy.deepcopy(weight.data)),
    "a new parameter": lambda weight: STATES @ nn.Parameter(copy.copy(weight)).T,
    "broadcasting": lambda weight: weight * STATES[0],
    "an output buffer": lambda weight: torch.abs(weight.data, out=torch.empty(weight.shape)),
    "a copy into a buffer": lambda weight: torch.empty(weight.shape).copy_(weight),
    "one row": lambda weight: weight[200],
    "a write to one row": lambda weight: weight.data.__setitem__(200, 0),
    "an embedding": lambda weight: F.embedding(IDS, weight),
    "a figure for each row": lambda weight: weight.norm(dim=1),
    "the place of the largest": lambda weight: weight.flatten().max(0),
    "an autograd.Function": Penalty.apply,
    "a new tensor": torch.tensor,
    "torch.func": lambda weight: torch.func.grad(lambda rows: product(STATES, rows).sum())(weight),
    "a compiled function": lambda weight: compiled(product)(STATES, weight),
    "numpy": lambda weight: np.asarray(weight.detach()),
    "a kernel's pointer": lambda weight: weight.data_ptr(),
    "a trainer's note": lambda weight: setattr(weight, "no_weight_decay", True),
    "a look-up among parameters": lambda weight: weight in {weight.to(weight.dtype)},
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_that_would_take_rows_for_tokens_stops_and_changes_nothing(model, read):
    expected = model(IDS).logits
    with stops():
        read(model.lm_head.weight)
    assert model(IDS).logits.equal(expected)


def test_a_tensor_that_takes_the_weights_memory_gets_no_rows(model):
    other = torch.empty(512, tiny.HIDDEN)
    other.data = model.lm_head.weight.data
    assert (STATES @ other.T).shape == (len(STATES), 0)


def test_the_head_takes_rows_that_were_computed_from_its_own(model):
    expected = model(IDS).logits
    model.load_state_dict({"lm_head.weight": model.lm_head.weight * 2}, strict=False)
    assert model(IDS).logits.equal(expected * 2)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight / 2)
    assert model(IDS).logits.equal(expected)


def test_a_head_that_was_emptied_and_loaded_again_keeps_its_token_ids(model):
    expected, stored = model.lm_head(STATES), copy.deepcopy(model.lm_head.state_dict())
    model.lm_head.to("meta").to_empty(device="cpu").load_state_dict(stored)
    assert model.lm_head(STATES).equal(expected)


def test_torchscript_stops_and_the_log_has_the_cause(model, caplog):
    with pytest.raises(RuntimeError):
        torch.jit.script(product)(STATES, model.lm_head.weight)
    assert "--trim" in caplog.text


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
    "PEFT": through_a_wrapper,
    "a compiled head": lambda model: compiled(model.lm_head).weight,
    "its gradient": gradient,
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
    "symbolically traced": lambda model: torch.fx.symbolic_trace(OwnProduct(model))(STATES),
    "a patched forward": patched_forward,
    "a swapped head": lambda model: swap_head(model).generate(IDS, max_new_tokens=2),
    "a new head, compiled": lambda model: compiled(new_short_head(model))(IDS),
    "LoRA": lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))(input_ids=IDS),
    "tying": lambda model: setattr(model.lm_head, "weight", model.model.embed_tokens.weight),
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
    assert (
        model.lm_head.get_parameter("weight") is model.get_parameter("lm_head.weight") is model.lm_head.kept_rows.weight
    )
    assert model.lm_head.kept_rows.weight[7].equal(stored[7]) and "lm_head.weight" not in dict(model.named_parameters())
    assert (2 * weight.half()).float().allclose(2 * stored, atol=1e-3) and (weight == stored).all()
    assert (weight.shape, weight.device, STATES.double().to(weight).dtype) == (
        stored.shape,
        stored.device,
        stored.dtype,
    )


def test_the_head_trains_as_a_plain_layer_with_the_same_rows_does(model):
    twin, before = nn.Linear(tiny.HIDDEN, 512, bias=False), copy.deepcopy(model.lm_head.state_dict())
    twin.load_state_dict(before)
    rows = torch.arange(300, 305)
    for head, labels in ((model.lm_head, torch.tensor(tiny.keep_ids(512))[rows]), (twin, rows)):
        (F.cross_entropy(head(STATES), labels) + head.weight.norm()).backward()
        torch.optim.SGD(head.parameters(), 0.1).step()
    torch.testing.assert_close(model.lm_head.weight, twin.weight)
    assert not twin.weight.equal(before["weight"])
    model.lm_head.weight.requires_grad = False
    assert not model.lm_head(STATES).requires_grad


def test_an_adapter_leaves_the_head_alone_or_stores_it_under_the_checkpoints_name(model, folder, tmp_path):
    everywhere = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules="all-linear"))
    assert not [key for key in peft.get_peft_model_state_dict(everywhere) if "lm_head" in key]
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    adapted(input_ids=IDS, labels=IDS).loss.backward()
    torch.optim.SGD(adapted.parameters(), 0.1).step()
    adapted.save_pretrained(tmp_path / "adapter")
    assert "base_model.model.lm_head.weight" in load_file(tmp_path / "adapter/adapter_model.safetensors")
    again = peft.PeftModel.from_pretrained(logitsurgery.load_model(folder), tmp_path / "adapter")
    torch.testing.assert_close(again.merge_and_unload()(IDS).logits, adapted(input_ids=IDS).logits)


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_head_with_a_bias_runs_and_is_saved_wherever_it_is_placed(saved, keepset, tmp_path, place):
    folder = logitsurgery.prune(saved("phi"), keepset=keepset, output=tmp_path / "phi").output
    placement = {"device_map": {"model": "cpu", "lm_head": place}, "offload_folder": tmp_path / "offloaded"}
    model = logitsurgery.load_model(folder, **placement)
    assert model.lm_head.weight.is_meta == (place == "disk")
    assert model(IDS).logits.equal(logitsurgery.load_model(folder)(IDS).logits)
    with stops():
        model.lm_head.bias[200]
    model.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(*(load_file(f"{one}/model.safetensors") for one in (folder, tmp_path / "again")))


def test_transformers_own_upkeep_leaves_the_head_as_it_is(model):
    expected = model(IDS).logits
    model.tie_weights()
    model.init_weights()
    assert model(IDS).logits.equal(expected)


def test_a_pruned_model_drafts_and_is_drafted_for(model, saved):
    original, greedy = logitsurgery.load_model(saved()), {"max_new_tokens": 8, "do_sample": False}
    for target, drafter in ((original, model), (model, original)):
        assert target.generate(IDS, assistant_model=drafter, **greedy).equal(target.generate(IDS, **greedy))


def test_a_class_that_reads_the_dtype_of_its_head_runs(keepset, tmp_path):
    original = tiny.build("MambaForCausalLM", {"vocab_size": tiny.VOCAB, "hidden_size": 32, "num_hidden_layers": 1})
    original.save_pretrained(tmp_path / "mamba")
    tiny.tokenizer().save_pretrained(tmp_path / "mamba")
    model = logitsurgery.load_model(logitsurgery.prune(tmp_path / "mamba", keepset=keepset, output=tmp_path / "out"))
    kept = tiny.keep_ids(512)
    torch.testing.assert_close(model(IDS).logits[..., kept], original(IDS).logits[..., kept])
