"""Runs the NEON kernel on an x86 machine: each call goes to an aarch64 build under qemu, with its memory."""

import ctypes
import struct
import subprocess
from pathlib import Path

import torch

from logitsurgery.runtime_patch.kernels import cpu

COMPILER = "aarch64-linux-gnu-gcc"


def build(folder):
    sources = [Path(__file__).with_name("call.c"), Path(cpu.__file__).with_suffix(".c")]
    flags = ["-O3", "-fwrapv", "-ffp-contract=fast", "-Wall", "-Werror", "-static"]
    subprocess.run([COMPILER, *flags, *sources, "-lm", "-o", folder / "call"], check=True)
    return ["qemu-aarch64", folder / "call"]


def emulate(monkeypatch, command):
    """The kernel's wrapper asks each tensor of a job for its address, which shows what memory the job needs."""
    storages, address_of = {}, torch.Tensor.data_ptr

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return address_of(tensor)

    def call(entry_point, job):
        blocks = [(address, storage.nbytes()) for address, storage in storages.items()]
        sent = [bytes(job), struct.pack("Q", len(blocks)), *(struct.pack("QQ", *block) for block in blocks)]
        sent += [ctypes.string_at(*block) for block in blocks]
        done = subprocess.run([*command, entry_point.__name__], input=b"".join(sent), capture_output=True, check=True)
        start = 0
        for address, size in blocks:
            ctypes.memmove(address, done.stdout[start : start + size], size)
            start += size
        storages.clear()

    monkeypatch.setattr(torch.Tensor, "data_ptr", note)
    monkeypatch.setattr(cpu, "_call", call)
    monkeypatch.setattr(cpu.NativeKernel, "unavailable", lambda _: None)
