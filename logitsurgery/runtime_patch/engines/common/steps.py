"""Decides what each step of a serving engine demands of a rescued head, or why it takes the dense product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from logitsurgery.runtime_patch.engines.common.foreign_code import CodePath
from logitsurgery.runtime_patch.heads.demand import Demand, Need, Roles, Sampling, need_of, why_dense
from logitsurgery.runtime_patch.heads.lifecycle import Rescue
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason

TOO_MANY_STATES = Dense(Reason.BATCH)


@dataclass(frozen=True)
class ScreenedRequest:
    """A request that the screen can serve."""

    sampling: Sampling
    need: Need


class StepPlanner:
    """Cheap checks come first, so that a dense step costs the same whatever the number of its requests."""

    def __init__(self, rescue: Rescue, code: CodePath, read: Callable[[Any], Sampling | Dense]) -> None:
        """`read` turns one of the engine's requests into common terms."""
        self.rescue, self.code, self._read = rescue, code, read
        self.largest_batch = rescue.head.largest_batch if rescue.head else 0
        self.settings_by_slot: dict[Any, Any] = {}  # For a model runner that does not keep its requests' settings.
        self._known: dict[int, tuple[Any, ScreenedRequest | Dense]] = {}  # By the id of the request.
        self._most_requests = 1  # In any step so far. Finished requests are forgotten when they outnumber these.
        self._dense_position = 0  # Where in its batch the last request that needed the dense product was.

    def read_batch(self, runner: Any, count: int, request_at: Callable[[int], Any]) -> list[ScreenedRequest] | Dense:
        """The step's `count` requests. `request_at` gives what `read` takes, for a position in the batch."""
        if not 0 < count <= self.largest_batch:
            return TOO_MANY_STATES
        self._most_requests = max(self._most_requests, count)
        # A request stays in its place for many steps, so the one that made the last step dense is asked first.
        suspect = self._request(request_at(min(self._dense_position, count - 1)))
        if isinstance(suspect, Dense):
            return suspect
        if dense := self.code.foreign_code(runner):
            return dense
        requests = []
        for position in range(count):
            request = self._request(request_at(position))
            if isinstance(request, Dense):
                self._dense_position = position
                return request
            requests.append(request)
        return requests

    def demand(
        self,
        requests: list[ScreenedRequest],
        states_each: Sequence[int],
        edited: list[int],
        probe: Callable[[list[int]], Roles],
    ) -> Demand | Dense:
        """`edited` are the positions of the requests with a mask or a penalty. `probe` is given their states."""
        needs: list[Need] = []
        edited_states: list[int] = []
        is_edited = set(edited)
        for position, (request, count) in enumerate(zip(requests, states_each, strict=True)):
            if position in is_edited:
                edited_states += range(len(needs), len(needs) + count)
            needs += [request.need] * count
        head = self.rescue.head
        if head is None or not head.screens(len(needs), tuple(needs), len(edited_states)):
            return TOO_MANY_STATES
        return Demand(tuple(needs), probe(edited_states) if edited_states else None)

    def _request(self, request: Any) -> ScreenedRequest | Dense:
        known = self._known.get(id(request))
        if known is None:
            if len(self._known) >= 2 * self._most_requests:
                self._known.clear()
            # The entry keeps the request alive, so that no other object can take its id.
            known = self._known[id(request)] = (request, self._judge(self._read(request)))
        return known[1]

    def _judge(self, sampling: Sampling | Dense) -> ScreenedRequest | Dense:
        if isinstance(sampling, Dense):
            return sampling
        need = need_of(sampling, self.rescue.settings.exact_top)
        return Dense(Reason.REQUEST, why_dense(sampling) or "") if need is None else ScreenedRequest(sampling, need)


def or_dense(decide: Callable[..., Any], *args: Any) -> Any:
    """What `decide` returns. An error while it reads the engine's state makes the step dense."""
    try:
        return decide(*args)
    except Exception as error:
        return Dense(Reason.ERROR, f"{type(error).__name__} while the step's requests were read")


def to_device(on_host: Tensor, device: torch.device) -> Tensor:
    """A copy that does not wait for the device."""
    return on_host if device.type == "cpu" else on_host.pin_memory().to(device, non_blocking=True)
