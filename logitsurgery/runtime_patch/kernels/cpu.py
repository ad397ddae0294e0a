"""The native 2-bit kernel for x86-64 CPUs. `cpu.h` describes each field of the job that it is given."""

import ctypes
import importlib.util
from functools import cache
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.kernels.interface import DTYPES, SIGMAS, Estimates, Kernel, Step, new_results
from logitsurgery.runtime_patch.kernels.screen import Rounded, Screen

AVX2, AVX512 = 1, 2
_TILE = 32
_FIELDS = (
    "parallel_for threads path batch hidden_size count padded rest_size states states_dtype bias bias_dtype "
    "column_scale lead_basis lead_balance signs left right scale lead_scale error codes lead_codes values lengths "
    "rows rows_dtype row_product row_product_argument requests standing probe probe_stride seeds groups sigmas "
    "logit_scale cap rounding rescored exact_rows logits logits_dtype logits_stride "
    "wide_states moved state_codes summaries roles chosen next_task"
)
_FLOAT_FIELDS = ("sigmas", "logit_scale", "cap", "rounding")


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
    checked_batches = (15,)  # The kernel takes states 8, 4, 2 and 1 at a time.

    def __init__(self, name: str, path: int) -> None:
        self.name, self.path = name, path

    def unavailable(self) -> str | None:
        library = _library()
        if library is None:
            return "logitsurgery was installed without a C compiler"
        if not library.logitsurgery_paths() & self.path:
            return f"this processor lacks {'AVX2' if self.path == AVX2 else 'AVX-512 VNNI'}"
        if library.logitsurgery_job_size() != ctypes.sizeof(_Job):
            return "the compiled kernel is from another version of logitsurgery, so install it again"
        return None

    def pack(self, rounded: Rounded) -> tuple[Tensor, ...]:
        fields = rounded.codes.unflatten(1, (-1, 4, 4)).unbind(2)
        packed = fields[0] | fields[1] << 2 | fields[2] << 4 | fields[3] << 6  # [N, D / 16, 4]
        tiles = (-1, _TILE)
        return packed.unflatten(0, tiles).transpose(1, 2), rounded.lead_codes.unflatten(0, tiles).transpose(1, 2)

    def estimate(self, screen: Screen, step: Step) -> Estimates:
        batch = step.states.shape[0]
        estimates = Estimates(
            screen.scale.new_empty((batch, screen.scale.shape[0])), screen.scale.new_empty((batch, 2))
        )
        _call(_library().logitsurgery_estimate, self._job(screen, step, estimates))
        return estimates

    def certify(self, screen: Screen, estimates: Estimates, step: Step) -> tuple[Tensor, Tensor]:
        logits, rescored = new_results(step)
        job, requests = self._job(screen, step, estimates), step.requests()
        job.rows, job.rows_dtype = step.rows.data_ptr(), DTYPES.index(step.rows.dtype)
        job.requests, job.seeds, job.groups = requests.data_ptr(), step.seeds, step.groups
        job.sigmas, job.logit_scale, job.cap, job.rounding = SIGMAS, step.scale, step.cap, step.rounding
        job.logits, job.logits_dtype, job.rescored = logits.data_ptr(), DTYPES.index(step.dtype), rescored.data_ptr()
        job.logits_stride = job.count + step.padding
        if step.padding:
            logits[:, job.count :] = 0
        if step.standing is not None:
            job.standing = step.standing.data_ptr()
        if step.probe is not None:
            job.probe, job.probe_stride = step.probe.data_ptr(), step.probe.stride(0)
        _call(_library().logitsurgery_certify, job)
        return logits, rescored

    def _job(self, screen: Screen, step: Step, estimates: Estimates) -> _Job:
        """The fields that both entry points read. This runs with cold caches, so it calls as little as it can."""
        states, bias, basis = step.states, step.bias, screen.basis
        job = _Job(_parallel_for(), torch.get_num_threads(), self.path, *states.shape)
        job.count, job.padded, job.rest_size = step.rows.shape[0], screen.scale.shape[0], basis.width
        job.states, job.states_dtype = states.data_ptr(), DTYPES.index(states.dtype)
        if bias is not None:
            job.bias, job.bias_dtype = bias.data_ptr(), DTYPES.index(bias.dtype)
        job.column_scale, job.lead_basis = basis.column_scale.data_ptr(), basis.lead.data_ptr()
        job.lead_balance, job.signs = basis.lead_balance.data_ptr(), basis.signs.data_ptr()
        job.left, job.right, job.scale = basis.left.data_ptr(), basis.right.data_ptr(), screen.scale.data_ptr()
        job.lead_scale, job.error = screen.lead_scale.data_ptr(), screen.error.data_ptr()
        job.codes, job.lead_codes = screen.packed[0].data_ptr(), screen.packed[1].data_ptr()
        job.values, job.lengths = estimates.values.data_ptr(), estimates.lengths.data_ptr()
        return job


def native_checksums(data: Tensor) -> Tensor | None:
    """[N, 1] for contiguous bytes [N, B] on the CPU, as fast as they can be read. None if the kernel can't run."""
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
