"""The runtime's arithmetic on each device. `make test` runs the cpu cases, and `make test-gpu` the cuda ones."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from logitsurgery.runtime_patch.int4 import Int4Product, Int4Rows
from logitsurgery.runtime_patch.rescue import Rescue, Screen, Shard

from logitsurgery import load_model
from logitsurgery.runtime_patch.format.marker import Marker, RescueSpec
from logitsurgery.runtime_patch.heads.pruned import Scatter
from tests import tiny
from tests.checks import IDS, edit_json, edit_tensors, logits_of, stock

VOCAB, KEPT = 1000, tuple(range(3, 1000, 7))
DROPPED = sorted(set(range(VOCAB)) - set(KEPT))
each_device = pytest.mark.parametrize("device", [torch.device("cpu"), torch.device("cuda", 0)], ids=["cpu", "cuda"])
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def heads(device, dtype, hidden_size=192):
    torch.manual_seed(0)
    weight = (torch.randn(VOCAB, hidden_size) / hidden_size**0.5 + 0.05).to(dtype)
    mean = weight[DROPPED].float().mean(0)
    screen = Screen(Int4Rows.quantize(weight[DROPPED] - mean), mean)
    weight = weight.to(device)
    short = partial(F.linear, weight=weight[list(KEPT)])
    scatter = Scatter(Marker(KEPT, VOCAB), device)
    rescue = Rescue(Marker(KEPT, VOCAB, rescue=RescueSpec(32, "", "", "")), screen, weight, device)
    return weight, {"pruned": lambda hidden: scatter(short(hidden)), "rescue": lambda hidden: rescue(hidden, short)}


@each_device
@each_dtype
def test_scatter_ignores_padding_and_cannot_be_poisoned(device, dtype):
    scatter, logits = Scatter(Marker(KEPT, VOCAB), device), torch.randn(3, 192, device=device).to(dtype)
    first = scatter(logits).fill_(torch.nan)
    for again in (scatter(logits), scatter(logits, out=first)):
        assert again[:, KEPT].equal(logits[:, : len(KEPT)]) and again[:, DROPPED].isneginf().all()


@each_device
@pytest.mark.parametrize(("hidden_size", "batch"), [(64, 1), (100, 5), (576, 13), (2560, 70)])
def test_int4_product(device, hidden_size, batch):
    torch.manual_seed(0)
    rows, hidden = Int4Rows.quantize(torch.randn(200, hidden_size)), torch.randn(batch, hidden_size).bfloat16()
    expected = hidden.float() @ rows.dequantize()[:, :hidden_size].T
    found = Int4Product(rows, device)(hidden.to(device))[:, :200].float().cpu()
    assert (found - expected).norm() < 0.01 * expected.norm()


@each_device
@each_dtype
@pytest.mark.parametrize("batch", [0, 1, 8, 16, 300])
def test_rescue(device, dtype, batch):
    weight, kinds = heads(device, dtype)
    hidden = torch.randn(batch, 192, device=device).to(dtype)
    expected, found = hidden.float() @ weight.float().T, kinds["rescue"](hidden).float()
    best = expected.topk(4).indices
    torch.testing.assert_close(
        found.gather(1, best), expected.gather(1, best), rtol=4 * torch.finfo(dtype).eps, atol=1e-4
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0.7)


@each_device
@pytest.mark.parametrize(
    ("vocab", "candidates", "lie"),
    [
        (1000, 32, "anywhere"),
        (20011, 1, "anywhere"),
        (20011, 20, "anywhere"),
        (20011, 100, "anywhere"),
        (20011, 32, "side by side"),
        (20011, 32, "all tied"),
        (40, 64, "anywhere"),
    ],
)
def test_exactly_the_best_estimates_are_rescored(device, vocab, candidates, lie):
    """The screen is all zero, so the bias is the estimate, and a rescored logit stands out by its row's 1000."""
    torch.manual_seed(0)
    kept = tuple(range(3, vocab, 7))
    dropped = sorted(set(range(vocab)) - set(kept))
    bias = {"anywhere": torch.randn(vocab) - 3, "side by side": torch.arange(vocab) / vocab}.get(
        lie, torch.zeros(vocab)
    )
    screen = Screen(Int4Rows.quantize(torch.zeros(len(dropped), 64)), torch.zeros(64), bias)
    marker = Marker(kept, vocab, rescue=RescueSpec(candidates, "", "", ""))
    rescue = Rescue(marker, screen, torch.full((vocab, 64), 1000 / 64), device)

    def logits(value):
        hidden = torch.full((3, 64), value, device=device)
        return rescue(hidden, lambda hidden: hidden.new_full((3, len(kept) + 5), 99)).cpu()

    expected = bias[dropped].topk(min(candidates, len(dropped))).values
    for row in logits(1.0):
        rescored = row > 500
        assert bias[rescored].sort(descending=True).values.equal(expected)
        torch.testing.assert_close(row[dropped], (bias + 1000 * rescored)[dropped])
        assert row[list(kept)].eq(99).all()
    assert logits(torch.nan)[:, kept].eq(99).all()  # engines warm up on uninitialised states


