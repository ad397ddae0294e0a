"""Every kernel keeps the contract. `make test` runs the CPU's kernels, and `make test-gpu` the CUDA ones."""

import math

import pytest
import torch

from logitsurgery.runtime_patch.heads.demand import TOLERANCE, Demand, Need
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.runtime_patch.kernels import reference
from logitsurgery.runtime_patch.kernels.choose import KERNELS
from logitsurgery.runtime_patch.kernels.interface import EXACT, UNRANKED
from logitsurgery.runtime_patch.kernels.screen import Encoder, screen_bytes
from tests.screens import (
    KINDS,
    is_exact,
    rescued,
    roles_of,
    rows_of,
    states_for,
    step_of,
    top_is_exact,
    total_variation,
    true_logits,
)

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    """Forces one kernel. Building a head then holds that kernel to the reference."""
    kernel = KERNELS[request.param]
    reason = kernel.unavailable()
    if reason and "lacks" in reason:
        pytest.skip(reason)
    assert reason is None
    monkeypatch.setenv("LOGITSURGERY_KERNEL", kernel.name)
    return kernel


def case(kernel, kind="random", vocab=6001, hidden_size=160, batch=15, dtype=torch.float32, **options):
    weight = rows_of(kind, vocab, hidden_size).to(kernel.device_type, dtype)
    return weight, states_for(weight, batch, **options).to(weight)


@each_dtype
@pytest.mark.parametrize("kind", KINDS)
def test_the_top_tokens_are_exact_and_the_rest_finite(kernel, kind, dtype):
    weight, states = case(kernel, kind, dtype=dtype)
    bias = torch.linspace(-2, 2, len(weight)).to(weight)
    head = rescued(weight, bias)
    found = head(states, head.contract)
    assert head.options[0].kernel is kernel and found.dtype == dtype
    assert top_is_exact(found, states, weight, bias)
    assert found[true_logits(states, weight, bias).abs() < 6e4].isfinite().all()


@pytest.mark.parametrize(("vocab", "hidden_size"), [(1, 8), (19, 1), (300, 2), (1025, 17), (700, 33), (500, 1100)])
def test_any_shape(kernel, vocab, hidden_size):
    weight, states = case(kernel, vocab=vocab, hidden_size=hidden_size, batch=3, dtype=torch.bfloat16)
    head = rescued(weight)
    assert top_is_exact(head(states, head.contract), states, weight)
    # torch's int4 product needs a table of constant scales.
    constants = head.options[0].screen.packed[2].nbytes if kernel.name == "cpu-int4" else 0
    assert head.nbytes - constants == screen_bytes(vocab, hidden_size, kernel.bits) or kernel.name == "cuda-2bit"


def test_estimates_are_the_references_with_errors_of_unit_spread(kernel):
    weight, states = case(kernel, "heavy-tailed", hidden_size=256, batch=33)
    screen, encoder = rescued(weight).options[0].screen, Encoder(weight)
    found = kernel.estimate(screen, step_of(states, weight))
    sigma = reference.sigma_of(screen.error, screen.lead_scale, found.lengths)[:, : len(weight)]
    expected = reference.estimate(encoder.basis, encoder.round(weight, kernel.bits), kernel.bits, states).values
    assert ((found.values[:, : len(weight)] - expected) / sigma).abs().mean() < 0.03
    assert 0.93 < ((found.values[:, : len(weight)] - true_logits(states, weight)) / sigma).std() < 1.02


@pytest.mark.parametrize(
    "transform", [Transform(), Transform(0.25), Transform(1.0, 30.0)], ids=["plain", "scale", "cap"]
)
@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.0])
def test_the_distribution_is_kept_at_any_temperature(kernel, transform, temperature):
    weight, states = case(kernel, spread=3 / transform.scale)
    head = rescued(weight, transform=transform)
    found = head(states, Demand((Need(20, temperature, TOLERANCE),)))
    moved = total_variation(transform(found), transform(true_logits(states, weight)), temperature)
    assert 0 < moved.mean() < 2 * TOLERANCE and moved.max() < 4 * TOLERANCE
    assert head.rescored.float().mean() < len(weight) * (0.95 if temperature > 1 else 0.5)


