"""The contract as a property, proof that the property can fail, and what a head does when it can't keep it."""

import logging
import math
import time
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from logitsurgery.runtime_patch.heads.audit import inexact_states
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain
from logitsurgery.runtime_patch.heads.plan import Edits
from logitsurgery.runtime_patch.heads.reasons import Dense
from logitsurgery.runtime_patch.heads.rescued import RescuedHead
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.runtime_patch.heads.transform import Transform, fit_transform, probe_values
from logitsurgery.runtime_patch.kernels import choose, cpu, reference, screen
from logitsurgery.runtime_patch.kernels.basis import fit_basis
from logitsurgery.runtime_patch.kernels.interface import EXACT, PROBE, UNRANKED, roles_in
from logitsurgery.runtime_patch.kernels.screen import Encoder, screen_bytes
from tests.screens import (
    KINDS,
    audited,
    rescued,
    rows_of,
    states_for,
    step_of,
    top_is_exact,
    top_logits,
    top_plan,
    true_logits,
)


@given(st.sampled_from(KINDS), st.integers(1, 3000), st.integers(1, 200), st.integers(1, 64), st.integers(0, 999))
def test_the_top_k_are_exact(kind, vocab, hidden_size, top_k, seed):
    weight = rows_of(kind, vocab, hidden_size, seed)
    states, head = states_for(weight, 8, seed), rescued(weight)
    assert top_is_exact(top_logits(head, states, top_k), states, weight, top_k=top_k)


@given(
    st.sampled_from(["random", "heavy-tailed", "close", "outlier columns"]),
    st.sampled_from([2, 4]),
    st.integers(0, 999),
)
def test_errors_over_sigma_have_unit_spread(kind, bits, seed):
    weight = rows_of(kind, 1500, 200, seed)
    states, encoder = states_for(weight, 32, seed), Encoder(weight)
    rounded = encoder.round(weight, bits)
    found = reference.estimate(encoder.basis, rounded, bits, states)
    errors = (found.values - true_logits(states, weight)) / reference.sigma_of(
        rounded.error, rounded.lead_scale, found.lengths
    )
    # With outlier columns, much of sigma is the worst case of the lead's rounding, which is rarely met.
    assert (0.5 if kind == "outlier columns" else 0.85) < errors.std() < 1.05 and errors.abs().max() < 6


@pytest.mark.parametrize("hidden_size", [576, 1024])
def test_errors_are_normal_even_for_rows_and_states_that_are_sparse(hidden_size):
    """A rotation that is built from small matrices mixes such vectors worst. The basis here does nothing else."""
    basis = fit_basis(rows_of("random", 300, hidden_size))
    basis.column_scale.fill_(1), basis.lead.zero_()
    axes = torch.eye(hidden_size)
    rows = torch.cat([axes, axes + axes.roll(1, 1), axes - axes.roll(64, 1)])
    rounded = Encoder(rows, basis).round(rows, 2)
    found = reference.estimate(basis, rounded, 2, axes)
    errors = (found.values - rows.T) / reference.sigma_of(rounded.error, rounded.lead_scale, found.lengths)
    normal_share = math.erfc(3.5 / 2**0.5)
    assert 0.7 < (errors.abs() > 3.5).float().mean() / normal_share < 1.2 and errors.abs().max() < 6


@pytest.mark.parametrize("sigmas", [6.0, 3.0])
def test_the_property_fails_with_half_the_bound_and_no_floor(monkeypatch, sigmas):
    """All the rows are close to a tie here, so each of the top k is missed if its own error is below the bound."""
    weight = rows_of("random", 3000, 128)
    states = states_for(weight, 1, spread=1.0)
    head = rescued(weight)
    for module in (cpu, reference):
        monkeypatch.setattr(module, "SIGMAS", sigmas)
    exact = []
    for state in torch.randn(60, 1, 128, generator=torch.Generator().manual_seed(0)) * states.std():
        head.bias = -true_logits(state, weight)[0].float() + torch.linspace(0, 0.01, 3000)
        exact.append(top_is_exact(top_logits(head, state, 200), state, weight, head.bias, top_k=200))
    assert all(exact) == (sigmas == 6)