@each_device
def test_two_shards_equal_one(device):
    """The ranks are threads, so that one device is enough."""
    torch.manual_seed(0)
    weight, hidden = torch.randn(1024, 64), torch.randn(3, 64, device=device)
    screen = Screen(Int4Rows.quantize(weight[DROPPED]), torch.zeros(64), torch.randn(VOCAB))
    marker, short = (
        Marker(KEPT, VOCAB, rescue=RescueSpec(32, "", "", "")),
        partial(F.linear, weight=weight[list(KEPT)].to(device)),
    )
    parts, barrier = {}, threading.Barrier(2, timeout=60)

    def exchange(rank, join, tensor):
        parts[rank] = tensor
        barrier.wait()
        joined = join([parts[0], parts[1]])
        barrier.wait()
        return joined

    ranks = []
    for rank, rows in enumerate(weight.chunk(2)):
        shard = Shard(rank, 2, partial(exchange, rank, torch.hstack), partial(exchange, rank, sum))
        ranks.append(Rescue(marker, screen, rows, device, shard))
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(lambda rescue: rescue(hidden, short), ranks):
            torch.testing.assert_close(found, Rescue(marker, screen, weight, device)(hidden, short))


@each_device
def test_gradients_reach_the_hidden_state_through_a_rescored_token(device):
    weight, kinds = heads(device, torch.float32)
    hidden = weight[DROPPED[:1]].clone().requires_grad_()
    kinds["rescue"](hidden)[0, DROPPED[0]].backward()
    torch.testing.assert_close(hidden.grad, weight[DROPPED[:1]])


@each_device
def test_load_model(device, tmp_path):
    folder, kept = tiny.save(tmp_path, "llama"), tuple(tiny.keep_ids())
    expected = logits_of(stock(folder))
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"][list(kept)]}))
    edit_json(folder / "config.json", lambda config: config.update(logitsurgery=Marker(kept, tiny.VOCAB).to_block()))
    found = logits_of(load_model(folder).to(device), IDS.to(device)).cpu()
    torch.testing.assert_close(found[:, kept], expected[:, kept], rtol=0, atol=1e-3)
    assert found.isfinite().sum(1).eq(len(kept)).all()


@pytest.mark.parametrize("kind", ["pruned", "rescue"])
def test_no_value_is_read_on_the_host(kind):
    """Under fake tensors, any read of a value, or a shape that depends on one, raises."""
    head = heads(torch.device("cpu"), torch.bfloat16)[1][kind]
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        assert head(torch.empty(4, 192, dtype=torch.bfloat16)).shape == (4, VOCAB)


@pytest.mark.parametrize("kind", ["pruned", "rescue"])
@pytest.mark.parametrize("batch", [1, 8, 16, 64])
def test_cuda_graph_capture(kind, batch):
    head = heads(torch.device("cuda", 0), torch.bfloat16)[1][kind]
    hidden, graph, side = torch.randn(batch, 192, device="cuda").bfloat16(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        head(hidden)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):  # a host sync fails the capture
        captured = head(hidden)
    for _ in range(2):
        captured.fill_(torch.nan)
        hidden.normal_()
        graph.replay()
        torch.testing.assert_close(captured, head(hidden))
