"""A rescued head: it estimates every logit from a screen, and rescores those that matter from the engine's own rows."""

from itertools import islice, pairwise, takewhile

import torch
from torch import Tensor

from logitsurgery.runtime_patch.heads import tuning
from logitsurgery.runtime_patch.heads.audit import Audit
from logitsurgery.runtime_patch.heads.building import (
    FullPrecision,
    Option,
    build_options,
    building,
    refill_options,
    with_peaked_states,
)
from logitsurgery.runtime_patch.heads.demand import LARGEST_TOP_K, TOLERANCE, Demand, Need
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain
from logitsurgery.runtime_patch.heads.settings import MAX_STATES, RescueSettings
from logitsurgery.runtime_patch.heads.tuning import Choice, Table
from logitsurgery.runtime_patch.kernels.choose import VARIABLE as KERNEL
from logitsurgery.runtime_patch.kernels.choose import choose_kernels, run
from logitsurgery.runtime_patch.kernels.interface import EXACT, MOST_SEEDS, UNRANKED, Kernel, Step
from logitsurgery.runtime_patch.kernels.screen import Encoder

_GREEDY = Demand((Need(1),))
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
        with building(name, dense.weight.device):
            self._adopt(dense)
            self.roles, self.head_bytes = self._standing_roles(), dense.rows.nbytes
            self.greedy_table, self.full_table = self._build(kernels)
        self.largest_batch = _largest_batch(self.greedy_table + self.full_table)  # No larger step is ever screened.
        if not self.largest_batch:
            raise NoGain(
                "its head is too small to gain, or the machine was busy: the screen was slower than the dense product "
                f"(LOGITSURGERY_MAX_STATES skips this timing){self._describe_timing()}"
            )

    @property
    def options(self) -> list[Option]:
        """The screens that won at some batch size. The others are not kept."""
        winners = (choice.option for choice in self.greedy_table + self.full_table if choice.option)
        return list({option.kernel.name: option for option in winners}.values())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def tensors(self) -> list[Tensor]:
        """Every tensor that the head keeps on the device between steps. No step changes them."""
        screens = [option.screen for option in self.options]
        kept = screens[0].basis.tensors() + [tensor for screen in screens for tensor in screen.row_tensors]
        return kept if self.roles is None else [*kept, self.roles]

    @property
    def kernel_names(self) -> str:
        return ",".join(option.kernel.name for option in self.options)

    @property
    def largest_batches(self) -> tuple[int, int]:
        """For any step, and for greedy ones."""
        return _largest_batch(self.full_table), _largest_batch(self.greedy_table)

    def describe_pinning(self) -> str:
        """The settings that skip the timing, and keep to the batch sizes at which the screen won without a gap."""
        if self.settings.max_states is not None:
            return ""
        tables = (self.full_table, self.greedy_table)
        won = next(filter(None, (list(takewhile(lambda choice: choice.option, table)) for table in tables)), None)
        kernel, largest = self.options[0].kernel.name, won[-1].batch if won else self.largest_batch
        return f" To give every replica the same choices, set {KERNEL}={kernel} {MAX_STATES}={largest}"

    def describe(self) -> str:
        kernels = self.kernel_names.replace(",", " and ")
        share = self.nbytes / self.head_bytes
        full, greedy = _describe_batches(self.full_table), _describe_batches(self.greedy_table)
        return (
            f"a rescued head, with kernel {kernels}. Its screen takes {self.nbytes / 1e6:.1f} MB ({share:.0%} of the "
            f"head), and is used at batch sizes {full}, or {greedy} for greedy steps{self._describe_timing()}."
        )

    def __call__(self, states: Tensor, demand: Demand | None) -> Tensor | None:
        """[M, H] -> [M, rows] as the engine's head gives them. None means that the caller takes the dense product."""
        self.rescored = None
        if demand is None or states.ndim != 2 or states.dtype != self.rows.dtype or not self._fits(states, demand):
            return None
        option = self.option_for(states.shape[0], demand.needs, len(demand.roles.states) if demand.roles else 0)
        if option is None:
            return None
        step = self._step(states.contiguous(), demand)
        if not step.is_uniform and _is_captured(states):
            return None  # A replay would copy the requests from host memory that has been reused since.
        logits, rescored = run(option.kernel, option.screen, step)
        self.rescored = rescored
        if self.audit and not _is_recording(states) and self.audit.is_due():
            dense = self.dense.product(states)
            if not self.audit.check(step, logits, rescored, dense):
                return dense
        return logits

    def screens(self, batch: int, needs: tuple[Need, ...], edited: int = 0) -> bool:
        """Whether a step would use a screen, if `edited` of its states have a mask or a penalty. Ask before probing."""
        return bool(needs) and self.option_for(batch, needs, edited) is not None

    def refresh(self, dense: DenseHead, screen_is_intact: bool = True) -> None:
        """Round new weights into the screens. They keep their addresses, which CUDA graphs may have recorded.

        Pass `screen_is_intact=False` if the memory of `tensors()` was discarded. Then none of it is read.
        """
        if dense.rows.shape != self.rows.shape:
            raise NoGain("its head has changed shape")
        with building(self.name, dense.weight.device):
            self._adopt(dense)
            roles = self._standing_roles()
            if self.roles is not None and roles is not None:
                self.roles.copy_(roles)
            with FullPrecision():
                refill_options(self.options, self._step(dense.probe_state(), _GREEDY), screen_is_intact)

    def borrow(self, dense: DenseHead) -> None:
        """Rescore from this head. It must hold the values that the screens were made from, or else be refreshed."""
        self.dense, self.rows, self.bias = dense, dense.rows, dense.real_bias

    def give_back(self) -> None:
        """Hold no reference to the engine's head until the next `borrow`."""
        for name in ("dense", "rows", "bias"):
            vars(self).pop(name, None)

    def _adopt(self, dense: DenseHead) -> None:
        self.dtype = dense.checked_dtype()
        self.borrow(dense)

    def _standing_roles(self) -> Tensor | None:
        """[rows] the roles that tokens have in every step."""
        tokens, banned = self.dense.tokens, self.dense.transform.banned
        if not self.settings.kept and not banned:
            return None
        roles = torch.zeros(len(tokens), dtype=torch.uint8, device=self.rows.device)
        for some, role in ((self.settings.kept, EXACT), (banned, UNRANKED)):
            roles[[token - tokens.start for token in some if token in tokens]] |= role
        return roles

    def _build(self, kernels: list[Kernel]) -> tuple[Table, Table]:
        """Build and check the screens. Returns the tables of `tuning.tune`."""
        largest, step = self.settings.max_states, self._step(self.dense.probe_state(), _GREEDY)
        with FullPrecision():
            encoder = Encoder(self.rows)
            template = with_peaked_states(step, max(tuning.BATCHES), encoder.mean)
            options = list(islice(build_options(self.name, kernels, encoder, template), None if largest is None else 1))
        if largest is None:
            return tuning.tune(options, self.dense.product, template, self.hides_host_time)
        table = [Choice(largest, options[0], most_edited=largest)]
        return table, table

    def _describe_timing(self) -> str:
        timing = self.full_table[0].timing
        if timing is None:
            return ""
        clock = "The device's time" if self.hides_host_time else "The wall clock"
        return f". For one state, {timing}" + ("" if timing.dense.device is None else f". {clock} decides")

    def _fits(self, states: Tensor, demand: Demand) -> bool:
        """Whether the demand is for these states. The native kernels would read past the end of what does not fit."""
        (batch, size), roles = states.shape, demand.roles
        if size != self.rows.shape[1] or states.device != self.rows.device:
            return False
        if roles is not None:
            probe, edited = roles.probe, roles.states
            if probe.dtype != torch.float32 or probe.device != states.device or not probe.is_contiguous():
                return False
            if probe.ndim != 2 or probe.shape[0] != len(edited) or probe.shape[1] < self.dense.tokens.stop:
                return False
            if not all(before < after for before, after in pairwise((-1, *edited, batch))):
                return False
        return batch > 0 and len(demand.needs) in (1, batch)

    def option_for(self, batch: int, needs: tuple[Need, ...], edited: int = 0) -> Option | None:
        """The screen that serves such a step, if any does."""
        top_k = max(need.top_k for need in needs)
        if not 1 <= top_k <= LARGEST_TOP_K:
            return None  # More seeds would need a variant of the kernel that was not checked at load.
        is_full = top_k > 1 or self.settings.kept or any(need.tolerance < 1 for need in needs)
        if self.settings.max_states is None:
            hot = sum(need.temperature > _HOT and need.tolerance < 1 for need in needs) * batch // len(needs)
            batch += hot * (_HOT_STATES - 1)
        for choice in self.full_table if is_full else self.greedy_table:
            if batch <= choice.batch:
                return choice.option if edited <= choice.most_edited else None
        return None

    def _step(self, states: Tensor, demand: Demand) -> Step:
        tokens, transform, roles = self.dense.tokens, self.dense.transform, demand.roles
        needs = tuple((need.top_k, need.temperature, need.tolerance) for need in demand.needs)
        edited = roles.states if roles else ()
        return Step(
            states,
            self.rows,
            self.bias,
            needs=needs[:1] if len(set(needs)) == 1 else needs,
            seeds=max(_LEAST_SEEDS, self.settings.candidates, 2 * max(needs)[0]),
            scale=transform.scale,
            cap=transform.cap or 0.0,
            dtype=self.dtype,
            rounds_to=self.dense.rounds_to,
            padding=self.dense.weight.shape[0] - len(tokens),
            standing=self.roles,
            edited=edited,
            probe=roles.probe[:, tokens.start : tokens.stop] if roles and edited else None,
        )


def _largest_batch(table: Table) -> int:
    return max((choice.batch for choice in table if choice.option), default=0)


def _describe_batches(table: Table) -> str:
    largest = _largest_batch(table)
    lost = [str(choice.batch) for choice in table if not choice.option and choice.batch < largest]
    return f"up to {largest}" + (f" (it lost at {', '.join(lost)})" if lost else "")


def _is_captured(states: Tensor) -> bool:
    """Whether this call goes into a CUDA graph."""
    return states.is_cuda and torch.cuda.is_current_stream_capturing()


def _is_recording(states: Tensor) -> bool:
    """Whether this call is being traced or captured, so that no value can be read."""
    return torch.compiler.is_compiling() or type(states) is not Tensor or _is_captured(states)
