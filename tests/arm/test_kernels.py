"""Every test of a kernel, on the NEON kernel under qemu."""

import pytest

from logitsurgery.runtime_patch.kernels.choose import KERNELS
from tests.arm import emulated
from tests.gpu.test_kernels import *  # noqa: F403


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    return emulated.build(tmp_path_factory.mktemp("arm"))


@pytest.fixture
def kernel(monkeypatch, command):
    emulated.emulate(monkeypatch, command)
    monkeypatch.setenv("LOGITSURGERY_KERNEL", "cpu-neon")
    return KERNELS["cpu-neon"]
