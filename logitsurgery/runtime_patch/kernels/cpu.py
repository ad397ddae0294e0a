"""The native kernel for x86-64 and aarch64, which reads a screen in planes. `cpu.h` describes its job."""

import ctypes
import importlib.util
from functools import cache
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.kernels import planes
from logitsurgery.runtime_patch.kernels.interface import (
    DTYPES,
    SIGMAS,
    Drawn,
    Estimates,
    Kernel,
    Reading,
    Step,
    new_drawn,
    new_logits,
)
from logitsurgery.runtime_patch.kernels.sampling import Sampling
from logitsurgery.runtime_patch.kernels.screen import Encoder, Screen

AVX2, AVX512, NEON = 1, 2, 4
_PATH_NAMES = {AVX2: "AVX2", AVX512: "AVX-512 VNNI", NEON: "NEON"}
_FIELDS = (
    "parallel_for threads path batch hidden_size count padded rest_size states states_dtype bias bias_dtype "
    "column_scale lead_basis lead_balance signs left right scale lead_scale error "
    "first_plane lead_codes second_plane values workspace "
    "rows rows_dtype samplings banned probe probe_stride sigmas logit_scale cap "
    "rounding logits_dtype rescored seeds gap logits logits_stride row_products row_products_argument marked_rows "
    "adds_bias_later finals noise_kind noise noise_stride positions tokens token_logits "
    "wide_states moved slots uncapped highest refined next_task"
)
_FLOAT_FIELDS = ("sigmas", "logit_scale", "cap", "rounding", "gap")


class _Job(ctypes.Structure):
    _fields_ = [(name, ctypes.c_double if name in _FLOAT_FIELDS else ctypes.c_int64) for name in _FIELDS.split()]


@cache
def _library() -> Any:
    """The compiled kernel, or None if the package was installed without a compiler."""
    spec = importlib.util.find_spec(f"{__package__}._cpu")
    return ctypes.CDLL(spec.origin) if spec else None


