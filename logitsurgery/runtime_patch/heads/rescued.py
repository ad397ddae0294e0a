"""A rescued head: it estimates every logit from a screen, and rescores those that matter from the engine's own rows."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from logitsurgery.runtime_patch.heads import tuning
from logitsurgery.runtime_patch.heads.audit import Audit
from logitsurgery.runtime_patch.heads.demand import TOLERANCE, Demand, Need
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.runtime_patch.heads.tuning import Option, Table
from logitsurgery.runtime_patch.kernels.check import check_kernel
from logitsurgery.runtime_patch.kernels.choose import choose_kernels, run
from logitsurgery.runtime_patch.kernels.interface import EXACT, MOST_SEEDS, UNRANKED, Kernel, Step
from logitsurgery.runtime_patch.kernels.screen import Encoder, build_screen

LOG = logging.getLogger("logitsurgery")
_LEAST_SEEDS = 8
# Above this temperature a distribution is so flat that a state rescores about as many rows as this many others.
_HOT, _HOT_STATES = 1.2, 6


class RescuedHead:
    """Raises NoGain if no screen runs here, is right, and beats the dense product.

    An engine sets `hides_host_time` if it queues steps ahead of the device, or replays them from a CUDA graph.
    """

    def __init__(self, name: str, dense: DenseHead, settings: RescueSettings, hides_host_time: bool = False) -> None:
        self.name, self.settings, self.hides_host_time = name, settings, hides_host_time
        self.contract = Demand((Need(settings.exact_top, 1.0, TOLERANCE),))  # For a caller that says nothing.
        self.audit = Audit(name, settings.audit) if settings.audit else None
        self.rescored: Tensor | None = None  # [M] the rows that the last step rescored, or None if it was dense.
        if settings.candidates > MOST_SEEDS:
            raise NoGain(f"rescoring {settings.candidates} candidates would be slower than the dense product")
        kernels, self.remark = choose_kernels(dense.weight.device)
        if not kernels:
            raise NoGain(self.remark)
        with _building(dense.weight.device):
            self._adopt(dense)
            self.roles = self._standing_roles()
            options, template = self._build(kernels)
            if settings.max_states is None:
                self.greedy_table, self.full_table = tuning.tune(options, dense.product, template)
            else:
                self.greedy_table = self.full_table = [(settings.max_states, options[0])] if settings.max_states else []
        if not self.options:
            raise NoGain(
                "its head is too small to gain, or the machine was busy: the screen was slower than the dense product "
                "(LOGITSURGERY_MAX_STATES skips this timing)"
            )

    @property
    def options(self) -> list[Option]:
        """The screens that won at some batch size. The others are not kept."""
        return list({option.kernel.name: option for _, option in self.greedy_table + self.full_table}.values())

    @property
    def nbytes(self) -> int:
        return sum(option.screen.nbytes for option in self.options)

    @property
    def largest_batch(self) -> int:
        """No step with more states is screened."""
        return max(table[-1][0] for table in (self.greedy_table, self.full_table) if table)

    def tensors(self) -> list[Tensor]:
        """Every tensor that the head keeps on the device between steps. No step changes them."""
        kept = [tensor for option in self.options for tensor in option.screen.tensors()]
        return kept if self.roles is None else [*kept, self.roles]

    def describe(self) -> str:
        kernels = " and ".join(option.kernel.name for option in self.options)
        share = self.nbytes / self.rows.nbytes
        full, greedy = (table[-1][0] if table else 0 for table in (self.full_table, self.greedy_table))
        return (
            f"a rescued head, with kernel {kernels}. Its screen takes {self.nbytes / 1e6:.1f} MB ({share:.0%} of the "
            f"head), and is used at batch sizes up to {full}, or up to {greedy} for greedy steps."
        )

    def __call__(self, states: Tensor, demand: Demand | None) -> Tensor | None:
        """[M, H] -> [M, rows] as the engine's head gives them. None means that the caller takes the dense product."""
        self.rescored = None
        if demand is None or states.ndim != 2 or states.dtype != self.rows.dtype or not self._fits(states, demand):
            return None
        option = self._option_for(states.shape[0], demand.needs)
        if option is None:
            return None
        step = self._step(states.contiguous(), demand)
        logits, rescored = run(option.kernel, option.screen, step)
        self.rescored = rescored
        if self.audit and not _is_recording(states) and self.audit.is_due():
            dense = self.dense.product(states)
            if not self.audit.check(step, logits, rescored, dense[:, : logits.shape[1]]):
                return dense
        padding = self.dense.weight.shape[0] - logits.shape[1]
        return F.pad(logits, (0, padding)) if padding else logits

    def screens(self, batch: int, needs: tuple[Need, ...], edited: int = 0) -> bool:
        """Whether a step would use a screen, if `edited` of its states have a mask or a penalty. Ask before probing."""
        return bool(needs) and self._option_for(batch, needs) is not None

    def refresh(self, dense: DenseHead, screen_is_intact: bool = True) -> None:
        """Rebuild the screens for new weights. They keep their addresses, which CUDA graphs may have recorded.

        Pass `screen_is_intact=False` if the memory of `tensors()` was discarded. Then none of it is read.
        """
        if dense.rows.shape != self.rows.shape:
            raise NoGain("its head has changed shape")
        with _building(dense.weight.device):
            self._adopt(dense)
            roles = self._standing_roles()
            if self.roles is not None and roles is not None:
                self.roles.copy_(roles)
            fresh, _ = self._build([option.kernel for option in self.options])
            if len(fresh) != len(self.options):
                raise NoGain("a kernel failed its check on the new weights")
            for old, new in zip(self.options, fresh, strict=True):
                for target, source in zip(old.screen.tensors(), new.screen.tensors(), strict=True):
                    target.copy_(source)

    def _adopt(self, dense: DenseHead) -> None:
        self.dtype = dense.checked_dtype()
        self.dense, self.rows, self.bias = dense, dense.rows, dense.real_bias

    def _standing_roles(self) -> Tensor | None:
        """[1, rows] the roles that tokens have in every step."""
        tokens, banned = self.dense.tokens, self.dense.transform.banned
        if not self.settings.kept and not banned:
            return None
        roles = torch.zeros((1, len(tokens)), dtype=torch.uint8, device=self.rows.device)
        for some, role in ((self.settings.kept, EXACT), (banned, UNRANKED)):
            roles[0, [token - tokens.start for token in some if token in tokens]] |= role
        return roles

    def _build(self, kernels: list[Kernel]) -> tuple[list[Option], Step]:
        """A checked screen for each kernel, and a step of made-up states."""
        encoder = Encoder(self.rows)
        template = self._step(self.dense.probe_state(), Demand((Need(1),)))
        states = tuning.peaked_states(template, max(tuning.BATCHES), encoder.mean)
        template = self._step(states, Demand((Need(1),)))
        options, failure = [], ""
        for kernel in kernels:
            try:
                screen = build_screen(self.rows, encoder, kernel)
                check_kernel(kernel, screen, encoder, template)
                options.append(Option(kernel, screen))
            except Exception as error:  # Triton raises many kinds.
                failure = f"the {kernel.name} kernel failed its check ({error})"
                if len(kernels) > 1:
                    LOG.warning("logitsurgery: for %s, %s.", self.name, failure)
        if not options:
            raise NoGain(failure)
        return options, template

    def _fits(self, states: Tensor, demand: Demand) -> bool:
        """Whether the demand is for these states. The native kernel would read past the end of what does not fit."""
        batch, roles = states.shape[0], demand.roles
        if states.shape[1] != self.rows.shape[1] or states.device != self.rows.device:
            return False
        if roles is not None:
            if len(roles.flags) != len(roles.states) or roles.flags.shape[1] < self.dense.tokens.stop:
                return False
            if not all(0 <= state < batch for state in roles.states):
                return False
        return batch > 0 and len(demand.needs) in (1, batch)

    def _option_for(self, batch: int, needs: tuple[Need, ...]) -> Option | None:
        table: Table = self.greedy_table
        if self.settings.kept or any(need.top_k > 1 or need.tolerance < 1 for need in needs):
            table = self.full_table
        if self.settings.max_states is None:
            hot = sum(need.temperature > _HOT and need.tolerance < 1 for need in needs) * batch // len(needs)
            batch += hot * (_HOT_STATES - 1)
        for largest, option in table:
            if batch <= largest:
                return option
        return None

    def _step(self, states: Tensor, demand: Demand) -> Step:
        batch, tokens, transform = states.shape[0], self.dense.tokens, self.dense.transform
        roles = None if self.roles is None else self.roles.expand(batch, -1)
        if demand.roles is not None:
            mine = states.new_zeros((batch, len(tokens)), dtype=torch.uint8)
            mine[list(demand.roles.states)] = demand.roles.flags[:, tokens.start : tokens.stop]
            roles = mine if roles is None else mine | roles
        seeds = max(_LEAST_SEEDS, self.settings.candidates, 2 * max(need.top_k for need in demand.needs))
        needs = _needs_tensor(demand.needs, states)
        return Step(
            states, self.rows, self.bias, needs, roles, seeds, transform.scale, transform.cap or 0.0, self.dtype
        )


def _needs_tensor(needs: tuple[Need, ...], states: Tensor) -> Tensor:
    """[M, 3], made without waiting for the device."""
    values = [(need.top_k, need.temperature, need.tolerance) for need in needs] * (states.shape[0] // len(needs))
    if states.is_cpu:
        return torch.tensor(values, dtype=torch.float32, device="cpu")
    if len(set(needs)) > 1:
        return torch.tensor(values, dtype=torch.float32, device="cpu", pin_memory=True).to(
            states.device, non_blocking=True
        )
    # Unlike a copy from the host, a fill can be recorded in a CUDA graph.
    tensor = states.new_empty((states.shape[0], 3), dtype=torch.float32)
    for column, value in enumerate(values[0]):
        tensor[:, column].fill_(value)
    return tensor


def _is_recording(states: Tensor) -> bool:
    """Whether this call is being traced or captured, so that no value can be read."""
    if torch.compiler.is_compiling() or type(states) is not Tensor:
        return True
    return states.is_cuda and torch.cuda.is_current_stream_capturing()


@contextmanager
def _building(device: torch.device) -> Iterator[None]:
    """The bounds assume that a screen is built in true fp32, whatever the process has asked of its products."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        # Tensors made in inference mode could not be refreshed outside it.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision
