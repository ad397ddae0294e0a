"""A drawn token as a property: it is the token of a sampler that sorts all logits, for any cut-offs and any noise."""

import logging
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from logitsurgery.runtime_patch.heads.audit import PROBATION_STEPS
from logitsurgery.runtime_patch.heads.plan import Edits, Plan
from logitsurgery.runtime_patch.heads.reasons import Reason
from logitsurgery.runtime_patch.kernels import cpu, reference, torch_generator
from logitsurgery.runtime_patch.kernels.choose import KERNELS, VARIABLE
from logitsurgery.runtime_patch.kernels.noise import Noise, NoiseKind, _murmur, _splitmix, random_noise
from logitsurgery.runtime_patch.kernels.sampling import GREEDY, Sampling, is_right_token, plain_draw
from tests.screens import (
    KINDS,
    audited,
    drawn_tokens,
    flat_states,
    rescued,
    rows_of,
    table_noise,
    token_by_sorting,
    tokens_by_sorting,
    true_logits,
)

CPU = torch.device("cpu")
SAMPLINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0.01, 0.6, 1.0, 3.0, 50.0]),
    top_k=st.sampled_from([0, 0, 1, 2, 20, 300]),
    top_p=st.sampled_from([1.0, 0.0003, 0.31, 0.83, 0.993]),
    min_p=st.sampled_from([0.0, 0.0, 0.0011, 0.21, 1.0]),
    top_p_order=st.integers(0, 3),
)


@pytest.fixture(scope="module", params=["cpu-avx512", "cpu-avx2"])
def native(request):
    if reason := KERNELS[request.param].unavailable():
        pytest.skip(reason)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, request.param)
        yield KERNELS[request.param]


def noise_of(kind, batch, vocab, seed):
    generator = torch.Generator().manual_seed(seed)
    if kind in (NoiseKind.EXPONENTIAL, NoiseKind.UNIFORM):
        return Noise(kind, torch.rand(batch, vocab, generator=generator))
    return Noise(kind, *torch.randint(-(2**63), 2**63 - 1, (2, batch), generator=generator))


@given(
    st.sampled_from(KINDS),
    st.integers(1, 2500),
    st.lists(SAMPLINGS, min_size=8, max_size=8),
    st.sampled_from(NoiseKind),
    st.integers(0, 999),
)
def test_the_native_kernels_draw_the_sorting_samplers_token(native, kind, vocab, samplings, noise_kind, seed):
    """In bf16 many logits tie, so this holds the rules for ties too."""
    weight = rows_of(kind, vocab, 72, seed).bfloat16()
    states, noise = flat_states(weight, 64, seed), noise_of(noise_kind, 64, vocab, seed)
    samplings = [sampling.simplified(vocab) for sampling in samplings] * 8
    logits = true_logits(states, weight)
    # A sum in fp32 may round to the other side where a logit lies half way between two values of bf16.
    sizes = 2e-7 * (states.double().abs() @ weight.double().abs().T)
    is_unclear = ((logits - sizes).bfloat16() != (logits + sizes).bfloat16()) & (logits.abs() > 0.5)
    found, expected = (
        drawn_tokens(rescued(weight), states, samplings, noise),
        tokens_by_sorting(logits.bfloat16(), samplings, noise),
    )
    assert [at for at in range(64) if found[at] != expected[at] and not is_unclear[at].any()] == []


@given(st.integers(1, 400), SAMPLINGS, st.integers(0, 999))
def test_the_plain_sampler_is_the_sorting_one(vocab, sampling, seed):
    logits = (3 * torch.randn(vocab, generator=torch.Generator().manual_seed(seed))).bfloat16().float()
    noise = table_noise(1, vocab, seed).values[0]
    token = token_by_sorting(logits, noise, sampling)
    assert plain_draw(logits, noise, sampling) == token and is_right_token(token, logits, noise, sampling, 1e-5)