@cache
def _parallel_for() -> int | None:
    """The address of a function of torch's stable C interface, which torch's Python module links to."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value


class NativeKernel(Kernel):
    device_type = "cpu"
    bits = 2
    checked_batches = (7,)  # The kernel takes states 4, 2 and 1 at a time.

    def __init__(self, name: str, path: int) -> None:
        self.name, self.path = name, path

    def unavailable(self) -> str | None:
        library = _library()
        if library is None:
            return "logitsurgery was installed without a C compiler"
        if not library.logitsurgery_paths() & self.path:
            return f"this processor lacks {_PATH_NAMES[self.path]}"
        if library.logitsurgery_job_size() != ctypes.sizeof(_Job):
            return "the compiled kernel is from another version of logitsurgery, so install it again"
        return None

    def cannot_draw(self, sampling: Sampling) -> str | None:
        return None

    def encode(self, encoder: Encoder, rows: Tensor) -> list[Tensor]:
        return planes.pack(planes.round_to_planes(encoder, rows))

    def estimate(self, screen: Screen, step: Step) -> Estimates:
        """Estimate every logit from the first plane alone."""
        batch, padded = step.states.shape[0], screen.scale.shape[0]
        size = _library().logitsurgery_workspace_bytes(ctypes.c_int64(padded), ctypes.c_int64(screen.basis.width))
        values, workspace = (screen.basis.lead.new_empty((batch, width)) for width in (padded, size // 4))
        estimates = Estimates(values, workspace[:, :2], workspace)
        _call(_library().logitsurgery_estimate, _with_screen(self._job(step), screen, estimates))
        return estimates

    def read(self, screen: Screen, step: Step, rows: Tensor) -> list[Reading]:
        """The estimates of these rows from the first plane, and from both."""
        estimates = self.estimate(screen, step)
        first = estimates.values[:, rows]
        _call(_library().logitsurgery_refine, _with_screen(self._job(step), screen, estimates))
        sigmas = planes.stored_sigmas(screen, estimates.lengths, rows)
        return [Reading(first, sigmas[0]), Reading(estimates.values[:, rows], sigmas[1])]

    def certify(self, screen: Screen, estimates: Estimates, step: Step) -> tuple[Tensor, Tensor]:
        (logits, rescored), samplings = new_logits(step), step.sampling_table()
        job = _with_screen(self._rescoring_job(step, samplings, step.dtype), screen, estimates)
        job.seeds, job.rescored = step.seeds, rescored.data_ptr()
        job.logits, job.logits_stride = logits.data_ptr(), job.count + step.padding
        if step.padding:
            logits[:, job.count :] = 0
        _call(_library().logitsurgery_certify, job)
        return logits, rescored

    def fill_probe(self, step: Step) -> None:
        samplings = step.sampling_table()
        _call(_library().logitsurgery_fill_probe, self._rescoring_job(step, samplings, step.rounds_to or step.dtype))

    def draw(self, screen: Screen, step: Step) -> Drawn:
        drawn, samplings = new_drawn(step), step.sampling_table()
        job = _with_screen(self._rescoring_job(step, samplings, step.rounds_to or step.dtype), screen, None)
        job.tokens, job.token_logits = drawn.tokens.data_ptr(), drawn.logits.data_ptr()
        job.rescored = drawn.rescored.data_ptr()
        if noise := step.noise:
            job.noise_kind, job.noise, job.noise_stride = noise.kind, noise.values.data_ptr(), noise.values.stride(0)
            job.positions = _address(noise.positions)
        _call(_library().logitsurgery_draw, job)
        return drawn

    def _job(self, step: Step) -> _Job:
        """A job with the fields that every entry point reads. Caches are cold here, so it makes few calls."""
        states, bias = step.states, step.bias
        job = _Job(_parallel_for(), torch.get_num_threads(), self.path, *states.shape, step.rows.shape[0])
        job.states, job.states_dtype = states.data_ptr(), DTYPES.index(states.dtype)
        if bias is not None:
            job.bias, job.bias_dtype = bias.data_ptr(), DTYPES.index(bias.dtype)
        return job

    def _rescoring_job(self, step: Step, samplings: Tensor, logits_dtype: torch.dtype) -> _Job:
        """A job that can also rescore. It holds only the address of `samplings`, which the caller must keep alive."""
        job = self._job(step)
        job.rows, job.rows_dtype = step.rows.data_ptr(), DTYPES.index(step.rows.dtype)
        job.samplings, job.banned, job.finals = samplings.data_ptr(), _address(step.banned), _address(step.finals)
        job.sigmas, job.logit_scale, job.cap, job.rounding = (
            SIGMAS * planes.SIGMAS_FOR_EACH_PLANE,
            step.scale,
            step.cap,
            step.rounding,
        )
        job.logits_dtype, job.adds_bias_later = DTYPES.index(logits_dtype), step.rounds_to is not None
        if step.probe is not None:
            job.probe, job.probe_stride = step.probe.data_ptr(), step.probe.stride(0)
        return job


def _with_screen(job: _Job, screen: Screen, estimates: Estimates | None) -> _Job:
    basis = screen.basis
    job.padded, job.rest_size = screen.scale.shape[0], basis.width
    job.column_scale, job.lead_basis = basis.column_scale.data_ptr(), basis.lead.data_ptr()
    job.lead_balance, job.signs = basis.lead_balance.data_ptr(), basis.signs.data_ptr()
    job.left, job.right, job.scale = basis.left.data_ptr(), basis.right.data_ptr(), screen.scale.data_ptr()
    job.lead_scale, job.error = screen.lead_scale.data_ptr(), screen.error.data_ptr()
    job.first_plane, job.lead_codes, job.second_plane = map(_address, screen.packed)
    if estimates:
        job.values, job.workspace = estimates.values.data_ptr(), _address(estimates.workspace)
    return job


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def native_uniforms(words: int, used: int, uniforms: Tensor, path: int | None = None) -> int:
    """Call `logitsurgery_uniforms` of `cpu.h`, by default with the widest vectors. `words` is an address."""
    entry_point = getattr(_library(), "logitsurgery_uniforms", None)
    if entry_point is None or not (paths := _library().logitsurgery_paths()) or not 0 < used <= 624:
        raise RuntimeError("The native kernel can't continue this generator.")
    arguments = (path or paths & AVX512 or paths, words, used, uniforms.data_ptr(), uniforms.numel())
    return entry_point(*map(ctypes.c_int64, arguments))


def native_checksums(data: Tensor) -> Tensor | None:
    """[N, 1] checksums of contiguous [N, B] bytes on the CPU. None if the native kernel can't run."""
    entry_point = getattr(_library(), "logitsurgery_checksums", None)
    if entry_point is None or not _library().logitsurgery_paths():
        return None
    (count, row_bytes), generator = data.shape, torch.Generator("cpu").manual_seed(0)
    key = torch.randint(256, (row_bytes + 32,), generator=generator, dtype=torch.uint8, device="cpu")
    sums = data.new_empty((count, 1), dtype=torch.int64)
    arguments = (_parallel_for() or 0, data.data_ptr(), count, row_bytes, key.data_ptr(), sums.data_ptr())
    if entry_point(*map(ctypes.c_int64, arguments)):
        raise RuntimeError("torch could not run the checksums on its threads.")
    return sums


def _call(entry_point: Any, job: _Job) -> None:
    if entry_point(ctypes.byref(job)):
        raise RuntimeError("The screen's kernel ran out of memory, or torch could not run it on its threads.")
