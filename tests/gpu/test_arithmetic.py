"""The runtime's arithmetic on each device. `make test` runs the cpu cases, and `make test-gpu` the cuda ones."""

import pytest
import torch
import torch.nn.functional as F

from logitsurgery import load_model
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.heads.pruned import Scatter
from tests import tiny
from tests.checks import IDS, edit_json, edit_tensors, logits_of, stock
from tests.screens import rescued, rows_of, top_logits

VOCAB, KEPT = 1000, tuple(range(3, 1000, 7))
DROPPED = sorted(set(range(VOCAB)) - set(KEPT))
each_device = pytest.mark.parametrize("device", [torch.device("cpu"), torch.device("cuda", 0)], ids=["cpu", "cuda"])
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def heads(device, dtype):
    weight = rows_of("random", VOCAB, 192).to(device, dtype)
    scatter, rescue = Scatter(Marker(KEPT, VOCAB), device), rescued(weight)
    kept_rows = weight[list(KEPT)]
    return weight, {
        "pruned": lambda hidden: scatter(F.linear(hidden, kept_rows)),
        "rescue": lambda hidden: top_logits(rescue, hidden),
    }


@each_device
@each_dtype
def test_scatter_ignores_padding_and_cannot_be_poisoned(device, dtype):
    scatter, logits = Scatter(Marker(KEPT, VOCAB), device), torch.randn(3, 192, device=device).to(dtype)
    first = scatter(logits).fill_(torch.nan)
    for again in (scatter(logits), scatter(logits, out=first)):
        assert again[:, KEPT].equal(logits[:, : len(KEPT)]) and again[:, DROPPED].isneginf().all()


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