@pytest.mark.parametrize(
    ("sampling", "right"),
    [
        (Sampling(), [3]),
        (Sampling(top_k=3), [1]),
        (Sampling(top_p=0.5), [0]),
        (Sampling(min_p=0.3), [1]),
        (GREEDY, [0]),
    ],
)
def test_only_the_drawn_token_is_judged_right(sampling, right):
    logits, noise = torch.tensor([3.0, 2.0, 1.0, 0.0]), torch.tensor([1.0, 0.1, 1.0, 0.001])
    assert [token for token in range(-1, 5) if is_right_token(token, logits, noise, sampling, 0.01)] == right


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.8, top_p=0.9), Sampling(1.2, 40, 0.95, 0.02)], ids=str)
def test_draws_with_no_seed_have_the_exact_distribution(sampling):
    """A chi-squared test at the 0.01% level, against transformers' own cut-offs."""
    import transformers
    from scipy.stats import chisquare

    weight = rows_of("random", 3000, 64)
    head, state, generator = rescued(weight), flat_states(weight, 1), torch.Generator().manual_seed(0)
    if head.options[0].kernel.cannot_draw(sampling):
        pytest.skip("it needs the native kernel")
    logits = true_logits(state, weight) / sampling.temperature
    logits = transformers.TopKLogitsWarper(sampling.top_k or 3000)(None, logits)
    logits = transformers.MinPLogitsWarper(sampling.min_p)(
        None, transformers.TopPLogitsWarper(sampling.top_p)(None, logits)
    )
    chances = logits[0].softmax(0)
    drawn = [
        drawn_tokens(head, state.repeat(1000, 1), [sampling], random_noise(1000, CPU, generator)) for _ in range(20)
    ]
    counts = torch.tensor(drawn).flatten().bincount(minlength=3000)
    assert counts[chances == 0].sum() == 0
    # Unlikely tokens share bins, each of which expects about 20 draws.
    order = chances.argsort()[int((chances == 0).sum()) :]
    bins = (chances[order].cumsum(0) * 1000).long().unique_consecutive(return_inverse=True)[1]
    found, expected = (bins.bincount(weights=values[order].double()) for values in (counts, 20_000 * chances))
    assert chisquare(found, expected).pvalue > 1e-4


def test_with_no_bound_the_tokens_go_wrong(monkeypatch):
    weight = rows_of("random", 3000, 64)
    head, states, noise = rescued(weight), flat_states(weight, 200), table_noise(200, 3000)
    expected = tokens_by_sorting(true_logits(states, weight), [Sampling()], noise)
    assert drawn_tokens(head, states, [Sampling()], noise) == expected and head.rescored.float().mean() < 300
    for module in (cpu, reference):
        monkeypatch.setattr(module, "SIGMAS", 0.0)
    assert drawn_tokens(head, states, [Sampling()], noise) != expected


def test_the_hashes_give_their_published_values():
    """MurmurHash3's of the bytes 21 43 65 87, and the first output of SplitMix64 from a state of 0."""
    import numpy as np

    assert _murmur([np.array([0x87654321], np.uint32)]).tolist() == [0xF55B516B]
    assert _splitmix(np.array([0x9E3779B97F4A7C15], np.uint64)).tolist() == [0xE220A8397B1DCDAF]


@given(st.integers(0, 2**40), st.integers(0, 1300), st.integers(1, 2000))
def test_the_vector_twister_continues_torchs_generator(native, seed, skipped, count):
    ours, theirs = (torch.Generator().manual_seed(seed) for _ in range(2))
    for generator in (ours, theirs):
        torch.rand(skipped, generator=generator)  # An odd number of words makes pairs straddle a twist.
    uniforms = torch.empty(count)
    assert torch_generator.fill_uniforms(uniforms, ours, native.path)
    expected = torch.empty(count, dtype=torch.float64).exponential_(generator=theirs)
    torch.testing.assert_close(uniforms.double(), -torch.expm1(-expected), rtol=2e-7, atol=1e-15)
    assert torch.randn(700, generator=ours).equal(torch.randn(700, generator=theirs))


