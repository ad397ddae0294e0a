"""Every kernel keeps the contract. `make test` runs the CPU's kernels, and `make test-gpu` the CUDA ones."""

import math

import pytest
import torch

from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.runtime_patch.kernels.check import expected_readings, readings_of
from logitsurgery.runtime_patch.kernels.choose import KERNELS
from logitsurgery.runtime_patch.kernels.interface import EXACT, UNRANKED
from logitsurgery.runtime_patch.kernels.noise import Noise, NoiseKind
from logitsurgery.runtime_patch.kernels.sampling import AFTER_MIN_P, AFTER_TOP_K, GREEDY, Sampling
from logitsurgery.runtime_patch.kernels.screen import Encoder, screen_bytes
from tests.screens import (
    KINDS,
    drawn_tokens,
    edits_of,
    flat_states,
    is_exact,
    rescued,
    rows_of,
    states_for,
    step_of,
    table_noise,
    tokens_by_sorting,
    top_is_exact,
    top_logits,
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
    found = top_logits(head, states)
    assert head.options[0].kernel is kernel and found.dtype == dtype
    assert top_is_exact(found, states, weight, bias)
    assert found[true_logits(states, weight, bias).abs() < 6e4].isfinite().all()


@pytest.mark.parametrize(("vocab", "hidden_size"), [(1, 8), (19, 1), (300, 2), (1025, 17), (700, 33), (500, 1100)])
def test_any_shape(kernel, vocab, hidden_size):
    weight, states = case(kernel, vocab=vocab, hidden_size=hidden_size, batch=3, dtype=torch.bfloat16)
    head = rescued(weight)
    assert top_is_exact(top_logits(head, states), states, weight)
    # torch's int4 product needs a table of constant scales.
    constants = head.options[0].screen.packed[2].nbytes if kernel.name == "cpu-int4" else 0
    assert head.nbytes - constants == screen_bytes(vocab, hidden_size, kernel.bits) or kernel.name == "cuda-2bit"


def test_estimates_are_the_references_with_errors_of_unit_spread(kernel):
    weight, states = case(kernel, "heavy-tailed", hidden_size=256, batch=33)
    screen, encoder = rescued(weight).options[0].screen, Encoder(weight)
    readings = readings_of(kernel, screen, step_of(states, weight), torch.arange(len(weight), device=weight.device))
    for found, expected in zip(readings, expected_readings(kernel, encoder, weight, states), strict=True):
        assert ((found.values - expected.values) / found.sigma).abs().mean() < 0.03
        assert 0.93 < ((found.values - true_logits(states, weight)) / found.sigma).std() < 1.02


SAMPLINGS = (
    GREEDY,
    Sampling(1.5),
    Sampling(1.5, min_p=0.02),
    Sampling(2.0, top_k=5),
    Sampling(2.0, top_k=20, top_p=0.6),
    Sampling(1.5, top_k=70, top_p=0.8, min_p=0.01, top_p_order=AFTER_TOP_K | AFTER_MIN_P),
)


def noise_of(kind, batch, vocab, device):
    if kind is NoiseKind.EXPONENTIAL:
        return table_noise(batch, vocab, device=device)
    seeds, positions = torch.randint(-(2**62), 2**62, (2, batch), generator=torch.Generator().manual_seed(0)).to(device)
    return Noise(kind, seeds, positions.abs() % 9999)


@pytest.mark.parametrize(
    ("dtype", "transform", "noise"),
    [
        (torch.float32, Transform(), NoiseKind.EXPONENTIAL),
        (torch.float32, Transform(0.25, 8.0), NoiseKind.SGLANG_MURMUR),
        (torch.bfloat16, Transform(0.3, 12.0, banned=(0, 7)), NoiseKind.VLLM_MURMUR),
        (torch.float16, Transform(), NoiseKind.VLLM_MURMUR),
    ],
    ids=["plain", "capped", "rounded", "half"],
)
def test_it_draws_the_sorting_samplers_tokens(kernel, dtype, transform, noise):
    batch = (2 if kernel.name.startswith("cuda") else 20) * len(SAMPLINGS)
    weight, _ = case(kernel, vocab=2001, dtype=dtype)
    states = flat_states(weight, batch, spread=2 / transform.scale)
    bias, noise = torch.linspace(-1, 1, 2001).to(weight), noise_of(noise, batch, 2001, weight.device)
    logits = transform(true_logits(states, weight, bias).to(dtype))
    logits[:, list(transform.banned)] = -math.inf
    samplings = SAMPLINGS * (batch // len(SAMPLINGS))
    expected = tokens_by_sorting(logits, samplings, noise)
    assert drawn_tokens(rescued(weight, bias, transform), states, samplings, noise) == expected
    assert expected != logits.argmax(1).tolist()


def test_it_draws_under_masks_and_biases(kernel):
    weight, _ = case(kernel, vocab=2001)
    states = flat_states(weight, 6)
    true, flags = true_logits(states, weight), torch.zeros(6, 2001, dtype=torch.uint8, device=weight.device)
    flags.scatter_(1, true.topk(40).indices[:, ::2], UNRANKED).scatter_(
        1, true.topk(40).indices[:, 1::2], UNRANKED | EXACT
    )
    flags[2], flags[3, 3:] = 0, UNRANKED  # One state has no edit, and one allows fewer tokens than its top k.
    logits = (true + (flags & EXACT != 0)).masked_fill(flags == UNRANKED, -math.inf)
    noise, edits = table_noise(6, 2001, device=weight.device), edits_of(flags, (0, 1, 3, 4, 5))
    expected = tokens_by_sorting(logits, SAMPLINGS, noise)
    assert drawn_tokens(rescued(weight), states, SAMPLINGS, noise, edits) == expected
    assert expected != tokens_by_sorting(true, SAMPLINGS, noise)


def test_it_draws_a_token_whose_estimate_is_far_too_low_for_a_seed(kernel):
    """The logits are nearly level, so the estimates say nothing of their order."""
    weight, states = case(kernel, vocab=1500, batch=1)
    order = torch.rand(1500, generator=torch.Generator().manual_seed(0)).to(weight)
    bias, states = 0.05 * order - true_logits(states, weight)[0].float(), states.repeat(6, 1)
    noise = table_noise(6, 1500, device=weight.device)
    expected = tokens_by_sorting(true_logits(states, weight, bias), SAMPLINGS, noise)
    assert drawn_tokens(rescued(weight, bias), states, SAMPLINGS, noise) == expected


def test_each_state_has_its_own_top_k_and_roles(kernel):
    weight, states = case(kernel, batch=4)
    true, roles = true_logits(states, weight), torch.zeros(4, len(weight), dtype=torch.uint8, device=weight.device)
    roles[1, true[1] > true[1].quantile(0.2)] = UNRANKED  # This is a mask over unlikely tokens.
    roles[2, true[2].argsort()[:50]] = UNRANKED | EXACT  # This is a bias on the least likely.
    roles[3, 3:] = UNRANKED  # Fewer tokens are allowed than are asked for.
    head, top_k = rescued(weight), (200, 1, 5, 20)
    found = top_logits(head, states, *top_k, edits=edits_of(roles, (1, 2, 3)))
    for index, its_top_k in enumerate(top_k):
        one = slice(index, index + 1)
        assert top_is_exact(found[one], states[one], weight, None, its_top_k, roles[one] & UNRANKED == 0)
    assert is_exact(found, states, weight)[roles & EXACT != 0].all()
    assert head.rescored[3] == 3 and head.rescored[0] > 200


def test_ties_in_the_final_logits_are_all_exact(kernel):
    """Under a soft cap, bf16 gives the same final logit to very different ones, and the lowest id then wins."""
    weight, states = case(kernel, dtype=torch.bfloat16, spread=30)
    transform = Transform(1.0, 10.0)
    found = top_logits(rescued(weight, transform=transform), states, 1)
    assert transform(found).argmax(1).equal(transform(true_logits(states, weight).bfloat16()).argmax(1))


def test_what_is_not_finite_takes_the_dense_value(kernel):
    weight, states = case(kernel, vocab=2000, batch=4)
    weight[7, 3], bias = math.nan, torch.zeros(2000).index_fill(0, torch.tensor([9]), -math.inf).to(weight)
    states[1], states[2] = math.nan, 0  # Engines warm up on such states.
    head = rescued(weight, bias)
    found = top_logits(head, states)
    assert found[:, 7].isnan().all() and found[1].isnan().all() and found[[0, 2, 3], 9].isneginf().all()
    assert found[2, 10:].eq(0).all() and top_is_exact(found[:1, 10:], states[:1], weight[10:], top_k=15)


def test_states_that_are_zero_or_not_finite_rescore_nothing(kernel):
    """Engines pad their batches with such states. Beside them, huge and tiny states are as ordinary as any."""
    weight, states = case(kernel, vocab=2000, batch=6)
    bias = torch.linspace(-2, 2, 2000).to(weight)
    states[0], states[1, 5], states[2, 5], states[3] = 0, math.nan, math.inf, -math.inf
    states[4:] *= torch.tensor([[1e30], [1e-30]]).to(states)
    head = rescued(weight, bias)
    found = top_logits(head, states)
    assert head.rescored[:4].eq(0).all() and found[0].equal(bias)
    assert found[1:4].isnan().all() and true_logits(states, weight, bias)[1:4].softmax(1).isnan().all()
    assert top_is_exact(found[4:], states[4:], weight, bias)


def test_padded_rows_and_a_later_ranks_share(kernel):
    weight, states = case(kernel, vocab=2048, batch=2)
    head, roles = rescued(weight, tokens=range(5000, 7000)), torch.full((2, 7000), UNRANKED, device=weight.device)
    roles[:, 5100:5110] = 0
    found = top_logits(head, states, 10, edits=edits_of(roles, (0, 1)))
    assert found.shape == (2, 2048) and found[:, 2000:].eq(0).all()
    assert is_exact(found, states, weight)[:, 100:110].all() and head.rescored.tolist() == [10, 10]


def test_a_refresh_keeps_the_screens_addresses(kernel):
    weight, states = case(kernel, vocab=2000)
    head = rescued(weight)
    addresses = [tensor.data_ptr() for tensor in head.options[0].screen.tensors()]
    weight.copy_(weight.flip(0))
    assert not top_is_exact(top_logits(head, states, 1), states, weight, top_k=1)
    head.refresh(head.dense)
    assert top_is_exact(top_logits(head, states), states, weight)
    assert addresses == [tensor.data_ptr() for tensor in head.options[0].screen.tensors()]


def test_a_screen_whose_memory_was_discarded_is_rebuilt_in_place(kernel):
    weight, _ = case(kernel, vocab=2000)
    head = rescued(weight, transform=Transform(banned=(3, 4)))
    tensors = head.tensors()
    before = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.view(torch.uint8).fill_(255)
    head.refresh(head.dense, screen_is_intact=False)
    assert [tensor.data_ptr() for tensor in tensors] == [tensor.data_ptr() for tensor in head.tensors()]
    assert all(map(torch.equal, before, tensors))
