"""Why a step of a rescued head took the dense product. Each reason is counted, and logged the first time."""

import enum
import logging
from collections import Counter
from dataclasses import dataclass

LOG = logging.getLogger("logitsurgery")


class Reason(enum.Enum):
    """Each value completes "a step takes the dense product, because"."""

    BATCH = "the screen does not gain on such a batch"
    REQUEST = "a request reads more logits than the screen can certify"
    CALLER = "the head was called outside a sampling step, as for a warm-up or a prompt's logprobs"
    ADAPTER = "a LoRA adapter changes the head or the embedding"
    SETTING = "a setting of the engine may read any logit"
    FOREIGN_CODE = "code that is not the engine's own stands between the head and the sampler"
    STALE = "the screen has not been checked against the head's current weights"
    ERROR = "an error was raised"


_ORDINARY = (Reason.BATCH, Reason.REQUEST, Reason.CALLER, Reason.STALE)  # These need no warning.


@dataclass(frozen=True)
class Dense:
    """The decision that a step takes the dense product."""

    reason: Reason
    detail: str = ""  # It must not vary from step to step, since each new text is logged.
    warns: bool = False  # Whether to warn, though the reason is an ordinary one.

    def __str__(self) -> str:
        return f"{self.reason.value}: {self.detail}" if self.detail else self.reason.value


class StepCounts:
    def __init__(self, name: str) -> None:
        self.name, self.screened = name, 0
        self.dense: Counter[Reason] = Counter()
        self.by_detail: Counter[Dense] = Counter()

    def count_dense(self, dense: Dense) -> None:
        self.dense[dense.reason] += 1
        self.by_detail[dense] += 1
        if self.by_detail[dense] == 1:
            level = logging.INFO if dense.reason in _ORDINARY and not dense.warns else logging.WARNING
            LOG.log(level, "logitsurgery: a step of %s takes the dense product, because %s.", self.name, dense)
