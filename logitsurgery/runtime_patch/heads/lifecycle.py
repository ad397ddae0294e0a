"""Builds a model's rescued head, rebuilds it when the weights change, and falls back to the dense head on failure."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.heads.audit import Audit, inexact_states, wrong_draws
from logitsurgery.runtime_patch.heads.building import Option
from logitsurgery.runtime_patch.heads.checksums import checksums, row_checksums
from logitsurgery.runtime_patch.heads.choose import decline
from logitsurgery.runtime_patch.heads.counts import StepCounts
from logitsurgery.runtime_patch.heads.dense import DenseHead, NoGain, describe_cause
from logitsurgery.runtime_patch.heads.plan import Plan
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.heads.rescued import TOO_MANY_STATES, RescuedHead
from logitsurgery.runtime_patch.heads.settings import RescueSettings
from logitsurgery.runtime_patch.kernels.interface import NO_TOKEN

LOG = logging.getLogger("logitsurgery")
_TRIED_ROWS = 64
_STALE = Dense(Reason.STALE)
_NO_TOKEN = Dense(Reason.REQUEST, "its logits hold a NaN or an infinity, or it allows no token")


class Rescue:
    """Holds a model's rescued head, or the reason why the model has none. Only a bad setting raises.

    `current_head` returns the engine's head as it is now, or raises NoGain. `note` is added to the log line.
    `untested` names a release of the engine that the tests have not run, which is served on probation.
    """

    def __init__(
        self,
        name: str,
        current_head: Callable[[], DenseHead],
        settings: RescueSettings,
        runs_in_graph: bool = False,
        note: str = "",
        counts: StepCounts | None = None,
        untested: str | None = None,
    ) -> None:
        self.name, self.current_head, self.settings = name, current_head, settings
        self.runs_in_graph, self.note, self.untested = runs_in_graph, note, untested
        self.audit: Audit | None = None
        self.head: RescuedHead | None = None
        self.reason: str | None = None  # Why `head` is None.
        self.counts = counts or StepCounts(name)
        self.may_have_changed = False  # Set after anything that could have written to the head or its screen.
        self.rebuild()

    def __call__(self, states: Tensor, plan: Plan | Dense) -> Tensor | None:
        """[M, H] states -> [M, rows] logits, like the engine's head. With None, the caller takes the dense product.

        If the head has drawn the tokens, they are in the plan, and the result is [0, rows].
        """
        head = self.head
        if head is None:
            return None
        head.rescored = None
        outcome = plan if isinstance(plan, Dense) else self._screen(head, states, plan)
        if isinstance(outcome, Dense):
            head.rescored = None
            self.counts.count_dense(outcome)
            return None
        self.counts.count_screened(head.rescored)
        return outcome

    def _screen(self, head: RescuedHead, states: Tensor, plan: Plan) -> Tensor | Dense | None:
        """The screened logits, or why the step is dense. None for an audited step, which the engine answers itself."""
        if self.may_have_changed:
            return _STALE
        option = head.option_for(states.shape[0], plan) if head.fits(states, plan) else TOO_MANY_STATES
        if isinstance(option, Dense):
            return option
        # Differing requests are copied from host memory, which will have been reused when a graph is replayed.
        if _is_captured(states) and (len(set(plan.samplings)) > 1 or plan.edits):
            return TOO_MANY_STATES
        saved = [generator.get_state() for generator in plan.generators]
        try:
            return (self._draw if plan.noise else self._certify)(head, option, states, plan)
        except Exception as error:  # Memory may be short for one step only, so the screen is kept.
            return Dense(Reason.ERROR, type(error).__name__)
        finally:
            for generator, state in zip(plan.generators, saved, strict=True) if plan.tokens is None else ():
                generator.set_state(state)

    def _certify(self, head: RescuedHead, option: Option, states: Tensor, plan: Plan) -> Tensor | None:
        step, logits = head.certify(option, states, plan)
        if not self._audits(states, plan):
            return logits
        self._record(inexact_states(step, logits, head.dense.product(states)), head.rescored)
        return None

    def _draw(self, head: RescuedHead, option: Option, states: Tensor, plan: Plan) -> Tensor | Dense | None:
        step, drawn = head.draw(option, states, plan)
        if states.is_cpu and NO_TOKEN in drawn.tokens.tolist():
            return _NO_TOKEN
        if not self._audits(states, plan):
            plan.tokens = drawn.tokens
            return states.new_empty((0, head.dense.weight.shape[0]), dtype=head.dtype)
        dense = head.dense.product(states)

        def audit(engines: Tensor) -> None:
            engines = engines.view(-1).to(drawn.tokens)
            self._record(wrong_draws(step, drawn.tokens, engines, dense, plan.is_engines_noise), drawn.rescored)

        plan.audit = audit
        return None

    def _audits(self, states: Tensor, plan: Plan) -> bool:
        """Whether to audit the step. A traced or captured call is never audited, since its values can't be read."""
        if self.audit is None or torch.compiler.is_compiling() or type(states) is not Tensor or _is_captured(states):
            return False
        return self.audit.is_due(sampling.kind for sampling in plan.samplings)

    def _record(self, is_wrong: Tensor, rescored: Tensor | None) -> None:
        assert self.audit is not None and rescored is not None
        self.audit.record(int(is_wrong.sum()), rescored)
        if self.counts.listener:
            self.counts.listener.audited()
        if self.audit.probation and is_wrong.any():
            self.release(
                f"it gave another answer than the engine's own sampler, on probation for {self.audit.probation}"
            )

    def rebuild(self) -> None:
        """Build and time the screen from scratch. Call it for a head that has changed its device, dtype or shape."""
        self.head, self.may_have_changed = None, False
        try:
            head = RescuedHead(self.name, self.current_head(), self.settings, self.runs_in_graph)
            self._remember(head, row_checksums(head.rows))
        except SurgeryError:
            raise
        except Exception as error:
            self.reason = decline(self.name, error)
            return
        self.head, self.reason = head, None
        probation = self.untested or ("a GPU, where its tests have not run" if head.rows.is_cuda else None)
        if self.settings.audit or probation:
            self.audit = Audit(self.name, self.settings.audit, probation)
        note = self.note + (f" It is on probation for {probation}." if probation else "")
        LOG.info("logitsurgery: %s has %s%s", self.name, head.describe(), note + head.describe_pinning())
        if head.remark:
            LOG.warning("logitsurgery: %s uses a 4-bit screen on torch's own product: %s.", self.name, head.remark)

    def catch_up(self) -> None:
        """If the weights may have changed, compare every row, and rebuild what differs. Call it between steps."""
        if self.head is None or not self.may_have_changed:
            return
        try:
            self._refresh(self.head)
        except Exception as error:
            self.release(describe_cause(error))
        self.may_have_changed = False

    @contextmanager
    def borrowing(self) -> Iterator[DenseHead | None]:
        """Borrow the engine's current head for the block, and refresh the screen if the weights have changed."""
        head = self.head
        if head is None:
            yield None
            return
        try:
            head.borrow(self.current_head())
        except Exception as error:
            self.release(describe_cause(error))
        try:
            self.catch_up()
            yield head.dense if self.head else None
        finally:
            head.give_back()

    def release(self, reason: str) -> None:
        """Serve on the dense head from now on."""
        if self.head is None:
            return
        if self.head.tensors()[0].is_cuda and self.counts.screened:
            self._retired = self.head  # A drafter's CUDA graph may still read the screen's memory.
        self.head, self.reason = None, decline(self.name, reason)
        if self.counts.listener:
            self.counts.listener.released()

    def _remember(self, head: RescuedHead, row_sums: Tensor) -> None:
        self._row_sums, self._screen_sums = row_sums, checksums(head.tensors())
        if not head.dense.multiplies_by_weight:
            self._probe_logits = _probe_logits(head.dense)

    def _check_product(self, dense: DenseHead, changed: Tensor) -> None:
        """Raise NoGain if the engine's product ignores the `changed` rows, as vLLM's repacked copy on a CPU does."""
        dense.checked_dtype(changed[:: max(1, len(changed) // _TRIED_ROWS)].to(dense.weight.device))
        if dense.weight.is_cpu and _probe_logits(dense)[changed].equal(self._probe_logits[changed]):
            raise NoGain("its head's weight was edited, and the engine's own product has not followed")

    def _refresh(self, head: RescuedHead) -> None:
        dense = self.current_head()
        row_sums = row_checksums(dense.rows)
        is_intact = torch.equal(checksums(head.tensors()), self._screen_sums)
        has_moved = _addresses(dense.rows, dense.real_bias) != _addresses(head.rows, head.bias)
        if is_intact and not has_moved and torch.equal(row_sums, self._row_sums):
            head.dense = dense  # The engine may have put new Parameter objects round the same memory.
            return
        may_lag = not dense.multiplies_by_weight and row_sums.shape == self._row_sums.shape
        if may_lag and len(changed := (row_sums != self._row_sums).any(1).nonzero()):
            self._check_product(dense, changed[:, 0])
        head.refresh(dense, screen_is_intact=is_intact)
        self._remember(head, row_sums)
        self.counts.count_rebuild()
        LOG.info("logitsurgery: rebuilt the screen of %s for its new weights.", self.name)


def _is_captured(states: Tensor) -> bool:
    """Whether a CUDA graph is being captured."""
    return states.is_cuda and torch.cuda.is_current_stream_capturing()


def _probe_logits(dense: DenseHead) -> Tensor:
    with torch.no_grad():
        return dense.product(dense.probe_state())[0].cpu()


def _addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]
