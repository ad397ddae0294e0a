"""A rescued head: estimates every logit from a screen, and recomputes those that matter from the engine's own rows."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, pairwise, takewhile

import torch
from torch import Tensor

from logitsurgery.runtime_patch.heads import tuning
from logitsurgery.runtime_patch.heads.building import (
    FullPrecision,
    Option,
    build_options,
    building,
    refill_options,
    with_peaked_states,
)
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain
from logitsurgery.runtime_patch.heads.plan import Edits, Plan
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.heads.settings import MAX_STATES, RescueSettings
from logitsurgery.runtime_patch.heads.tuning import Choice, Table
from logitsurgery.runtime_patch.kernels.basis import round_up
from logitsurgery.runtime_patch.kernels.choose import VARIABLE as KERNEL
from logitsurgery.runtime_patch.kernels.choose import certify, choose_kernels, draw
from logitsurgery.runtime_patch.kernels.interface import Drawn, Kernel, Step
from logitsurgery.runtime_patch.kernels.noise import Noise
from logitsurgery.runtime_patch.kernels.sampling import GREEDY, LARGEST_TOP_K, Sampling
from logitsurgery.runtime_patch.kernels.screen import ROW_TILE, Encoder

# Above a temperature of _HOT, top-p reaches so far down that one state rescores as many rows as _HOT_STATES others.
_HOT, _HOT_STATES = 1.2, 6
TOO_MANY_STATES = Dense(Reason.BATCH)
_NEEDS_TOP_K = Dense(
    Reason.REQUEST,
    f"the engine must draw this step's tokens itself, and can do so only for a top_k up to {LARGEST_TOP_K} that comes "
    "before any top_p",
)


class RescuedHead:
    """Raises NoGain unless some screen runs on this machine, passes its check, and beats the dense product.

    An engine sets `runs_in_graph` if it replays the head from a CUDA graph, and so does not pay the host's time.
    """

    def __init__(self, name: str, dense: DenseHead, settings: RescueSettings, runs_in_graph: bool = False) -> None:
        self.name, self.settings, self.runs_in_graph = name, settings, runs_in_graph
        self.rescored: Tensor | None = None  # [M] the rows that the last step rescored, or None if it was dense.
        kernels, self.remark = choose_kernels(dense.weight.device)
        if not kernels:
            raise NoGain(self.remark)
        with building(name, dense.weight.device):
            self._adopt(dense)
            self._on_host = [_banned_rows(dense), dense.finals(self.dtype)]
            self.banned, self.finals = (
                one if one is None else one.to(self.rows.device, copy=True) for one in self._on_host
            )
            self.head_bytes = dense.rows.nbytes
            self.token_table, self.top_k_table = self._build(kernels)
        self.largest_batch = _largest_batch(self.token_table + self.top_k_table)  # No larger step is ever screened.
        if not self.largest_batch:
            raise NoGain(
                "its head is too small to gain, or the machine was busy: the screen was slower than the dense product "
                f"(LOGITSURGERY_MAX_STATES skips this timing){self._describe_timing()}"
            )

    @property
    def options(self) -> list[Option]:
        """The screens that were fastest at some batch size. The others are freed."""
        winners = (choice.option for choice in self.token_table + self.top_k_table if choice.option)
        return list({option.kernel.name: option for option in winners}.values())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def tensors(self) -> list[Tensor]:
        """Every tensor that the head keeps on the device between steps. No step changes them."""
        screens = [option.screen for option in self.options]
        kept = screens[0].basis.tensors() + [tensor for screen in screens for tensor in screen.row_tensors]
        return kept + [tensor for tensor in (self.banned, self.finals) if tensor is not None]

    @property
    def kernel_names(self) -> str:
        return ",".join(option.kernel.name for option in self.options)

    @property
    def largest_batches(self) -> tuple[int, int]:
        """The largest screened batch for steps that certify a top k, and for steps that certify one token a state."""
        return _largest_batch(self.top_k_table), _largest_batch(self.token_table)

    def describe_pinning(self) -> str:
        """A sentence that names the settings which skip the timing, and pin the kernel and batch sizes that won."""
        if self.settings.max_states is not None:
            return ""
        tables = (self.token_table, self.top_k_table)
        won = next(filter(None, (list(takewhile(lambda choice: choice.option, table)) for table in tables)), None)
        kernel, largest = self.options[0].kernel.name, won[-1].batch if won else self.largest_batch
        return f" To give every replica the same choices, set {KERNEL}={kernel} {MAX_STATES}={largest}"

    def describe(self) -> str:
        kernels = self.kernel_names.replace(",", " and ")
        share = self.nbytes / self.head_bytes
        for_token, for_top_k = _describe_batches(self.token_table), _describe_batches(self.top_k_table)
        return (
            f"a rescued head, with kernel {kernels}. Its screen takes {self.nbytes / 1e6:.1f} MB ({share:.0%} of the "
            f"head), and is used at batch sizes {for_token}, or {for_top_k} for lists of logits"
            f"{self._describe_timing()}."
        )

    def option_for(self, batch: int, plan: Plan) -> Option | Dense:
        """The screen that serves a step of this size and plan, or why the step is dense."""
        samplings, draws = set(plan.samplings), plan.noise is not None
        if not draws and not all(sampling.reads_only_top_k for sampling in samplings):
            return _NEEDS_TOP_K
        if self.settings.max_states is None:
            hot = sum(sampling.temperature > _HOT and sampling.has_top_p_of_all for sampling in plan.samplings)
            batch += hot * batch // len(plan.samplings) * (_HOT_STATES - 1)
        is_one_token = draws or all(sampling.top_k == 1 for sampling in samplings)
        choice = next(
            (one for one in (self.token_table if is_one_token else self.top_k_table) if batch <= one.batch), None
        )
        edited_twice = len(plan.edits.states) if plan.edits and not draws else 0
        if choice is None or choice.option is None or edited_twice > choice.most_edited:
            return TOO_MANY_STATES
        cause = next(filter(None, map(choice.option.kernel.cannot_draw, samplings)), None) if draws else None
        return Dense(Reason.REQUEST, cause) if cause else choice.option

    def fits(self, states: Tensor, plan: Plan) -> bool:
        """Whether `states` match the head and the plan. On a mismatch the native kernels would read out of bounds."""
        if states.ndim != 2 or (states.dtype, states.device) != (self.rows.dtype, self.rows.device):
            return False
        batch, size = states.shape
        edited = plan.edits.states if plan.edits else ()
        is_ascending = all(before < after for before, after in pairwise((-1, *edited, batch)))
        return batch > 0 and size == self.rows.shape[1] and is_ascending and len(plan.samplings) in (1, batch)

    def certify(self, option: Option, states: Tensor, plan: Plan) -> tuple[Step, Tensor]:
        """[M, H] states -> [M, rows] logits, like the engine's head, with estimates outside each state's top k."""
        step = self._step(states, plan.samplings)
        if plan.edits:
            step = self._with_probe(step, plan.edits, plan.edits.apply(plan.edits.new_probe(states.device)))
        logits, self.rescored = certify(option.kernel, option.screen, step)
        return step, logits

    def draw(self, option: Option, states: Tensor, plan: Plan) -> tuple[Step, Drawn]:
        """The token that the engine's sampler would draw for each state. The head must hold the whole vocabulary."""
        assert plan.noise is not None and self.dense.tokens.start == 0
        step = replace(self._step(states, plan.samplings), draws=True)
        if plan.edits:
            step = self._edit(option, step, plan.edits)
        if any(sampling.temperature for sampling in step.samplings):
            step = replace(step, noise=_checked(plan.noise(), step))
        drawn = draw(option.kernel, option.screen, step)
        self.rescored = drawn.rescored
        return step, drawn

    def refresh(self, dense: DenseHead, screen_is_intact: bool = True) -> None:
        """Quantize new weights into the screens. The screens keep their addresses, which CUDA graphs may have recorded.

        Pass `screen_is_intact=False` if the memory of `tensors()` was discarded, so that none of that memory is read.
        """
        if dense.rows.shape != self.rows.shape:
            raise NoGain("its head has changed shape")
        with building(self.name, dense.weight.device):
            self._adopt(dense)
            for on_device, on_host in zip((self.banned, self.finals), self._on_host, strict=True):
                if on_device is not None and on_host is not None:
                    on_device.copy_(on_host)
            with FullPrecision():
                refill_options(self.options, self._step(dense.probe_state(), (GREEDY,)), screen_is_intact)

    def borrow(self, dense: DenseHead) -> None:
        """Rescore from `dense`.

        Its weights must be those that the screens were built from, or `refresh` must follow.
        """
        self.dense, self.rows, self.bias = dense, dense.rows, dense.real_bias

    def give_back(self) -> None:
        """Hold no reference to the engine's head until the next `borrow`."""
        for name in ("dense", "rows", "bias"):
            vars(self).pop(name, None)

    def _adopt(self, dense: DenseHead) -> None:
        self.dtype = dense.checked_dtype()
        self.borrow(dense)

    def _build(self, kernels: list[Kernel]) -> tuple[Table, Table]:
        """Build and check the screens. Returns the tables of `tuning.tune`."""
        largest, step = self.settings.max_states, self._step(self.dense.probe_state(), (GREEDY,))
        with FullPrecision():
            encoder = Encoder(self.rows)
            template = with_peaked_states(step, max(tuning.BATCHES), encoder.mean)
            options = list(islice(build_options(self.name, kernels, encoder, template), None if largest is None else 1))
        if largest is None:
            return tuning.tune(options, self.dense.product, template, self.runs_in_graph)
        table = [Choice(largest, options[0], most_edited=largest)]
        return table, table

    def _describe_timing(self) -> str:
        timing = self.token_table[0].timing
        if timing is None:
            return ""
        clock = "The device's time" if self.runs_in_graph else "The wall clock"
        return f". For one state, {timing}" + ("" if timing.dense.device is None else f". {clock} decides")

    def _step(self, states: Tensor, samplings: Sequence[Sampling]) -> Step:
        transform = self.dense.transform
        return Step(
            states.contiguous(),
            self.rows,
            self.bias,
            samplings=tuple(samplings[:1] if len(set(samplings)) == 1 else samplings),
            scale=transform.scale,
            cap=transform.cap or 0.0,
            dtype=self.dtype,
            padding=self.dense.weight.shape[0] - self.rows.shape[0],
            banned=self.banned,
            rounds_to=self.dense.rounds_to,
            finals=self.finals,
        )

    def _edit(self, option: Option, step: Step, edits: Edits) -> Step:
        """Run the engine's masks, biases and penalties on a probe with the exact logits that they may change."""
        probe = edits.new_probe(step.states.device)
        if edits.mark:
            edits.mark(probe)
            option.kernel.fill_probe(self._with_probe(step, edits, probe))
        probe = edits.apply(probe).contiguous()

        def best_logits(allowed: Tensor) -> Tensor:
            greedy = self._with_probe(replace(step, samplings=(GREEDY,)), edits, allowed)
            return draw(option.kernel, option.screen, greedy).logits

        if edits.mask_by_best:
            edits.mask_by_best(probe, best_logits)
        return self._with_probe(step, edits, probe)

    def _with_probe(self, step: Step, edits: Edits, probe: Tensor) -> Step:
        tokens = self.dense.tokens
        is_right_shape = probe.ndim == 2 and probe.shape[0] == len(edits.states) and probe.shape[1] >= tokens.stop
        if not is_right_shape or (probe.dtype, probe.device) != (torch.float32, step.states.device):
            raise ValueError("The engine's edits gave back a probe of another form.")
        return replace(step, edited=edits.states, probe=probe.contiguous()[:, tokens.start : tokens.stop])


def _checked(noise: Noise, step: Step) -> Noise:
    batch = step.states.shape[0]
    expected = ((batch, step.rows.shape[0]), torch.float32) if noise.is_table else ((batch,), torch.int64)
    for tensor in (noise.values, noise.positions):
        if tensor is not None and not (
            (tensor.shape, tensor.dtype) == expected and tensor.device == step.states.device and tensor.is_contiguous()
        ):
            raise ValueError("The engine's noise is not for this step.")
    return noise


def _banned_rows(dense: DenseHead) -> Tensor | None:
    """The mask `Step.banned`, on the host. None if the model bans no token."""
    tokens = dense.tokens
    if not dense.transform.banned:
        return None
    banned = torch.zeros(round_up(len(tokens), ROW_TILE), dtype=torch.uint8, device="cpu")
    banned[[token - tokens.start for token in dense.transform.banned if token in tokens]] = 1
    return banned


def _largest_batch(table: Table) -> int:
    return max((choice.batch for choice in table if choice.option), default=0)


def _describe_batches(table: Table) -> str:
    largest = _largest_batch(table)
    lost = [str(choice.batch) for choice in table if not choice.option and choice.batch < largest]
    return f"up to {largest}" + (f" (it lost at {', '.join(lost)})" if lost else "")
