"""Why a step of a rescued head took the dense product."""

import enum
from dataclasses import dataclass


class Reason(enum.Enum):
    """Each value completes "a step takes the dense product, because"."""

    BATCH = "the screen does not gain on such a batch"
    REQUEST = "a request needs more than the screen can certify"
    CALLER = "the head was called outside a sampling step, as for a warm-up or a prompt's logprobs"
    ADAPTER = "a LoRA adapter changes the head or the embedding"
    SETTING = "a setting of the engine may read any logit"
    FOREIGN_CODE = "code that is not the engine's own stands between the head and the sampler"
    STALE = "the screen has not been checked against the head's current weights"
    ERROR = "an error was raised"


@dataclass(frozen=True)
class Dense:
    """The decision that a step takes the dense product."""

    reason: Reason
    detail: str = ""  # The detail must not vary from step to step, since each new text is logged.
    warns: bool = False  # Whether to log a warning, even for a reason that normally gets none.

    def __str__(self) -> str:
        return f"{self.reason.value}: {self.detail}" if self.detail else self.reason.value