def test_each_state_has_its_own_need_and_roles(kernel):
    weight, states = case(kernel, batch=4)
    true, roles = true_logits(states, weight), torch.zeros(4, len(weight), dtype=torch.uint8, device=weight.device)
    roles[1, true[1] > true[1].quantile(0.2)] = UNRANKED  # This is a mask over unlikely tokens.
    roles[2, true[2].argsort()[:50]] = UNRANKED | EXACT  # This is a bias on the least likely.
    roles[3, 3:] = UNRANKED  # Fewer tokens are allowed than are asked for.
    head, needs = rescued(weight), (Need(200), Need(1), Need(5, 1.0, TOLERANCE), Need(20))
    found = head(states, Demand(needs, roles_of(roles, (1, 2, 3))))
    for index, need in enumerate(needs):
        one = slice(index, index + 1)
        assert top_is_exact(found[one], states[one], weight, None, need.top_k, roles[one] & UNRANKED == 0)
    assert is_exact(found, states, weight)[roles & EXACT != 0].all()
    assert head.rescored[3] == 3 and head.rescored[0] > 200


def test_ties_in_the_final_logits_are_all_exact(kernel):
    """Under a soft cap, bf16 gives the same final logit to very different ones, and the lowest id then wins."""
    weight, states = case(kernel, dtype=torch.bfloat16, spread=30)
    transform = Transform(1.0, 10.0)
    found = rescued(weight, transform=transform)(states, Demand((Need(1),)))
    assert transform(found).argmax(1).equal(transform(true_logits(states, weight).bfloat16()).argmax(1))


def test_kept_rows_and_candidates(kernel):
    weight, states = case(kernel)
    head = rescued(weight, kept=tuple(range(0, 6000, 100)))
    assert is_exact(head(states, Demand((Need(1),))), states, weight)[:, :6000:100].all()
    head = rescued(weight, candidates=700)
    assert (is_exact(head(states, Demand((Need(1),))), states, weight).sum(1) >= 700).all()


def test_what_is_not_finite_takes_the_dense_value(kernel):
    weight, states = case(kernel, vocab=2000, batch=4)
    weight[7, 3], bias = math.nan, torch.zeros(2000).index_fill(0, torch.tensor([9]), -math.inf).to(weight)
    states[1], states[2] = math.nan, 0  # Engines warm up on such states.
    head = rescued(weight, bias)
    found = head(states, head.contract)
    assert found[:, 7].isnan().all() and found[1].isnan().all() and found[[0, 2, 3], 9].isneginf().all()
    assert found[2, 10:].eq(0).all() and top_is_exact(found[:1, 10:], states[:1], weight[10:], top_k=15)


def test_states_that_are_zero_or_not_finite_rescore_nothing(kernel):
    """Engines pad their batches with such states. Beside them, huge and tiny states are as ordinary as any."""
    weight, states = case(kernel, vocab=2000, batch=6)
    bias = torch.linspace(-2, 2, 2000).to(weight)
    states[0], states[1, 5], states[2, 5], states[3] = 0, math.nan, math.inf, -math.inf
    states[4:] *= torch.tensor([[1e30], [1e-30]]).to(states)
    head = rescued(weight, bias, kept=(3, 4))
    found = head(states, head.contract)
    assert head.rescored[:4].eq(0).all() and found[0].equal(bias)
    assert found[1:4].isnan().all() and true_logits(states, weight, bias)[1:4].softmax(1).isnan().all()
    assert top_is_exact(found[4:], states[4:], weight, bias)


def test_padded_rows_and_a_later_ranks_share(kernel):
    weight, states = case(kernel, vocab=2048, batch=2)
    head, roles = rescued(weight, tokens=range(5000, 7000)), torch.full((2, 7000), UNRANKED, device=weight.device)
    roles[:, 5100:5110] = 0
    found = head(states, Demand((Need(10),), roles_of(roles, (0, 1))))
    assert found.shape == (2, 2048) and found[:, 2000:].eq(0).all()
    assert is_exact(found, states, weight)[:, 100:110].all() and head.rescored.tolist() == [10, 10]


def test_a_refresh_keeps_the_screens_addresses(kernel):
    weight, states = case(kernel, vocab=2000)
    head = rescued(weight)
    addresses = [tensor.data_ptr() for tensor in head.options[0].screen.tensors()]
    weight.copy_(weight.flip(0))
    assert not top_is_exact(head(states, Demand((Need(1),))), states, weight, top_k=1)
    head.refresh(head.dense)
    assert top_is_exact(head(states, head.contract), states, weight)
    assert addresses == [tensor.data_ptr() for tensor in head.options[0].screen.tensors()]


def test_a_screen_whose_memory_was_discarded_is_rebuilt_in_place(kernel):
    weight, _ = case(kernel, vocab=2000)
    head = rescued(weight, kept=(3, 4))
    tensors = head.tensors()
    before = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.view(torch.uint8).fill_(255)
    head.refresh(head.dense, screen_is_intact=False)
    assert [tensor.data_ptr() for tensor in tensors] == [tensor.data_ptr() for tensor in head.tensors()]
    assert all(map(torch.equal, before, tensors))