@pytest.mark.parametrize(("vocab", "hidden_size"), [(49152, 576), (49152, 960), (100352, 1024), (262144, 2560)])
def test_the_screen_is_at_most_15_percent_of_a_bf16_head(vocab, hidden_size):
    assert screen_bytes(vocab, hidden_size) <= 0.15 * vocab * hidden_size * 2


def test_the_screen_is_the_same_every_time_and_leaves_the_random_state_alone():
    weight, before = rows_of("random", 500, 64), torch.get_rng_state()
    first, second = (rescued(weight).options[0].screen.tensors() for _ in range(2))
    assert all(map(torch.equal, first, second)) and torch.get_rng_state().equal(before)


@pytest.mark.parametrize("fault", ["estimate", "certify", "draw"])
def test_a_wrong_kernel_gives_way(monkeypatch, fault):
    kernel = choose.choose_kernels(torch.device("cpu"))[0][0]
    right = getattr(kernel, fault)

    def wrong(*args):
        result = right(*args)
        if fault == "draw":
            result.tokens.add_(1).remainder_(200)
        else:
            (result.values if fault == "estimate" else result[0])[:, 64:128] += 1
        return result

    monkeypatch.setattr(kernel, fault, wrong)
    with pytest.raises(NoGain, match="failed its check"):
        rescued(rows_of("random", 200, 64))


