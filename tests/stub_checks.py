"""Compiles the CUDA step for real cards, and counts what it launches. `test_triton.py` runs this file on its own."""

import itertools
import re
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from benchmarks.stub_card import Counts, StubCard, count_step, on_the_cpu, run_step, unchecked
from logitsurgery.runtime_patch.heads.plan import Edits, Plan
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.runtime_patch.kernels.noise import NoiseKind, random_noise
from logitsurgery.runtime_patch.kernels.sampling import GREEDY, Sampling
from logitsurgery.surgery.bench import cuda_int4
from tests.screens import rescued, rows_of, table_noise, top_plan

ROWS, TOKENS, HIDDEN = 2112, range(2100), 2560
TENSOR_CORE_OPERANDS = {
    "_move": {"tf32", "fp16"},
    "_product": {"int8", "fp16"},
    "_seeds": {"bf16"},
    "_rescore": {"bf16"},
    "_draw": {"bf16"},
    "_fill_probe": {"bf16"},
}
DRAW, CERTIFY = ["_move", "_product", "_seeds", "_draw", "_draw"], ["_move", "_product", "_seeds", "_rescore"]


def head_with_everything(kernel, hidden_size=HIDDEN):
    """It has a bias, a soft cap, banned tokens and padded rows."""
    weight = rows_of("random", ROWS, hidden_size).bfloat16()
    with on_the_cpu(kernel), unchecked():
        return rescued(weight, weight[:, 0].clone(), Transform(0.5, 30.0, (5, 6)), TOKENS)


def masks(states, vocab=TOKENS.stop, mark=None):
    return Edits(tuple(states), vocab, lambda probe: probe, mark)


def drawing(batch, *samplings, edits=None, noise=None):
    noise = noise or random_noise(batch, torch.device("cpu"))
    return Plan(samplings, edits, lambda: noise)


def counts_of(card, head, batch, plan):
    return count_step(card, partial(run_step, head, head.rows[:batch].clone(), plan))


def check_binaries(binaries):
    for binary in binaries:
        assert binary.registers_and_spills()[1] == 0, f"{binary.name} spills"
        found = re.findall(r"\b(?:UTC)?([IH])G?MMA(\S*)", binary.dump("-sass"))
        assert {operands_of(*instruction) for instruction in found} == TENSOR_CORE_OPERANDS[binary.name]


def operands_of(kind, suffixes):
    """SASS names a tensor core's instruction I for int8, and H for floats. Those are fp16 unless a suffix differs."""
    return "int8" if kind == "I" else next((name.lower() for name in ("TF32", "BF16") if name in suffixes), "fp16")


@pytest.fixture(scope="module")
def card():
    return StubCard(90)


@pytest.fixture(scope="module", params=["cuda-2bit", "cuda-int4"])
def head(request, card):
    return head_with_everything(request.param)


@pytest.mark.parametrize("batch", [1, 8, 32, 100])
def test_a_step_is_at_most_five_launches_and_one_buffer(card, head, batch):
    plans = [drawing(batch, sampling) for sampling in (GREEDY, Sampling(), Sampling(0.7, 20, 0.8, 0.01))]
    for plan in (*plans, top_plan()):
        names = DRAW if plan.noise else CERTIFY
        assert counts_of(card, head, batch, plan) == Counts(launches=len(names), allocations=1, copies=0)
        assert [binary.name for binary in card.launched] == names


def test_requests_that_differ_add_one_copy_from_the_host(card, head):
    plan = drawing(3, GREEDY, Sampling(top_k=50), Sampling(0.7))
    assert counts_of(card, head, 3, plan) == Counts(launches=5, allocations=2, copies=1)


def test_a_mask_adds_the_fill_of_its_probe_and_a_penalty_one_more_launch(card, head):
    assert counts_of(card, head, 3, drawing(3, GREEDY, edits=masks(range(3)))).launches == 6
    assert counts_of(card, head, 3, drawing(3, GREEDY, edits=masks(range(3), mark=lambda _: None))).launches == 7
    assert [binary.name for binary in card.launched] == ["_fill_probe", *DRAW]


def test_no_request_runs_a_variant_that_the_check_at_load_did_not(card, head):
    """Triton compiles anew for an integer that is 1 or a multiple of 16, and for a pointer's alignment."""
    checked, memory = len(card.loaded), torch.zeros(130 * HIDDEN, dtype=torch.bfloat16)
    samplings = [GREEDY, Sampling(top_k=8), Sampling(0.7, 33, 0.5), Sampling(2.0, 256, min_p=1.0)]
    for batch, sampling, offset in itertools.product([1, 2, 8, 9, 16, 17, 32, 33, 128], samplings, [0, 1]):
        states = memory[offset : offset + batch * HIDDEN].view(batch, HIDDEN)
        hashed = replace(random_noise(batch, states.device), kind=NoiseKind.SGLANG_MURMUR)
        for edits in (None, masks([0]), masks(range(batch), vocab=4096, mark=lambda _: None)):
            for some in ((sampling,), (sampling, *[Sampling(top_k=5)] * (batch - 1))):
                run_step(head, states, Plan(some, edits))
                run_step(head, states, drawing(batch, *some, edits=edits, noise=hashed))
            run_step(head, states, drawing(batch, sampling, edits=edits, noise=table_noise(batch, len(TOKENS))))
    assert len(card.loaded) == checked


def test_top_p_with_no_top_k_is_dense_and_says_why(head):
    assert "needs a top_k that comes before top_p" in str(head.option_for(1, drawing(1, Sampling(top_p=0.9))))


def test_the_count_would_show_a_fill_or_a_read_on_the_host(card):
    def step():
        return len([torch.zeros(1), state.item()])

    state = torch.ones(1)
    assert count_step(card, step).launches == 2


def test_dots_run_on_tensor_cores_and_nothing_spills(card, head):
    assert {binary.name for binary in card.loaded} == set(TENSOR_CORE_OPERANDS)
    check_binaries(card.loaded)


def test_the_product_of_benchs_int4_head_compiles():
    card, packed = StubCard(90), cuda_int4.pack(torch.zeros(64, 128, dtype=torch.uint8)).transpose(0, 1).contiguous()
    cuda_int4.product(torch.zeros(1, 128).bfloat16(), packed, torch.zeros(2, 64, 2).bfloat16())
    assert len(card.launched) == 1


@pytest.mark.parametrize(("capability", "hidden_size"), [(80, 4096), (89, HIDDEN), (100, 8192), (120, HIDDEN)])
def test_other_cards(capability, hidden_size):
    """To save time, each width of screen is compiled for one tile of states."""
    card = StubCard(capability)
    for kernel, batch in (("cuda-2bit", 17), ("cuda-int4", 3)):
        with patch("benchmarks.stub_card.checked_steps", partial(one_step, batch)):
            head_with_everything(kernel, hidden_size)
    assert len(card.loaded) == len(TENSOR_CORE_OPERANDS) + 2
    check_binaries(card.loaded)


def one_step(batch, _kernel, template):
    step, probe = replace(template, states=template.states[:batch]), torch.zeros(1, len(TOKENS))
    return [step, replace(step, draws=True, edited=(0,), probe=probe)]