@pytest.mark.parametrize("is_native", [True, False])
def test_multinomials_noise_gives_its_tokens(monkeypatch, is_native):
    if not is_native:
        monkeypatch.setattr(torch_generator, "_matches_torch", lambda: False)
    weight = rows_of("random", 1001, 64)
    head, states = rescued(weight), flat_states(weight, 50)
    torch.manual_seed(3)
    expected = torch.multinomial((states @ weight.T).softmax(1), 1)[:, 0].tolist(), torch.rand(1)
    torch.manual_seed(3)
    assert (
        drawn_tokens(head, states, [Sampling()], torch_generator.multinomial_noise(50, 1001, CPU)),
        torch.rand(1),
    ) == expected


def plan_with_generator(batch, vocab, generator, sampling=GREEDY, edits=None):
    def noise():
        return Noise(NoiseKind.EXPONENTIAL, torch.empty(batch, vocab).exponential_(generator=generator))

    return Plan((sampling,), edits, noise, [generator])


@pytest.mark.parametrize("fault", ["a NaN in the state", "a NaN in a row", "no allowed token"])
@pytest.mark.parametrize("sampling", [GREEDY, Sampling(), Sampling(top_k=5, top_p=0.5)], ids=str)
def test_what_has_no_token_is_left_to_the_engine_with_its_generator_unused(fault, sampling):
    weight, generator = rows_of("random", 500, 32), torch.Generator().manual_seed(0)
    states, before = flat_states(weight, 2), generator.get_state()
    if fault != "no allowed token":
        (states if "state" in fault else weight)[1, 3] = math.nan
    edits = Edits((1,), 500, lambda probe: probe.fill_(-math.inf)) if fault == "no allowed token" else None
    rescue, plan = audited(weight), plan_with_generator(2, 500, generator, sampling, edits)
    assert rescue(states, plan) is None and plan.tokens is None
    assert rescue.counts.dense == {Reason.REQUEST: 1} and generator.get_state().equal(before)


def serve(rescue, weight, steps, sampling, engines_sampling=None):
    """Plays an engine. Returns for each step whether the head's token was used."""
    generator, used = torch.Generator().manual_seed(0), []
    for state in flat_states(weight, steps).split(1):
        plan = plan_with_generator(1, len(weight), generator, sampling)
        rescue(state, plan)
        used.append(plan.tokens is not None)
        if plan.audit:
            token = token_by_sorting((state @ weight.T)[0], plan.noise().values[0], engines_sampling or sampling)
            plan.audit(torch.tensor([token]))
    return used


def test_probation_checks_the_first_steps_of_each_kind_and_then_a_few(caplog):
    weight = rows_of("random", 500, 32)
    rescue = audited(weight, untested="Engine 9.9")
    for sampling in (Sampling(), Sampling(top_k=5)):
        used = serve(rescue, weight, PROBATION_STEPS + 200, sampling)
        assert not any(used[:PROBATION_STEPS]) and used[PROBATION_STEPS:].count(False) == 2
    assert rescue.head is not None and not caplog.messages


@pytest.mark.parametrize("engines", [Sampling(top_k=4), Sampling(top_k=6), Sampling(2.0, top_k=5)], ids=str)
def test_probation_ends_rescue_with_one_line_before_any_wrong_token(caplog, engines):
    weight = rows_of("random", 500, 32)
    rescue = audited(weight, untested="Engine 9.9")
    with caplog.at_level(logging.INFO, "logitsurgery"):
        assert not any(serve(rescue, weight, 2 * PROBATION_STEPS, Sampling(top_k=5), engines))
    assert rescue.head is None and len(caplog.messages) == 1 and "on probation for Engine 9.9" in caplog.text