@pytest.mark.parametrize(("screen_cost", "largest"), [(0.15, 4), (0.001, 128), (2.0, 0)])
def test_the_screen_is_used_only_where_it_is_faster(monkeypatch, screen_cost, largest):
    """The clock is made up: the dense product costs 1 at any size, and the screen a fixed amount for each state."""
    weight, clock = rows_of("random", 200, 32), [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def product(states):
        clock[0] += 1e-3
        return states @ weight.T

    def run(kernel, screen, step):
        clock[0] += 1e-3 * screen_cost * len(step.states)

    for ending in ("certify", "draw"):
        monkeypatch.setattr(f"logitsurgery.runtime_patch.heads.tuning.{ending}", run)
    dense = DenseHead(weight, None, product, Transform(), range(200))
    if not largest:
        with pytest.raises(NoGain, match="too small to gain"):
            RescuedHead("test", dense, RescueSettings())
        return
    head = RescuedHead("test", dense, RescueSettings())
    assert [isinstance(head.option_for(batch, top_plan()), Dense) for batch in (largest, largest + 1)] == [False, True]


def test_a_head_that_is_no_plain_product_is_declined():
    weight = rows_of("random", 200, 32)
    dense = DenseHead(
        weight, None, lambda states: states @ torch.nn.functional.normalize(weight + 1).T, Transform(), range(200)
    )
    with pytest.raises(NoGain, match="not the plain product"):
        RescuedHead("test", dense, RescueSettings())


def test_the_audit_counts_steps_and_catches_a_stale_screen(caplog):
    weight = rows_of("random", 2000, 64)
    rescue, states = audited(weight, 0.25), states_for(weight, 2)
    with caplog.at_level(logging.INFO, "logitsurgery"):
        is_left_to_the_engine = [rescue(states, top_plan()) is None for _ in range(16)]
        assert is_left_to_the_engine == [True, False, False, False] * 4
        assert "4 steps checked, 0 mismatches, a mean of" in caplog.messages[-1]
        weight.copy_(weight.flip(0))
        assert rescue(states, top_plan()) is None
        assert caplog.records[-1].levelname == "ERROR" and "5 steps checked, 2 mismatches" in caplog.messages[-1]


def test_the_audit_accepts_states_that_are_zero_or_not_finite():
    weight = rows_of("random", 2000, 64)
    rescue, states = audited(weight, 1), states_for(weight, 4)
    states[0], states[1, 0], states[2, 0] = 0, torch.inf, torch.nan
    rescue(states, top_plan())
    assert (rescue.audit.steps, rescue.audit.mismatches) == (1, 0)


def test_a_probe_that_does_not_fit_the_step_takes_the_dense_product():
    weight = rows_of("random", 200, 32)
    rescue, states, probe = audited(weight), states_for(weight, 3), torch.zeros(2, 200)

    def is_screened(edited, its_probe):
        return rescue(states, top_plan(1, edits=Edits(edited, 200, lambda _: its_probe))) is not None

    assert is_screened((0, 2), probe) and is_screened((0, 2), probe.T.contiguous().T)
    assert not any(is_screened((0, 2), one) for one in (probe[:1], probe[:, 1:].clone(), probe.half()))
    assert not any(is_screened(one, probe) for one in ((0, 3), (-1, 0), (1, 1)))


def test_an_update_keeps_the_basis_unless_the_weights_are_wholly_new():
    weight = rows_of("random", 2000, 64)
    head = rescued(weight)
    basis = head.options[0].screen.basis
    noise, one_column = rows_of("random", 2000, 64, seed=1), torch.arange(64) == 5
    for change, is_kept in ((0.5 * noise, True), (10 * noise * one_column, False), (1.0, False)):
        before = [tensor.clone() for tensor in basis.tensors()]
        weight += change
        head.refresh(head.dense)
        states = states_for(weight, 8)
        assert top_is_exact(top_logits(head, states), states, weight)
        assert all(map(torch.equal, before, basis.tensors())) == is_kept


def test_an_update_makes_no_second_copy_of_the_codes(monkeypatch):
    """The check's tensors grow with the rows alone, so on a wide head only a copy of a plane is as large as one."""
    monkeypatch.setitem(screen._CHUNK_VALUES, "cpu", 1)
    head = rescued(rows_of("random", 4096, 1024))
    codes, made = head.options[0].screen.packed[0], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.dtype == torch.uint8 and not operator.is_view:
                made.append(result.nbytes)
            return result

    with Watch():
        head.refresh(head.dense)
    assert 0 < max(made) < codes.nbytes


def test_the_audit_under_a_mask():
    """The one allowed token has a logit near zero, whose last bits differ. The biased token must be exact."""
    dense, probe = torch.tensor([[30.0, 1e-3, 5.0]]), torch.tensor([[-math.inf, PROBE, 2.0]])
    step = replace(step_of(torch.ones(1, 1), torch.ones(3, 1)), edited=(0,), probe=probe)

    def is_inexact(*found):
        return bool(inexact_states(step, torch.tensor([found]), dense))

    assert not is_inexact(29.0, 1.002e-3, 5.0)
    assert is_inexact(30.0, 0.1, 5.0) and is_inexact(30.0, 1e-3, 5.1)


def test_roles_follow_what_the_sampler_does():
    probe = torch.full((2, 4), PROBE)
    probe[:, 1] = -torch.inf
    probe[0, 2] = (probe[0, 2] + 1) / 2
    assert roles_in(probe).tolist() == [[0, UNRANKED, UNRANKED | EXACT, 0], [0, UNRANKED, 0, 0]]


def test_finding_a_models_scale_cap_and_banned_tokens():
    values = probe_values(torch.arange(500))
    found = fit_transform((30 * torch.tanh(values / 30) * 0.5).index_fill(1, torch.tensor([7]), -torch.inf))
    assert (found.scale, found.cap, found.banned) == (pytest.approx(0.5), pytest.approx(15), (7,))
    assert fit_transform(values * torch.linspace(1, 2, 500)) is None
    assert fit_transform(values + torch.arange(500).eq(3)) is None
