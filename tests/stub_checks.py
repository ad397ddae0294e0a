"""Compiles the CUDA step for real cards, and counts what it launches. `test_triton.py` runs this file on its own."""

import itertools
import re
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from benchmarks.stub_card import Counts, StubCard, count_step, on_the_cpu, unchecked
from logitsurgery.runtime_patch.heads.demand import Demand, Need, probe_roles
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.surgery.bench import cuda_int4
from tests.screens import rescued, rows_of

ROWS, TOKENS, HIDDEN = 2112, range(3, 2103), 2560
TENSOR_CORE_OPERANDS = {
    "_move": {"tf32", "fp16"},
    "_product": {"int8", "fp16"},
    "_seeds": {"bf16"},
    "_grade": set(),
    "_rescore": {"bf16"},
}
LAUNCHES = list(TENSOR_CORE_OPERANDS)


def head_with_everything(kernel, hidden_size=HIDDEN):
    """It has a bias, a soft cap, kept tokens and padded rows, and is a later rank's share."""
    weight = rows_of("random", ROWS, hidden_size).bfloat16()
    with on_the_cpu(kernel), unchecked():
        return rescued(weight, weight[:, 0].clone(), Transform(0.5, 30.0), TOKENS, kept=(5, 6))


def masks(states, vocab=TOKENS.stop):
    return probe_roles(lambda _: None, states, vocab, torch.device("cpu"))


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
def test_a_step_is_five_launches_and_one_buffer(card, head, batch):
    states = head.rows[:batch].clone()
    for demand in (head.contract, Demand((Need(1),) * batch, masks(range(batch)))):
        assert count_step(card, head, states, demand) == Counts(launches=5, allocations=1, copies=0)
        assert [binary.name for binary in card.launched] == LAUNCHES


def test_requests_that_differ_add_one_copy_from_the_host(card, head):
    for demand in (Demand((Need(1), Need(50), Need(20, 0.7, 0.002))), Demand((Need(1),), masks([1]))):
        assert count_step(card, head, head.rows[:3].clone(), demand) == Counts(launches=5, allocations=2, copies=1)


def test_no_request_runs_a_variant_that_the_check_at_load_did_not(card, head):
    """Triton compiles anew for an integer that is 1 or a multiple of 16, and for a pointer's alignment."""
    checked, memory = len(card.loaded), torch.zeros(130 * HIDDEN, dtype=torch.bfloat16)
    needs = [Need(1), Need(8, 1, 1), Need(33, 0.7, 0.002), Need(256, 2.0, 0.0005)]
    for batch, need, offset in itertools.product([1, 2, 8, 9, 16, 17, 32, 33, 128], needs, [0, 1]):
        states = memory[offset : offset + batch * HIDDEN].view(batch, HIDDEN)
        for roles in (None, masks([0]), masks(range(batch), vocab=4096)):
            assert head(states, Demand((need,), roles)) is not None
            assert head(states, Demand((need, *[Need(5)] * (batch - 1)), roles)) is not None
    assert len(card.loaded) == checked
    assert head(memory[:HIDDEN][None], Demand((Need(257),))) is None


def test_the_count_would_show_a_fill_or_a_read_on_the_host(card):
    def head(states, _demand):
        return torch.zeros(1), states[0, 0].item()

    assert count_step(card, head, torch.ones(1, 1), None).launches == 2


def test_dots_run_on_tensor_cores_and_nothing_spills(card, head):
    assert {binary.name for binary in card.loaded} == set(LAUNCHES)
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
    assert len(card.loaded) == len(LAUNCHES) + 1
    check_binaries(card.loaded)


def one_step(batch, _kernel, template):
    return [replace(template, states=template.states[:batch])]
