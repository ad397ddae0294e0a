"""Reads the requests of a serving engine's step, or finds why the step must take the dense product."""

from collections.abc import Callable
from typing import Any

from logitsurgery.runtime_patch.engines.common.foreign_code import CodePath
from logitsurgery.runtime_patch.heads.lifecycle import Rescue
from logitsurgery.runtime_patch.heads.reasons import Dense, Reason
from logitsurgery.runtime_patch.heads.rescued import TOO_MANY_STATES
from logitsurgery.runtime_patch.kernels.sampling import Sampling

LOGPROBS = Dense(Reason.REQUEST, "it asks for logprobs, which need the sum over every token")


class StepPlanner:
    """Turns a batch's requests into `Sampling` values.

    Cheap checks come first, so that a dense step costs the same whatever the number of its requests.
    """

    def __init__(
        self, rescue: Rescue, code: CodePath, read: Callable[[Any], Sampling | Dense], is_one_rank: bool
    ) -> None:
        """`read` turns one of the engine's requests into a `Sampling`."""
        self.rescue, self.code, self._read = rescue, code, read
        self.is_one_rank = is_one_rank  # A rank that holds only some rows of the head can't draw a token.
        self.largest_batch = rescue.head.largest_batch if rescue.head else 0
        self.settings_by_slot: dict[Any, Any] = {}  # For a model runner that does not keep its requests' settings.
        self._known: dict[int, tuple[Any, Sampling | Dense]] = {}  # By the id of the request.
        # The largest batch so far. Finished requests are forgotten when they outnumber that batch.
        self._most_requests = 1
        self._dense_position = 0  # The batch position of the last request that needed the dense product.

    def read_batch(self, runner: Any, count: int, request_at: Callable[[int], Any]) -> list[Sampling] | Dense:
        """The settings of the step's `count` requests. `request_at` maps a batch position to the engine's request."""
        if not 0 < count <= self.largest_batch:
            return TOO_MANY_STATES
        self._most_requests = max(self._most_requests, count)
        # A request keeps its position for many steps, so the request that made the last step dense is read first.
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

    def _request(self, request: Any) -> Sampling | Dense:
        known = self._known.get(id(request))
        if known is None:
            if len(self._known) >= 2 * self._most_requests:
                self._known.clear()
            # The entry keeps the request alive, so that no other object can take its id.
            known = self._known[id(request)] = (request, self._read(request))
        return known[1]


def or_dense(decide: Callable[..., Any], *args: Any) -> Any:
    """Call `decide`. If it raises while reading the engine's state, the step takes the dense product."""
    try:
        return decide(*args)
    except Exception as error:
        return Dense(Reason.ERROR, f"{type(error).__name__} while the step's requests were read")
