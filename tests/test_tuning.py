"""The timing at load. Every clock here is made up, so nothing depends on the machine."""

import logging
import threading
from types import SimpleNamespace

import pytest
import torch

from logitsurgery.runtime_patch.heads import building, stopwatch, tuning
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain
from logitsurgery.runtime_patch.heads.plan import Edits, Plan
from logitsurgery.runtime_patch.heads.reasons import Dense
from logitsurgery.runtime_patch.heads.rescued import RescuedHead
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.runtime_patch.heads.transform import Transform
from logitsurgery.runtime_patch.kernels import choose
from logitsurgery.runtime_patch.kernels.cpu_int4 import TorchInt4Kernel
from logitsurgery.runtime_patch.kernels.cuda import TritonKernel
from logitsurgery.runtime_patch.kernels.sampling import GREEDY
from tests.screens import rows_of

CUDA = torch.device("cuda")


class Card:
    """A host that queues work, and a device that takes it in order. Times are in microseconds."""

    def __init__(self):
        self.now = self.idle_at = 0.0

    def launch(self, host, device):
        self.now += host
        self.idle_at = max(self.idle_at, self.now) + device

    def wait(self, until):
        self.now = max(self.now, until)

    def event(self, enable_timing):
        event = SimpleNamespace(query=lambda: event.at <= self.now, synchronize=lambda: self.wait(event.at))
        event.record = lambda _stream: setattr(event, "at", max(self.idle_at, self.now))
        event.elapsed_time = lambda end: (end.at - event.at) / 1e3
        return event


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: card.now / 1e6))
    monkeypatch.setattr(tuning, "time", stopwatch.time)
    monkeypatch.setattr(torch.cuda, "Event", card.event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: card.wait(card.idle_at))
    return card


@pytest.fixture
def load(card, monkeypatch):
    """Loads a head with two kernels, `a` and `b`, on a card where the dense product takes 260 us."""
    for name in "ab":
        monkeypatch.setitem(choose.KERNELS, name, type("Named", (TorchInt4Kernel,), {"name": name})())
    monkeypatch.setenv(choose.VARIABLE, "a,b")
    monkeypatch.setattr(
        tuning, "best_times", lambda jobs, filler, _, rounds: stopwatch.best_times(jobs, filler, CUDA, 1)
    )
    weight = rows_of("random", 200, 32)

    def product(states):
        card.launch(10, 260)
        return states @ weight.T

    def load(device_us, host_us=0, probe_us=lambda edited: 0, runs_in_graph=True):
        def run(kernel, _screen, step):
            card.launch(host_us, device_us(kernel.name, len(step.states)))

        monkeypatch.setattr(tuning, "certify", run)
        monkeypatch.setattr(tuning, "draw", run)
        monkeypatch.setattr(tuning, "_penalize_probe", lambda edited, *_: card.launch(0, probe_us(edited)))
        dense = DenseHead(weight, None, product, Transform(), range(200))
        return RescuedHead("test", dense, RescueSettings(), runs_in_graph)

    return load


def kernels_by_batch(head, *batches):
    options = (head.option_for(batch, Plan((GREEDY,))) for batch in batches)
    return [None if isinstance(option, Dense) else option.kernel.name for option in options]


@pytest.mark.parametrize("host_us", [5, 250, 5000])
def test_the_devices_time_leaves_out_the_hosts(card, host_us):
    times = stopwatch.best_times({"job": lambda: card.launch(host_us, 60)}, lambda: card.launch(10, 260), CUDA, 2)
    assert (times["job"].device, times["job"].wall) == pytest.approx((60e-6, (host_us + 60) * 1e-6))


def test_host_time_counts_only_where_the_engine_pays_it(load):
    line = load(lambda *_: 60, host_us=250).describe()
    assert "the dense product took 260 us on the device and 270 us by the wall clock" in line
    assert "a took 60 us on the device and 310 us by the wall clock" in line and "device's time decides" in line
    with pytest.raises(NoGain, match=r"slower than the dense product.*310 us.*wall clock decides"):
        load(lambda *_: 60, host_us=250, runs_in_graph=False)


def test_the_faster_screen_wins_at_each_batch_size_and_a_loser_is_dropped(load):
    head = load(lambda name, batch: 50 + 10 * batch if name == "a" else 100 + 2 * batch)
    assert kernels_by_batch(head, 1, 4, 8, 48, 49) == ["a", "a", "b", "b", None] and head.largest_batch == 48
    alone = load(lambda name, _: 50 if name == "b" else 100)
    assert [option.kernel.name for option in alone.options] == ["b"]
    assert head.nbytes - alone.nbytes == sum(tensor.nbytes for tensor in alone.options[0].screen.row_tensors)


def test_a_loss_at_one_size_does_not_end_the_timing(load):
    head = load(lambda _, batch: 500 if batch in (1, 8) or batch > 32 else 100)
    assert kernels_by_batch(head, 1, 2, 5, 8, 9, 32, 33) == [None, "a", None, None, "a", "a", None]
    assert "up to 32 (it lost at 1, 8)" in head.describe()


def test_masks_that_run_twice_are_screened_only_while_that_pays(load):
    """The screen may take 221 us, and takes 100. That leaves time to probe five states."""
    head = load(lambda *_: 100, probe_us=lambda edited: 15 + 20 * edited)

    def screens(batch, edited, **others):
        plan = Plan((GREEDY,), Edits(tuple(range(edited)), 200, lambda probe: probe), **others)
        return not isinstance(head.option_for(batch, plan), Dense)

    assert [screens(16, edited) for edited in (0, 5, 6, 16)] == [True, True, False, False] and screens(4, 4)
    assert screens(16, 16, noise=lambda: None)  # A draw runs them once, in place of the engine.


def test_a_kernel_that_fails_its_check_leaves_the_other(load, monkeypatch, caplog):
    monkeypatch.setattr(choose.KERNELS["a"], "certify", lambda *_: 1 / 0)
    assert kernels_by_batch(load(lambda *_: 100), 1) == ["b"] and "the a kernel failed its check" in caplog.text


def test_a_card_tries_both_of_its_kernels(monkeypatch):
    monkeypatch.setattr(TritonKernel, "unavailable", lambda _: None)
    monkeypatch.delenv(choose.VARIABLE, raising=False)
    assert [kernel.name for kernel in choose.choose_kernels(CUDA)[0]] == ["cuda-int4", "cuda-2bit"]


@pytest.mark.parametrize("is_long", [False, True])
def test_only_a_long_build_says_that_it_has_started(monkeypatch, caplog, is_long):
    monkeypatch.setattr(building, "_QUIET_SECONDS", 0 if is_long else 3600)
    with caplog.at_level(logging.INFO, "logitsurgery"), building.building("the model", torch.device("cpu")):
        for thread in threading.enumerate():
            if is_long and isinstance(thread, threading.Timer):
                thread.join(60)
    assert ("building and checking a screen for the model" in caplog.text) == is_long
